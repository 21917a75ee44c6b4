"""Recomputing batch norm's running statistics on training images without augmentation.

Augmentation blurs and shrinks the images, and statistics from those cost a MobileNet several
points of accuracy.
"""

import math
from collections.abc import Sequence

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from dnnpipe.models.image_classifier import ImageClassifier
from dnnpipe.train.amp import autocast_bf16
from dnnpipe.train.dataset import TrainingDataset

_SAMPLE_PIXELS = 2**20
_MIN_SAMPLE_SIZE = 128
_MAX_SAMPLE_SIZE = 2048
_MIN_BATCH_SIZE = 4
_MAX_BATCH_SIZE = 128


@torch.no_grad()
def update_batch_norm_statistics(
    model: ImageClassifier,
    layers: Sequence[_BatchNorm],
    dataset: TrainingDataset,
    micro_batch_size: int,
    *,
    uses_bf16: bool,
) -> None:
    """Leaves `model` in evaluation mode. Every process uses the same sample of images."""
    indices = dataset.fit_indices
    image_pixels = model.config.input.height * model.config.input.width
    sample_size = max(_SAMPLE_PIXELS // image_pixels, _MIN_SAMPLE_SIZE)
    sample_size = min(sample_size, _MAX_SAMPLE_SIZE, len(indices))
    order = torch.randperm(len(indices), generator=torch.Generator().manual_seed(0))
    sample = indices[order[:sample_size].to(indices.device)]
    batch_size = min(max(micro_batch_size, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)

    model.eval()
    batches = sample.tensor_split(math.ceil(sample_size / batch_size))
    for batch_number, batch in enumerate(batches, 1):
        for layer in layers:
            layer.training = True
            layer.momentum = 1 / batch_number  # A cumulative average.
        with autocast_bf16(dataset.device, enabled=uses_bf16):
            model(dataset.get_images(batch))
    model.eval()
