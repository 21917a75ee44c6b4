"""Measuring how fast this machine decodes a dataset's images, trains a network and runs it."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch

from dnnpipe.data.image.resize import ResizeConfig
from dnnpipe.data.sample import Sample
from dnnpipe.errors import PictureError
from dnnpipe.models.image_classifier import ImageClassifier
from dnnpipe.train.amp import autocast_bf16, keep_slow_layers_in_fp32
from dnnpipe.train.config import TrainConfig
from dnnpipe.train.finetune import freeze_early_layers
from dnnpipe.train.optim import Optimizer
from dnnpipe.train.prediction import get_eval_batch_size, move_to_device
from dnnpipe.train.tasks import get_micro_batch_size
from dnnpipe.train.transforms import augment_batch, get_progressive_shape
from dnnpipe.utils.parallel import get_core_count

_MEASUREMENT_SECONDS = 0.5
_DECODED_IMAGE_COUNT = 16
_PROGRESS_SAMPLE_COUNT = 100


class NetworkCost(NamedTuple):
    """The seconds for one image."""

    training: float
    inference: float


def measure_decoding_seconds(samples: Sequence[Sample], resize_config: ResizeConfig) -> float:
    """For all of `samples`, if none is cached, on every core."""
    subset = samples[:: math.ceil(len(samples) / _DECODED_IMAGE_COUNT)]
    durations = []
    for sample in subset:
        start_time = time.perf_counter()
        with suppress(PictureError):
            resize_config.preprocess(sample.source)
        durations.append(time.perf_counter() - start_time)
    # The median, because the first call also imports a decoder.
    return statistics.median_low(durations) * len(samples) / get_core_count()


def measure_network_cost(
    model: ImageClassifier,
    config: TrainConfig,
    device: torch.device,
    *,
    local_batch_size: int,
    uses_bf16: bool,
) -> NetworkCost:
    """It trains `model` on noise, so the model is of no use afterwards."""
    move_to_device(model, device).eval()

    def create_images(count: int) -> torch.Tensor:
        return torch.rand(count, *model.config.input.shape, device=device).permute(0, 3, 1, 2) * 255

    images = create_images(get_eval_batch_size(model))
    with torch.no_grad():
        inference_seconds = _measure_seconds(lambda: model(images).sum().item()) / len(images)
    if config.freeze:
        return NetworkCost(0, inference_seconds)

    frozen_layers = freeze_early_layers(model, config.hold_stride) if config.hold_stride else set()
    for layer in model.modules():
        layer.training = layer not in frozen_layers
    optimizer = Optimizer(model, config)
    # Batch norm needs two images.
    images = create_images(max(min(local_batch_size, get_micro_batch_size(model, device)), 2))
    full_shape = model.config.input.height, model.config.input.width

    def run_step() -> float:
        inputs = augment_batch(images, config, full_shape)
        with autocast_bf16(device, enabled=uses_bf16):
            loss = model(inputs).float().square().mean()
        loss.backward()
        optimizer.step(0)
        return float(loss.item())  # It waits for a GPU.

    with keep_slow_layers_in_fp32(model):
        training_seconds = _measure_seconds(run_step) / len(images)
    mean_area = statistics.fmean(
        math.prod(
            get_progressive_shape(full_shape, config.first_scale, index / _PROGRESS_SAMPLE_COUNT)
        )
        for index in range(_PROGRESS_SAMPLE_COUNT)
    )
    return NetworkCost(training_seconds * mean_area / math.prod(full_shape), inference_seconds)


def _measure_seconds(function: Callable[[], object]) -> float:
    function()  # The first call allocates memory and selects kernels.
    call_count = 0
    start_time = time.perf_counter()
    while (elapsed_seconds := time.perf_counter() - start_time) < _MEASUREMENT_SECONDS:
        function()
        call_count += 1
    return elapsed_seconds / call_count
