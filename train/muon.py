"""The Muon optimizer. PyTorch's computes only in BF16, which is very slow where it is emulated."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, optim

# Of the odd quintic polynomial that each Newton-Schulz step applies to the singular values.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 3
_MIN_NORM = 1e-7
# The RMS of a typical AdamW update, so that both can share a learning rate.
_UPDATE_RMS = 0.2


class Muon(optim.Optimizer):
    """Nesterov momentum on matrices, with each update made nearly orthogonal."""

    def __init__(
        self, matrices: Iterable[Tensor], *, momentum: float, weight_decay: float, uses_bf16: bool
    ):
        super().__init__(matrices, {"lr": 0, "momentum": momentum, "weight_decay": weight_decay})
        self._dtype = torch.bfloat16 if uses_bf16 else torch.float32

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        [group] = self.param_groups
        for matrix in group["params"]:
            if matrix.grad is None:
                continue
            state = self.state[matrix]
            if not state:
                state["momentum_buffer"] = torch.zeros_like(matrix)
            average = state["momentum_buffer"].lerp_(matrix.grad, 1 - group["momentum"])
            update = _orthogonalize_matrix(
                matrix.grad.lerp(average, group["momentum"]).to(self._dtype)
            )
            scale = _UPDATE_RMS * math.sqrt(max(matrix.shape))
            matrix.mul_(1 - group["lr"] * group["weight_decay"])
            matrix.add_(update, alpha=-group["lr"] * scale)


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Move each singular value towards 1."""
    if matrix.shape[0] > matrix.shape[1]:  # The Gram matrix of the shorter side is smaller.
        return _orthogonalize_matrix(matrix.T).T
    linear, cubic, quintic = _COEFFICIENTS
    matrix = matrix / matrix.norm().clamp(min=_MIN_NORM)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(
            gram.addmm(gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear
        )
    return matrix
