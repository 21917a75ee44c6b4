import pytest
from hypothesis import given
from hypothesis import strategies as st

from dnnpipe.data.image.resize import ResizeConfig
from dnnpipe.infer.backends.targets import BACKEND_TARGETS, resolve_backend_targets
from dnnpipe.infer.batching import resolve_batch_policy
from dnnpipe.models.metadata import BaseMetadata

MEGABYTE = 10**6


def create_metadata(side, architecture="cnn", **fields):
    resize_config = ResizeConfig(width=side, height=side)
    return BaseMetadata(architecture=architecture, labels=("a", "b"), input=resize_config, **fields)


@pytest.mark.parametrize(
    ("metadata", "megabytes", "target", "expected"),
    [
        (create_metadata(224), 17, "cpu", (4, 4, 256)),
        (create_metadata(224), 100, "cpu", (1, 1, 0)),
        (create_metadata(224), 100, "cuda", (16, 5, 0)),
        (create_metadata(224), 17, "ncs2", (1, 1, 0)),
        (create_metadata(28), 1, "cpu", (64, 17, 0)),
        (create_metadata(28, "mlp:2352-2"), 1, "cpu", (256, 17, 0)),
        (create_metadata(28, batch=1), 1, "cpu", (1, 1, 0)),
    ],
)
def test_the_policy_depends_on_the_model_and_the_target(metadata, megabytes, target, expected):
    [backend_target] = resolve_backend_targets(None, target)
    assert resolve_batch_policy(metadata, megabytes * MEGABYTE, backend_target) == expected


@pytest.mark.parametrize(("side", "batch_size"), [(448, 1), (224, 2), (112, 16)])
def test_openvino_runs_at_most_two_photos_at_once(side, batch_size):
    [target] = resolve_backend_targets("openvino", "cpu")
    assert resolve_batch_policy(create_metadata(side), MEGABYTE, target).batch_size == batch_size


@given(st.integers(8, 600), st.sampled_from(BACKEND_TARGETS), st.integers(1, 600))
def test_the_passes_cover_each_image_once_with_two_batch_sizes(side, target, image_count):
    policy = resolve_batch_policy(create_metadata(side), MEGABYTE, target)
    indices = list(range(image_count))
    passes = policy.split_batch(image_count)
    assert [index for rows, _ in passes for index in indices[rows]] == indices
    for rows, batch_size in passes:
        assert batch_size in (1, policy.batch_size)
        assert batch_size / 4 < len(indices[rows]) or len(indices[rows]) > 16
        assert len(indices[rows]) <= batch_size
