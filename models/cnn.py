"""The small convolutional network, `cnn`."""

from torch import nn

from dnnpipe.models.config import ModelConfig
from dnnpipe.models.layers import append_dropout, create_activation
from dnnpipe.models.small_net import SmallNet

_FIRST_STAGE_CHANNELS = 32
_MAX_CHANNELS = 256
_MIN_POOLED_SIDE = 6


def create_cnn(config: ModelConfig, dropout: float) -> SmallNet:
    """Stages that each halve the feature map, until its short side is under _MIN_POOLED_SIDE."""
    in_channels: int = config.input.channels
    out_channels = _FIRST_STAGE_CHANNELS
    short_side = min(config.input.width, config.input.height)
    layers: list[nn.Module] = []
    while not layers or short_side >= _MIN_POOLED_SIDE:
        downsample = short_side >= _MIN_POOLED_SIDE
        layers += _create_stage(config, in_channels, out_channels, downsample=downsample)
        in_channels = out_channels
        out_channels = min(2 * out_channels, _MAX_CHANNELS)
        short_side //= 2
    pool = append_dropout(nn.AdaptiveAvgPool2d(1), dropout)
    classifier = nn.Linear(in_channels, len(config.labels), bias=config.bias)
    return SmallNet(layers, pool, classifier)


def _create_stage(
    config: ModelConfig, in_channels: int, out_channels: int, *, downsample: bool
) -> list[nn.Module]:
    return [
        nn.Conv2d(in_channels, out_channels, kernel_size=3, padding=1, bias=False),
        # Pooling first leaves a quarter of the pixels for the norm and the activation.
        nn.MaxPool2d(2) if downsample else nn.Identity(),
        nn.BatchNorm2d(out_channels, affine=config.bias),
        create_activation(config.activation),
        nn.Conv2d(out_channels, out_channels, kernel_size=3, padding=1, bias=False),
        nn.BatchNorm2d(out_channels, affine=config.bias),
        create_activation(config.activation),
    ]
