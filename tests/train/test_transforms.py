import pytest
import torch

from dnnpipe.train.config import TrainConfig
from dnnpipe.train.statistics import DatasetStatistics
from dnnpipe.train.transforms import augment_batch
from tests.train.helpers import resolve_defaults


@pytest.mark.parametrize("other_options", [{}, {"shift": 1e-9}, {"light": 1e-9}])
def test_a_flip_gives_the_image_or_its_mirror_image(other_options):
    torch.manual_seed(0)
    image = torch.rand(1, 3, 6, 10) * 255
    batch = augment_batch(
        image.repeat(20, 1, 1, 1), TrainConfig(flip=True, **other_options), (6, 10)
    )
    same = [torch.allclose(augmented, image[0], atol=0.01) for augmented in batch]
    mirrored = [torch.allclose(augmented, image[0].flip(2), atol=0.01) for augmented in batch]
    assert any(same)
    assert any(mirrored)
    assert sum(same) + sum(mirrored) == 20


def test_sharpening_leaves_a_uniform_image_uniform_up_to_its_edges():
    uniform = torch.tensor([10.0, 100, 200]).view(1, 3, 1, 1).repeat(4, 1, 9, 12)
    changed = augment_batch(uniform, TrainConfig(sharpen=1, turn=30, zoom=2), (6, 8))
    torch.testing.assert_close(changed, uniform[..., :6, :8], atol=0.01, rtol=0)


def test_augmentation_stays_on_the_device_of_the_images():
    # PyTorch's "meta" device stands in for a GPU: it also cannot be mixed with the CPU.
    config = TrainConfig(flip=True, shift=0.1, turn=9, zoom=2, light=0.1, sharpen=1)
    assert augment_batch(torch.empty(2, 3, 8, 8, device="meta"), config, (4, 6)).shape == (
        2,
        3,
        4,
        6,
    )


@pytest.mark.parametrize("model", ["cnn", "mlp:2352-5", "test_resnet"])
def test_digits_are_never_flipped_by_default(model):
    is_gray = model == "test_resnet"  # In color, a backbone leaves it to the flip probe.
    assert not resolve_defaults(DatasetStatistics(28, 28, is_gray), model=model).flip


@pytest.mark.parametrize(
    ("options", "flip", "turn"),
    [({}, True, 15), ({"flip": False}, False, 15), ({"augment": False}, False, 0)],
)
def test_photos_are_augmented_unless_that_is_turned_off(options, flip, turn):
    config = resolve_defaults(DatasetStatistics(640, 480), **options)
    assert (config.flip, config.turn) == (flip, turn)


def test_gray_photos_are_not_flipped():
    assert not resolve_defaults(DatasetStatistics(640, 480, is_gray=True)).flip
