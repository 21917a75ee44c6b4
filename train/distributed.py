"""Distributed data-parallel training: communicating with the other processes under torchrun."""

import gc
import logging
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, distributed

from dnnpipe.errors import DnnpipeError
from dnnpipe.train.device import resolve_device
from dnnpipe.utils.logging import logger

T = TypeVar("T")

# The other processes wait while one downloads weights or decodes a large dataset.
_COLLECTIVE_TIMEOUT = timedelta(hours=6)
_LOOPBACK_INTERFACES = {"lo", "lo0"}


@dataclass(frozen=True)
class DistributedContext:
    """This process's device and rank. Without torchrun, `world_size` is 1.

    Every process must call `run_on_primary`, `run_on_all`, `all_reduce` and `map_sharded` in the
    same order.
    """

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_primary(self) -> bool:
        """Only the primary process reads and writes run directories."""
        return self.rank == 0

    @property
    def is_distributed(self) -> bool:
        return self.world_size > 1

    def run_on_primary(self, function: Callable[[], T]) -> T:
        """Call `function` in the primary process, and broadcast its result or `DnnpipeError`."""
        if not self.is_distributed:
            return function()
        results = [_capture_error(function) if self.is_primary else None]
        distributed.broadcast_object_list(results, src=0)
        _raise_first_error(results)
        return cast(T, results[0])

    def run_on_all(self, function: Callable[[], T]) -> list[T]:
        """Call `function` in every process, and gather the results or the first `DnnpipeError`."""
        if not self.is_distributed:
            return [function()]
        results: list[Any] = [None] * self.world_size
        distributed.all_gather_object(results, _capture_error(function))
        _raise_first_error(results)
        return results

    def shard(self, indices: Tensor) -> Tensor:
        """This process's part of `indices`."""
        return indices[self.rank :: self.world_size] if self.is_distributed else indices

    def all_reduce(self, values: Tensor) -> Tensor:
        """Sum `values` over the processes, in place."""
        if self.is_distributed:
            distributed.all_reduce(values)
        return values

    def map_sharded(self, function: Callable[[Tensor], Tensor], indices: Tensor) -> Tensor:
        """The result of `function(indices)`, of which each process computes its shard."""
        if not self.is_distributed:
            return function(indices)
        shard_output = function(self.shard(indices))
        output = shard_output.new_zeros(len(indices), *shard_output.shape[1:])
        output[self.rank :: self.world_size] = shard_output
        return self.all_reduce(output)

    def describe_device(self) -> str:
        if self.device.type == "cuda":
            name = torch.cuda.get_device_name(self.device)
        else:
            name = "MPS" if self.device.type == "mps" else "the CPU"
        return f"{name} ({self.world_size} processes)" if self.is_distributed else name


@contextmanager
def init_distributed(device_name: str | None) -> Iterator[DistributedContext]:
    """Select the device, and join torchrun's process group if there is one.

    Until it exits, cuDNN's TF32 is off, and only the primary process logs. The caller's random
    number generator state is then restored.
    """
    is_launched = distributed.is_available() and distributed.is_torchelastic_launched()
    local_rank = int(os.environ["LOCAL_RANK"]) if is_launched else None
    device = resolve_device(device_name, local_rank)
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            # cuDNN would round FP32 to TF32, and validation would not match the deployed model.
            stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        if not is_launched:
            yield DistributedContext(device)
            return
        if not distributed.is_initialized():
            stack.enter_context(_open_process_group(device))
        context = DistributedContext(device, distributed.get_rank(), distributed.get_world_size())
        if not context.is_primary:
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield context


def _capture_error(function: Callable[[], object]) -> object:
    try:
        return function()
    except DnnpipeError as error:
        return error


def _raise_first_error(results: list[Any]) -> None:
    for result in results:
        if isinstance(result, DnnpipeError):
            raise result


@contextmanager
def _open_process_group(device: torch.device) -> Iterator[None]:
    """No reference to the group may outlive this: Gloo's threads would abort the exit."""
    # If it is imported later, this module keeps the group in its default arguments.
    import_module("torch.distributed.nn")
    _bind_single_node_to_loopback()
    backend = "nccl" if device.type == "cuda" and distributed.is_nccl_available() else "gloo"
    distributed.init_process_group(backend, timeout=_COLLECTIVE_TIMEOUT)
    try:
        yield
    finally:
        gc.collect()  # DistributedDataParallel is in a reference cycle.
        distributed.destroy_process_group()


def _bind_single_node_to_loopback() -> None:
    """Gloo and NCCL listen on the machine's network address, which one node does not need."""
    if os.environ["WORLD_SIZE"] == os.environ["LOCAL_WORLD_SIZE"]:
        for name in {name for _, name in socket.if_nameindex()} & _LOOPBACK_INTERFACES:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", name)
