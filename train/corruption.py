"""Augmenting a batch with what cameras do to images: exposure, defocus, noise and compression."""

import math

import torch
from torch import Tensor
from torch.nn import functional

_MAX_GAIN = 2.2
_MIN_GAIN = 0.3
# In pixels of an image with the area of a square of `_REFERENCE_SIDE`.
_MAX_BLUR_SIGMA = 3.2
_REFERENCE_SIDE = 224
_MIN_BLUR_SIGMA = 0.2
_KERNEL_RADIUS_IN_SIGMAS = 2
_MAX_NOISE_SIGMA = 28

_JPEG_QUALITY_RANGE = (8, 50)
_BLOCK_SIDE = 8
_CHROMA_SUBSAMPLING = 2
_MID_GRAY = 128
_BGR_TO_YCBCR = ((0.114, 0.587, 0.299), (0.5, -0.3313, -0.1687), (-0.0813, -0.4187, 0.5))
# Linear fits to the standard's quantization tables, which are for this quality: the step of the
# constant term, and its increase with each horizontal or vertical frequency.
_REFERENCE_QUALITY = 50
_LUMA_STEPS = (12, 7)
_CHROMA_STEPS = (17, 14)


def corrupt_batch(images: Tensor, probability: float) -> Tensor:
    """Give each image one corruption of random severity, with `probability`.

    The batch must be in random order, because each kind is applied to a contiguous slice of it.
    """
    functions = (_change_exposure, _add_defocus, _add_noise, _compress_jpeg)
    # Drawn on the CPU, so that a GPU need not wait for the sizes of the slices.
    kinds = (torch.rand(len(images)) * len(functions) / probability).clamp(max=len(functions))
    counts = kinds.long().bincount(minlength=len(functions) + 1).tolist()
    *slices, unchanged = images.split(counts)
    corrupted = [
        function(part).clamp_(0, 255)
        for function, part in zip(functions, slices, strict=True)
        if len(part)
    ]
    return torch.cat([*corrupted, unchanged])


def _draw_uniform(images: Tensor, low: float, high: float) -> Tensor:
    return images.new_empty(len(images), 1, 1, 1).uniform_(low, high)


def _draw_log_uniform(images: Tensor, low: float, high: float) -> Tensor:
    return _draw_uniform(images, math.log(low), math.log(high)).exp()


def _change_exposure(images: Tensor) -> Tensor:
    return images * _draw_log_uniform(images, _MIN_GAIN, _MAX_GAIN)


def _add_noise(images: Tensor) -> Tensor:
    return images + torch.randn_like(images) * _draw_uniform(images, 0, _MAX_NOISE_SIGMA)


def _add_defocus(images: Tensor) -> Tensor:
    """A Gaussian blur, as one pass along each axis."""
    _, channels, height, width = images.shape
    max_sigma = max(_MAX_BLUR_SIGMA * math.sqrt(height * width) / _REFERENCE_SIDE, _MIN_BLUR_SIGMA)
    radius = math.ceil(max_sigma * _KERNEL_RADIUS_IN_SIGMAS)
    offsets = torch.arange(-radius, radius + 1, device=images.device)
    kernels = (-((offsets / _draw_uniform(images, _MIN_BLUR_SIGMA, max_sigma)) ** 2) / 2).softmax(3)
    kernels = kernels.repeat_interleave(channels, 0)
    planes = functional.pad(images, [radius] * 4, mode="replicate").flatten(0, 1)[None]
    for kernel in (kernels, kernels.mT):
        planes = functional.conv2d(planes, kernel, groups=len(kernel))
    return planes.reshape(images.shape)


def _compress_jpeg(images: Tensor) -> Tensor:
    """JPEG's lossy steps: chroma subsampling, and quantizing the DCT of each block."""
    _, channels, height, width = images.shape
    unit = _BLOCK_SIDE * _CHROMA_SUBSAMPLING
    planes = functional.pad(images, [0, -width % unit, 0, -height % unit], mode="replicate")
    planes = planes - _MID_GRAY
    scales = _REFERENCE_QUALITY / _draw_log_uniform(images, *_JPEG_QUALITY_RANGE)
    if channels == 1:
        planes = _quantize_blocks(planes, scales, *_LUMA_STEPS)
    else:
        to_ycbcr = torch.tensor(_BGR_TO_YCBCR)
        planes = _mix_channels(planes, to_ycbcr)
        luma = _quantize_blocks(planes[:, :1], scales, *_LUMA_STEPS)
        chroma = functional.avg_pool2d(planes[:, 1:], _CHROMA_SUBSAMPLING)
        chroma = _quantize_blocks(chroma, scales, *_CHROMA_STEPS)
        chroma = functional.interpolate(chroma, scale_factor=_CHROMA_SUBSAMPLING, mode="bilinear")
        planes = _mix_channels(torch.cat([luma, chroma], 1), to_ycbcr.inverse())
    return planes[:, :, :height, :width] + _MID_GRAY


def _mix_channels(planes: Tensor, matrix: Tensor) -> Tensor:
    return torch.einsum("oc,nchw->nohw", matrix.to(planes), planes)


def _quantize_blocks(
    planes: Tensor, scales: Tensor, first_step: int, step_increment: int
) -> Tensor:
    frequencies = torch.arange(_BLOCK_SIDE).to(planes)
    dct = (math.pi / _BLOCK_SIDE * frequencies[:, None] * (frequencies + 0.5)).cos()
    dct = functional.normalize(dct, dim=1)
    steps = scales[..., None, None] * (
        first_step + step_increment * (frequencies[:, None] + frequencies)
    )
    # N x C x block rows x block columns x 8 x 8.
    blocks = planes.unfold(2, _BLOCK_SIDE, _BLOCK_SIDE).unfold(3, _BLOCK_SIDE, _BLOCK_SIDE)
    coefficients = (dct @ blocks @ dct.T / steps).round() * steps
    return (dct.T @ coefficients @ dct).transpose(3, 4).reshape(planes.shape)
