"""The activation functions and layer helpers of the MLP and the CNN.

The step activation needs care to give the same output in every backend. A sum within rounding error
of the threshold would fire in one backend and not in another, and each later layer would amplify
the difference. So a deployed network's weights are rounded to a grid, which puts every sum on a
grid too, and each threshold lies halfway between two grid points.
"""

from typing import TypeGuard

import torch
from torch import Tensor, nn

from dnnpipe.models.config import Activation

_LEAKY_RELU_SLOPE = 0.2
_SURROGATE_STEEPNESS = 4
_WEIGHT_GRID_SPACING = 2.0**-9


class Step(nn.Module):
    """The perceptron's step function, with a sigmoid's gradient as a surrogate in training."""

    def forward(self, x: Tensor) -> Tensor:
        output = x.sign().relu()
        if not self.training:
            return output
        # The step's own gradient is zero. This term is zero too, but has the surrogate's gradient.
        surrogate = torch.sigmoid(_SURROGATE_STEEPNESS * x)
        return output + (surrogate - surrogate.detach())


def create_activation(name: Activation) -> nn.Module:
    match name:
        case "step":
            return Step()
        case "sigmoid":
            return nn.Sigmoid()
        case "tanh":
            return nn.Tanh()
        case "relu":
            return nn.ReLU(inplace=True)
        case "leaky-relu":
            return nn.LeakyReLU(_LEAKY_RELU_SLOPE, inplace=True)


def append_dropout(layer: nn.Module, dropout: float) -> nn.Module:
    """Wrap both in one module: state-dict keys hold layer indices, which must not shift."""
    return nn.Sequential(layer, nn.Dropout(dropout)) if dropout else layer


def is_depthwise_convolution(layer: nn.Module) -> TypeGuard[nn.Conv2d]:
    return isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels > 1


def round_to_power_of_two(std: float) -> float:
    """An integer pixel minus an integer mean, divided by the result, is exact in FP32."""
    return float(2 ** torch.tensor(std).log2().round())


@torch.no_grad()
def snap_to_grid(network: nn.Module, input_std: float) -> None:
    """Round the parameters of the layers before each `Step`, in place.

    `input_std` is the power of two by which the network's input is divided.
    """
    output_spacing = _WEIGHT_GRID_SPACING / input_std
    preceding_layers: list[nn.Linear | nn.Conv2d | nn.BatchNorm2d] = []
    for module in network.modules():
        if isinstance(module, (nn.Linear, nn.Conv2d, nn.BatchNorm2d)):
            preceding_layers.append(module)
        elif isinstance(module, Step):
            for layer in preceding_layers:
                if isinstance(layer, nn.BatchNorm2d):
                    _snap_batch_norm(layer, output_spacing)
                else:
                    _snap_weights(layer, output_spacing)
            output_spacing = _WEIGHT_GRID_SPACING
            preceding_layers = []


def _snap_weights(layer: nn.Linear | nn.Conv2d, output_spacing: float) -> None:
    layer.weight.div_(_WEIGHT_GRID_SPACING).round_().mul_(_WEIGHT_GRID_SPACING)
    if layer.bias is not None:
        layer.bias.copy_(_round_to_midpoints(layer.bias, output_spacing))


def _snap_batch_norm(layer: nn.BatchNorm2d, output_spacing: float) -> None:
    assert layer.running_mean is not None and layer.running_var is not None
    threshold = layer.running_mean
    if layer.affine:
        std = (layer.running_var + layer.eps).sqrt()
        threshold = threshold - (layer.bias * std / layer.weight).nan_to_num(0, 0, 0)
    layer.running_mean += _round_to_midpoints(threshold, output_spacing) - threshold


def _round_to_midpoints(values: Tensor, spacing: float) -> Tensor:
    return ((values / spacing).floor() + 0.5) * spacing
