"""Running a network without gradients, for its logits or its features."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from dnnpipe.models.image_classifier import ImageClassifier, get_classifier_layers
from dnnpipe.models.layers import snap_to_grid
from dnnpipe.train.memory import map_batches
from dnnpipe.utils.progress import track_progress

# A CPU is fastest when a batch fits in its cache.
_CPU_BATCH_PIXELS = 2**18
_GPU_BATCH_PIXELS = 2**22

InputLoader = Callable[[Tensor], Tensor]
"""Maps sample indices to a batch of network inputs."""


def move_to_device(model: ImageClassifier, device: torch.device) -> ImageClassifier:
    return model.to(device).to(memory_format=torch.channels_last)


def get_deployed_model(model: ImageClassifier) -> ImageClassifier:
    """The network as it is saved and exported: in evaluation mode, and rounded if it has steps."""
    if model.config.activation == "step":
        model = copy.deepcopy(model)
        snap_to_grid(model, model.config.std[0])
    return model.eval()


def get_eval_batch_size(model: ImageClassifier) -> int:
    batch_pixels = _CPU_BATCH_PIXELS if model.mean.is_cpu else _GPU_BATCH_PIXELS
    return max(batch_pixels // (model.config.input.width * model.config.input.height), 1)


@torch.no_grad()
def compute_logits(
    module: nn.Module, load_inputs: InputLoader, indices: Tensor, batch_size: int
) -> Tensor:
    module.eval()
    batches = indices.split(batch_size)
    return map_batches(lambda batch: module(load_inputs(batch)), batches, len(indices))


@torch.no_grad()
def extract_features(model: ImageClassifier, load_images: InputLoader, indices: Tensor) -> Tensor:
    """The input of the classifier layer for each sample."""
    classifier = get_classifier_layers(model.eval().body)[0]
    classifier_inputs: list[Tensor] = []

    def record_input(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        classifier_inputs.append(inputs[0].float())

    def extract_batch(batch: Tensor) -> Tensor:
        model(load_images(batch))
        return classifier_inputs.pop()

    batches = indices.split(get_eval_batch_size(model))
    with classifier.register_forward_pre_hook(record_input):
        tracked_batches = track_progress(batches, len(batches), "features")
        return map_batches(extract_batch, tracked_batches, len(indices))
