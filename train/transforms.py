"""Data augmentation of a whole batch at once, which is far faster than image by image.

The order of the random draws decides the weights that a seed gives, so it must not change.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from dnnpipe.train.architectures import scale_side
from dnnpipe.train.config import TrainConfig
from dnnpipe.train.corruption import corrupt_batch

# Progressive resizing reaches the full size after this fraction of the steps.
_FULL_SIZE_PROGRESS = 0.7
# Resampling has blurred the images, so three in four are sharpened.
_SHARPEN_BIAS = 0.5
_FILTER_SIDE = 3
_FILTER_TAP_COUNT = _FILTER_SIDE**2
_FILTER_MARGIN = _FILTER_SIDE // 2

Shape = tuple[int, int]
"""A height and a width."""


def get_progressive_shape(full_shape: Shape, first_scale: float, progress: float) -> Shape:
    """The input shape once the fraction `progress` of the steps is done. It grows in strides."""
    if first_scale >= 1 or progress >= _FULL_SIZE_PROGRESS:
        return full_shape
    scale = first_scale + (1 - first_scale) * progress / _FULL_SIZE_PROGRESS
    height, width = full_shape
    return scale_side(height, scale), scale_side(width, scale)


def augment_batch(images: Tensor, config: TrainConfig, output_shape: Shape) -> Tensor:
    """Randomly translate, zoom, rotate, flip, sharpen, relight and corrupt each image."""
    images = _resample_batch(images, config, output_shape)
    return corrupt_batch(images, config.corrupt) if config.corrupt else images


def _resample_batch(images: Tensor, config: TrainConfig, output_shape: Shape) -> Tensor:
    if config.sharpen or config.light:
        images = _apply_random_affine(images, config, output_shape, margin=_FILTER_MARGIN)
        return _apply_random_filter(images, config)
    if config.shift or config.turn or config.zoom > 1 or output_shape != images.shape[2:]:
        return _apply_random_affine(images, config, output_shape, margin=0)
    if config.flip:
        is_flipped = _draw_uniform(images).view(-1, 1, 1, 1) < 0
        return torch.where(is_flipped, images.flip(3), images)
    return images


def _draw_uniform(images: Tensor, limit: float = 1) -> Tensor:
    """A value from `-limit` to `limit` for each image."""
    return images.new_empty(len(images)).uniform_(-limit, limit)


def _apply_random_affine(
    images: Tensor, config: TrainConfig, output_shape: Shape, margin: int
) -> Tensor:
    """Resample to `output_shape`, plus `margin` pixels on each side."""
    batch_size, _, height, width = images.shape
    crop_scale = config.zoom ** -_draw_uniform(images).abs()
    angle = _draw_uniform(images, math.radians(config.turn))
    flip_sign = torch.where(_draw_uniform(images) < 0, -1, 1) if config.flip else 1
    offset_x = _draw_uniform(images) * (1 - crop_scale) + _draw_uniform(images, 2 * config.shift)
    offset_y = _draw_uniform(images) * (1 - crop_scale) + _draw_uniform(images, 2 * config.shift)
    cos = crop_scale * angle.cos()
    sin = crop_scale * angle.sin()
    x_row = [cos * flip_sign, -sin * height / width, offset_x]
    y_row = [sin * flip_sign * width / height, cos, offset_y]
    matrices = torch.stack(x_row + y_row, dim=1).view(batch_size, 2, 3)

    # The result of `affine_grid`, with a margin, and in a sixth of its time on a CPU.
    y_centers, x_centers = (
        (2 * torch.arange(-margin, side + margin, device=images.device) + 1) / side - 1
        for side in output_shape
    )
    y, x = torch.meshgrid(y_centers, x_centers, indexing="ij")
    points = torch.stack([x, y, torch.ones_like(y)]).flatten(1)
    grid = (matrices @ points).view(batch_size, 2, *y.shape).permute(0, 2, 3, 1)
    return functional.grid_sample(
        images, grid, mode="bilinear", padding_mode="reflection", align_corners=False
    )


def _apply_random_filter(images: Tensor, config: TrainConfig) -> Tensor:
    """Change sharpness, contrast and brightness with one convolution, which removes the margin."""
    batch_size, channels, height, width = images.shape
    blur = (_draw_uniform(images) - _SHARPEN_BIAS) * config.sharpen
    brightness = 1 + _draw_uniform(images, config.light)
    contrast = 1 + _draw_uniform(images, config.light)
    taps = (blur / _FILTER_TAP_COUNT)[:, None].repeat(1, _FILTER_TAP_COUNT)
    taps[:, _FILTER_TAP_COUNT // 2] += 1 - blur
    taps = taps * (brightness * contrast)[:, None]
    kernels = taps.view(batch_size, 1, _FILTER_SIDE, _FILTER_SIDE)
    biases = images.mean((1, 2, 3)) * (1 - contrast) * brightness
    planes = functional.conv2d(
        images.reshape(1, -1, height, width),
        kernels.repeat_interleave(channels, 0),
        biases.repeat_interleave(channels),
        groups=batch_size * channels,
    )
    return planes.view(batch_size, channels, *planes.shape[2:]).clamp_(0, 255)
