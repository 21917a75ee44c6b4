"""Choosing the training device."""

import re

import torch

from dnnpipe.errors import InvalidArgumentError


def resolve_device(name: str | None, local_rank: int | None) -> torch.device:
    """The device `name`, or else the fastest. `local_rank` is None except under torchrun."""
    name = str(name or "auto").lower()
    if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]{1,2})?", name):
        raise InvalidArgumentError(
            "device", f"expected `device` to be auto, cpu, cuda, cuda:N or mps, got {name}"
        )
    if name == "auto":
        name = _find_fastest_device_type(allow_mps=local_rank is None)
    if local_rank is not None and name not in ("cpu", "cuda"):
        raise InvalidArgumentError(
            "device", f"under torchrun, expected `device` to be cpu or cuda, got {name}"
        )
    if name == "mps" and not torch.backends.mps.is_available():
        raise InvalidArgumentError(
            "device", '`device="mps"` needs a Mac with Apple silicon; use `device="cpu"`'
        )
    if not name.startswith("cuda"):
        return torch.device(name)
    if not torch.cuda.is_available():
        cause = "finds no GPU; check nvidia-smi" if torch.version.cuda else "was built without CUDA"
        raise InvalidArgumentError(
            "device", f'cannot train on {name}: this PyTorch {cause}. Or use `device="cpu"`'
        )
    index = int(name.partition(":")[2] or local_rank or 0)
    gpu_count = torch.cuda.device_count()
    if index >= gpu_count:
        raise InvalidArgumentError(
            "device", f"cannot train on cuda:{index}: this machine has {gpu_count} GPU(s)"
        )
    return torch.device("cuda", index)


def _find_fastest_device_type(*, allow_mps: bool) -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if allow_mps and torch.backends.mps.is_available() else "cpu"
