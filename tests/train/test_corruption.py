import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dnnpipe.models.camera_effects import compress_image
from dnnpipe.train import corruption
from dnnpipe.train.corruption import corrupt_batch
from tests.helpers import create_scene


def to_batch(image, count=1):
    return torch.from_numpy(image).permute(2, 0, 1).float().repeat(count, 1, 1, 1)


@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from([1, 3]), st.integers(1, 9))
def test_the_shape_and_the_range_are_kept(height, width, channels, count):
    torch.manual_seed(height)
    images = torch.rand(count, channels, height, width) * 255
    original = images.clone()
    corrupted = corrupt_batch(images, 1)
    assert corrupted.shape == images.shape
    assert 0 <= corrupted.min() <= corrupted.max() <= 255
    assert torch.equal(images, original)


def test_each_image_stays_at_its_index_and_half_are_unchanged():
    torch.manual_seed(0)
    scenes = [cv2.GaussianBlur(create_scene(32, 32, seed), (0, 0), 1) for seed in range(200)]
    images = torch.cat([to_batch(scene) for scene in scenes])
    corrupted = corrupt_batch(images, 0.5)
    correlations = torch.cat([corrupted, images]).flatten(1).corrcoef()[:200, 200:]
    assert correlations.argmax(1).tolist() == list(range(200))
    assert 80 < (corrupted == images).flatten(1).all(1).sum() < 120


@pytest.mark.parametrize("quality", [10, 40])
def test_the_simulated_jpeg_resembles_a_real_one(quality, monkeypatch):
    monkeypatch.setattr(corruption, "_JPEG_QUALITY_RANGE", (quality, quality))
    image = create_scene(96, 64)
    real_error = (to_batch(compress_image(image, quality)) - to_batch(image)).flatten()
    error = (corruption._compress_jpeg(to_batch(image)) - to_batch(image)).flatten()
    assert np.corrcoef(error, real_error)[0, 1] > 0.5
    assert float(error.std()) == pytest.approx(float(real_error.std()), rel=0.15)


def test_it_stays_on_the_device_of_the_images():
    # PyTorch's "meta" device stands in for a GPU: it also cannot be mixed with the CPU.
    assert corrupt_batch(torch.empty(64, 3, 9, 9, device="meta"), 1).is_meta
