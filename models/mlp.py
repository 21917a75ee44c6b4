"""The multilayer perceptron, `mlp:WIDTHS`."""

from itertools import pairwise

from torch import nn

from dnnpipe.models.config import ModelConfig, parse_mlp_widths
from dnnpipe.models.layers import append_dropout, create_activation
from dnnpipe.models.small_net import SmallNet


def create_mlp(config: ModelConfig, dropout: float) -> SmallNet:
    widths = parse_mlp_widths(config.architecture)
    layers: list[nn.Module] = [nn.Flatten()]
    for in_features, out_features in pairwise(widths[:-1]):
        layers.append(nn.Linear(in_features, out_features, bias=config.bias))
        layers.append(append_dropout(create_activation(config.activation), dropout))
    classifier = nn.Linear(widths[-2], widths[-1], bias=config.bias)
    return SmallNet(layers, nn.Identity(), classifier)
