"""Automatic mixed precision: training in BF16 where that is faster than FP32."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from dnnpipe.models.layers import is_depthwise_convolution
from dnnpipe.train.config import Hyperparameters

_MAX_FAST_KERNEL_SIZE = 3


def has_native_bf16(device: torch.device) -> bool:
    """Where a device has to emulate BF16, FP32 is faster."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def allows_bf16(options: Hyperparameters, device: torch.device) -> bool:
    return options.precision == "auto" and has_native_bf16(device)


def autocast_bf16(device: torch.device, *, enabled: bool) -> AbstractContextManager[object]:
    return torch.autocast(device.type, torch.bfloat16) if enabled else nullcontext()


@contextmanager
def keep_slow_layers_in_fp32(module: nn.Module) -> Iterator[None]:
    """On a CPU, run in FP32 the depthwise convolutions whose gradients are slow in BF16.

    oneDNN has no fast BF16 gradient for the input of a strided one, or for a kernel wider than 3.
    A few such layers take half of a MobileNet's training time.
    """
    layers = [layer for layer in module.modules() if is_depthwise_convolution(layer)]
    for layer in layers:
        vars(layer)["forward"] = partial(_forward_depthwise, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _forward_depthwise(layer: nn.Conv2d, x: Tensor) -> Tensor:
    forward: Callable[[nn.Conv2d, Tensor], Tensor] = type(layer).forward
    has_slow_input_gradient = max(layer.stride) > 1 and x.requires_grad
    has_slow_weight_gradient = (
        max(layer.kernel_size) > _MAX_FAST_KERNEL_SIZE
        and layer.weight.requires_grad
        and torch.is_grad_enabled()
    )
    if x.is_cpu and (has_slow_input_gradient or has_slow_weight_gradient):
        with torch.autocast("cpu", enabled=False):
            return forward(layer, x.float()).to(x.dtype)
    return forward(layer, x)
