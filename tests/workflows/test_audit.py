"""`audit`, with a tiny untrained network. tests/matrix/test_review.py has the real one."""

import json

import cv2
import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import dnnpipe
from dnnpipe.auditing import checks, extractor, kernel, labels
from dnnpipe.cli import app
from dnnpipe.errors import DatasetError, InvalidArgumentError
from tests.helpers import COLORS, create_scene, encode_image, read_tree, write_file
from tests.serve.helpers import RED_PNG, run_server


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("extractor") / "model.safetensors"
    safetensors.torch.save_file(timm.create_model("test_vit").state_dict(), path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(extractor, "TRANSFORMER_BACKBONE", "test_vit")
        patch.setattr(extractor, "_PATCH_SIDE", 16)
        patch.setattr(extractor, "_PATCH_COUNT", 36)
        yield path


def create_tinted_scene(name, seed):
    return create_scene(96, 96, seed) // 3 + (np.array(COLORS[name]) * 2 // 3).astype(np.uint8)


def write_flawed_dataset(root):
    """Returns the kind of issue that each flawed file has."""
    for seed in range(66):
        name = list(COLORS)[seed % 3]
        split = "train" if seed < 60 else "test"
        write_file(root / split / name / f"{seed}.png", create_tinted_scene(name, seed))
    flaws = {
        "train/red/label.png": create_tinted_scene("blue", 100),
        "train/blue/duplicate.png": encode_image(create_tinted_scene("blue", 0), "JPEG"),
        "test/green/leak.png": create_tinted_scene("green", 1),
        "train/red/conflict.png": create_tinted_scene("green", 4),
        "train/red/blank.png": np.full((96, 96, 3), COLORS["red"], np.uint8),
        "train/red/dark.png": create_tinted_scene("red", 101) // 5,
        "train/red/blurred.png": cv2.GaussianBlur(create_tinted_scene("red", 102), (0, 0), 2),
    }
    return {
        str(write_file(root / name, data)): name.split("/")[-1][:-4] for name, data in flaws.items()
    }


def test_each_issue_is_detected_and_no_file_changes(weights, tmp_path):
    kind_by_source = write_flawed_dataset(tmp_path)
    write_file(tmp_path / "train" / "red" / "empty.png", b"")
    files = read_tree(tmp_path)
    arguments = ["audit", str(tmp_path), "--weights", str(weights)]
    result = CliRunner().invoke(app, [*arguments, "--format", "json"])
    document = json.loads(result.stdout)

    assert (result.exit_code, document["count"], len(document["failures"])) == (1, 73, 1)
    issues = {(issue["source"], issue["kind"]): issue for issue in document["issues"]}
    assert set(kind_by_source.items()) <= issues.keys()
    assert {source for source, _ in issues} <= {
        *kind_by_source,
        str(tmp_path / "train/green/4.png"),
    }
    wrong_label = issues[str(tmp_path / "train/red/label.png"), "label"]
    assert (wrong_label["label"], wrong_label["suggested_label"]) == ("red", "blue")
    assert issues[str(tmp_path / "test/green/leak.png"), "leak"]["other_source"].endswith("1.png")
    assert read_tree(tmp_path) == files
    assert CliRunner().invoke(app, arguments).stdout.splitlines()[-1].startswith("73 images: ")


def test_a_dataframe_is_audited_from_cached_features(weights, colors, monkeypatch):
    result = dnnpipe.audit(colors, weights=weights)
    monkeypatch.delattr(extractor.FeatureExtractor, "_run_network")
    paths = sorted(colors.glob("train/*/*"))
    frame = pd.DataFrame({"file": paths, "color": [path.parent.name for path in paths]})
    frame.loc[0, "color"] = "<red>"
    frame.loc[1, "color"] = "red"
    frame_result = dnnpipe.audit(frame, weights=weights)
    assert "label" not in set(result.to_dataframe()["kind"])
    first_row = frame_result.to_dataframe().iloc[0]
    assert (first_row["source"], first_row["suggested_label"]) == (str(paths[1]), "blue")
    assert "<red>" not in frame_result._repr_html_()


@pytest.mark.parametrize("image_count", [1, 2, 3])
def test_a_tiny_dataset_has_no_doubtful_labels(image_count, weights, tmp_path):
    for seed, name in zip(range(image_count), COLORS, strict=False):
        write_file(tmp_path / name / "1.png", create_tinted_scene(name, seed))
    assert dnnpipe.audit(tmp_path, weights=weights).issues == []


@settings(max_examples=8)
@given(st.integers(0, 999), st.integers(2, 6), st.sampled_from([40, 4000]))
def test_wrong_labels_rank_first_with_an_exact_or_a_sampled_kernel(seed, class_count, limit):
    generator = np.random.default_rng(seed)
    targets = np.arange(200) % class_count
    centers = generator.normal(size=(class_count, 32))
    features = (centers[targets] + 0.4 * generator.normal(size=(200, 32))).astype(np.float16)
    targets[:20] = (targets[:20] + 1) % class_count
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel, "_MAX_LANDMARK_COUNT", limit)
        patch.setattr(kernel, "_CHUNK_ROWS", 64)
        scores = labels.score_labels(kernel.embed_features(features).points, targets, class_count)
    assert (np.argsort(-scores.error_probabilities)[:20] < 20).sum() >= 18


def test_a_distant_image_is_an_outlier():
    features = np.random.default_rng(0).normal(size=(100, 64)).astype(np.float16)
    features[7] *= 3
    outliers = checks._find_outliers(kernel.embed_features(features), np.arange(100))
    assert [finding.sample_index for finding in outliers] == [7]


def test_a_prediction_does_not_depend_on_its_own_label():
    generator = np.random.default_rng(0)
    points = kernel.embed_features(generator.normal(size=(30, 8)).astype(np.float16)).points
    weights = generator.uniform(0.1, 1, 30).astype(np.float32)
    first, second = (
        labels._predict_leave_one_out(points, np.array([label, *[0, 1] * 14, 0]), 2, weights)
        for label in (0, 1)
    )
    np.testing.assert_allclose(first[0], second[0], atol=1e-4)
    assert abs(first[1:] - second[1:]).max() > 0.01


def test_collected_images_are_listed_most_informative_first(ood_model, tmp_path):
    collected = tmp_path / "collected"
    with run_server(ood_model, collect_directory=collected) as client:
        client.send("/classify?min_score=1", RED_PNG)
        client.send("/classify", encode_image(create_scene(40, 32), "JPEG"))
    first, second = dnnpipe.audit(collected).issues
    assert (first.source[-3:], first.kind, first.label) == ("jpg", "collected", None)
    assert (second.suggested_label, first.score > second.score) == ("red", True)
    with pytest.raises(InvalidArgumentError, match="to be labeled"):
        dnnpipe.audit(collected, collected=collected)
    with pytest.raises(DatasetError, match="no images that the serve command collected"):
        dnnpipe.audit(write_file(tmp_path / "data/a/1.png", RED_PNG).parents[1], collected="none")
