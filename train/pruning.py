"""Structured pruning: removing the inner channels of a MobileNet's or EfficientNet's blocks."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dnnpipe.models.image_classifier import ImageClassifier
from dnnpipe.models.layers import is_depthwise_convolution

# The narrower blocks come first, and have few redundant channels.
_MIN_CHANNEL_COUNT = 96
# The engines compute this many channels at a time.
_CHANNEL_MULTIPLE = 16


@dataclass
class _ChannelStatistics:
    """Sums over the images, for each inner channel of one block."""

    importances: Tensor
    """The squared change of the logits if the channel were zero, to the first order."""
    output_sums: Tensor
    """Of the channel's mean value, where the block's last convolution reads it."""
    image_count: int = 0

    def add_outputs(self, layer: nn.Module, inputs: tuple[Tensor]) -> None:
        self.output_sums += inputs[0].detach().mean((2, 3)).sum(0)
        self.image_count += len(inputs[0])


def list_prunable_blocks(model: ImageClassifier) -> list[Any]:
    """The inverted residual blocks whose every layer `prune_channels` knows."""
    return [
        block
        for block in model.modules()
        if type(block).__name__ == "InvertedResidual" and _is_prunable(block)
    ]


def _is_prunable(block: Any) -> bool:
    convolutions = block.conv_pw, block.conv_dw, block.conv_pwl
    return (
        all(isinstance(layer, nn.Conv2d) for layer in convolutions)
        and block.conv_pw.groups == block.conv_pwl.groups == 1
        and tuple(block.conv_pwl.kernel_size) == (1, 1)
        and is_depthwise_convolution(block.conv_dw)
        and isinstance(block.bn2, nn.BatchNorm2d)
        and isinstance(block.aa, nn.Identity)
        and type(block.se).__name__ in ("Identity", "SqueezeExcite")
        and block.conv_pw.out_channels >= _MIN_CHANNEL_COUNT
    )


def prune_channels(model: ImageClassifier, fraction: float, batches: Iterable[Tensor]) -> None:
    """Remove that fraction of each block's channels: those that matter least to these images.

    The model needs fine-tuning afterwards, and no longer has the shapes that its config implies.
    """
    blocks = list_prunable_blocks(model)
    for block, statistics in zip(blocks, _measure_channels(model, blocks, batches), strict=True):
        importances = statistics.importances
        multiple_count = max(round(len(importances) * (1 - fraction) / _CHANNEL_MULTIPLE), 1)
        is_kept = torch.zeros_like(importances, dtype=torch.bool)
        is_kept[importances.topk(multiple_count * _CHANNEL_MULTIPLE).indices] = True
        _prune_block(block, is_kept, statistics.output_sums / statistics.image_count)


def _measure_channels(
    model: ImageClassifier, blocks: list[Any], batches: Iterable[Tensor]
) -> list[_ChannelStatistics]:
    statistics = [
        _ChannelStatistics(torch.zeros_like(block.bn2.weight), torch.zeros_like(block.bn2.weight))
        for block in blocks
    ]
    parameters = [tensor for block in blocks for tensor in (block.bn2.weight, block.bn2.bias)]
    with ExitStack() as hooks:
        for block, each in zip(blocks, statistics, strict=True):
            hooks.enter_context(block.conv_pwl.register_forward_pre_hook(each.add_outputs))
        for images in batches:
            logits = model.eval()(images)
            # One random projection of the logits estimates their squared change without labels.
            gradients = torch.autograd.grad(logits, parameters, torch.randn_like(logits))
            changes = [p.detach() * g for p, g in zip(parameters, gradients, strict=True)]
            for index, each in enumerate(statistics):
                each.importances += (changes[2 * index] + changes[2 * index + 1]) ** 2
    return statistics


@torch.no_grad()
def _prune_block(block: Any, is_kept: Tensor, channel_means: Tensor) -> None:
    # The batch norm makes up for the mean of what is removed: fine-tuning may leave it frozen.
    block.bn3.running_mean -= block.conv_pwl.weight[:, ~is_kept, 0, 0] @ channel_means[~is_kept]
    producers = [block.conv_pw, block.bn1, block.conv_dw, block.bn2]
    consumers = [block.conv_pwl]
    if not isinstance(block.se, nn.Identity):
        producers.append(block.se.conv_expand)
        consumers.append(block.se.conv_reduce)

    channel_count = int(is_kept.sum())
    for layer in producers:
        for name, parameter in list(layer.named_parameters(recurse=False)):
            setattr(layer, name, nn.Parameter(parameter[is_kept]))
        if isinstance(layer, nn.BatchNorm2d):
            for name in ("running_mean", "running_var"):
                setattr(layer, name, getattr(layer, name)[is_kept])
            layer.num_features = channel_count
        else:
            layer.out_channels = channel_count
    for layer in consumers:
        layer.weight = nn.Parameter(layer.weight[:, is_kept])
        layer.in_channels = channel_count
    block.conv_dw.in_channels = block.conv_dw.groups = channel_count
