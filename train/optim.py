"""The optimizers and learning rate schedules. docs/methods.md has their equations."""

import math
from typing import Any

import torch
from torch import Tensor, nn, optim

from dnnpipe.train.amp import allows_bf16
from dnnpipe.train.config import ScheduleName, TrainConfig
from dnnpipe.train.muon import Muon

_WARMUP_FRACTION = 0.2
_STEP_SCHEDULE_DECAY = 0.1
_STEP_SCHEDULE_STAGES = 3
_EXPONENTIAL_FINAL_FACTOR = 0.01
_ADAM_BETA_2 = 0.999
_RMSPROP_EPSILON = 1e-6


def compute_lr_factor(schedule: ScheduleName, step: int, step_count: int) -> float:
    """The fraction of the peak learning rate to use at `step`, which counts from 0."""
    progress = step / step_count
    match schedule:
        case "constant":
            return 1
        case "step":
            return _STEP_SCHEDULE_DECAY ** (_STEP_SCHEDULE_STAGES * step // step_count)
        case "exponential":
            return float(_EXPONENTIAL_FINAL_FACTOR**progress)
        case "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        case "one-cycle":
            warmup_steps = math.ceil(step_count * _WARMUP_FRACTION)
            if step < warmup_steps:
                return (step + 1) / warmup_steps
            return compute_lr_factor("cosine", step - warmup_steps, step_count - warmup_steps)


class Optimizer:
    """The config's optimizer over a module's trainable parameters.

    Muon is two optimizers: Muon for the hidden layers' weights, viewed as matrices, and
    AdamW for the classifier and the biases.
    """

    def __init__(self, module: nn.Module, config: TrainConfig):
        self._parameters = [
            parameter for parameter in module.parameters() if parameter.requires_grad
        ]
        weights = [parameter for parameter in self._parameters if parameter.ndim > 1]
        biases = [parameter for parameter in self._parameters if parameter.ndim <= 1]
        muon_weights = weights[:-1] if config.optimizer == "muon" else []
        self._muon_views = [(_view_as_matrix(weight.detach()), weight) for weight in muon_weights]
        groups = [
            {"params": weights[len(muon_weights) :], "weight_decay": config.weight_decay},
            {"params": biases, "weight_decay": 0},
        ]
        groups = [group for group in groups if group["params"]]
        self._optimizers = [_create_torch_optimizer(groups, config)]
        if muon_weights:
            matrices = [matrix for matrix, _ in self._muon_views]
            muon = Muon(
                matrices,
                momentum=config.momentum,
                weight_decay=config.weight_decay,
                uses_bf16=allows_bf16(config, matrices[0].device),
            )
            self._optimizers.append(muon)

    def step(self, learning_rate: float) -> None:
        """Update the parameters, and clear their gradients."""
        for matrix, weight in self._muon_views:
            matrix.grad = None if weight.grad is None else _view_as_matrix(weight.grad)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate
            optimizer.step()
        for parameter in self._parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Tensor]:
        """A flat dictionary, as safetensors stores it."""
        return {
            f"{optimizer_index}.{parameter_index}.{name}": tensor
            for optimizer_index, optimizer in enumerate(self._optimizers)
            for parameter_index, tensors in optimizer.state_dict()["state"].items()
            for name, tensor in tensors.items()
        }

    def load_state_dict(self, state_dict: dict[str, Tensor]) -> None:
        for optimizer_index, optimizer in enumerate(self._optimizers):
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            state: dict[int, dict[str, Tensor]] = {}
            for key, tensor in state_dict.items():
                owner_index, parameter_index, name = key.split(".")
                if int(owner_index) != optimizer_index:
                    continue
                # A fused optimizer assumes that its state has the memory layout of the parameter.
                template = parameters[int(parameter_index)] if tensor.ndim else tensor
                parameter_state = state.setdefault(int(parameter_index), {})
                parameter_state[name] = torch.empty_like(template).copy_(tensor)
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def _view_as_matrix(weight: Tensor) -> Tensor:
    """A view with a row for each output. Convolution weights must be channels-last."""
    if weight.ndim == 4:
        weight = weight.permute(0, 2, 3, 1)
    return weight.flatten(1)


def _create_torch_optimizer(groups: list[dict[str, Any]], config: TrainConfig) -> optim.Optimizer:
    match config.optimizer:
        case "sgd":
            return optim.SGD(groups, fused=True)
        case "momentum":
            return optim.SGD(groups, momentum=config.momentum, foreach=True)
        case "adagrad":
            return optim.Adagrad(groups, foreach=True)
        case "rmsprop":
            return optim.RMSprop(groups, alpha=config.momentum, eps=_RMSPROP_EPSILON, foreach=True)
        case "adam":
            return optim.Adam(groups, betas=(config.momentum, _ADAM_BETA_2), fused=True)
        case "adamw" | "muon":
            return optim.AdamW(groups, betas=(config.momentum, _ADAM_BETA_2), fused=True)
