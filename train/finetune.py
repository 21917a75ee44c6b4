"""Fine-tuning: loading an earlier run's weights, and freezing layers."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from dnnpipe.errors import InvalidArgumentError
from dnnpipe.models.image_classifier import ImageClassifier, get_classifier_layers
from dnnpipe.models.layers import is_depthwise_convolution
from dnnpipe.train.checkpoint import EarlierRun
from dnnpipe.utils.logging import logger

# A layer whose output is 1 pixel wide, as in a squeeze-and-excitation block, is not an early one.
_MIN_EARLY_LAYER_WIDTH = 2


@torch.no_grad()
def load_init_weights(model: ImageClassifier, run: EarlierRun) -> None:
    """Copy the run's weights. Classes are matched by name, and a new class starts near zero."""
    old_labels = run.model_config.labels
    new_labels = model.config.labels
    old_index_by_label = {label: index for index, label in enumerate(old_labels)}
    new_indices = [index for index, label in enumerate(new_labels) if label in old_index_by_label]
    old_indices = [old_index_by_label[new_labels[index]] for index in new_indices]
    shared_count = len(new_indices)
    logger.info(
        f"classes: {shared_count} kept, {len(new_labels) - shared_count} new, "
        f"{len(old_labels) - shared_count} dropped"
    )
    model.reset_classifier()
    classifier_parameters = {
        parameter for layer in get_classifier_layers(model.body) for parameter in layer.parameters()
    }
    state_dict = model.body.state_dict(keep_vars=True)
    for name in sorted({*state_dict, *run.state_dict}):
        target = state_dict.get(name)
        source = run.state_dict.get(name)
        is_per_class = target in classifier_parameters
        first_axis = 1 if is_per_class else 0
        if (
            target is None
            or source is None
            or target.shape[first_axis:] != source.shape[first_axis:]
        ):
            raise InvalidArgumentError(
                "size",
                f"the weights of the `init` run are for an input of {run.model_config.input}, "
                f"and {name} does not fit {model.config.input}. Leave out `size`",
            )
        if is_per_class:
            target[new_indices] = source[old_indices]
        else:
            target.copy_(source)


@torch.no_grad()
def freeze_early_layers(model: ImageClassifier, stride: int) -> set[nn.Module]:
    """Freeze the layers up to the last whose output is 1/`stride` of the input's width.

    They process the most pixels, so they take most of the time, and their edges and textures suit
    any photo. Depthwise convolutions are frozen too: they are slow to train, and have few weights.

    Returns:
        The frozen layers.
    """
    resize_config = model.config.input
    layers = [layer for layer in model.modules() if isinstance(layer, (nn.Conv2d, nn.BatchNorm2d))]
    min_width = max(resize_config.width // stride, _MIN_EARLY_LAYER_WIDTH)
    called_layers: list[nn.Module] = []
    early_layer_count = 0

    def record_call(layer: nn.Module, inputs: object, output: Tensor) -> None:
        nonlocal early_layer_count
        called_layers.append(layer)
        if output.shape[-1] >= min_width:
            early_layer_count = len(called_layers)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(record_call))
        input_shape = 1, resize_config.channels, resize_config.height, resize_config.width
        model.eval()(model.mean.new_zeros(input_shape))
    frozen_layers = set(called_layers[:early_layer_count])
    frozen_layers.update(filter(is_depthwise_convolution, layers))
    frozen_layers.difference_update(model.get_classifier_modules())
    for frozen_layer in frozen_layers:
        frozen_layer.requires_grad_(False)
    return frozen_layers
