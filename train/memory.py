"""Bounding the memory of training, and tuning glibc's allocator to reuse it between steps."""

import ctypes
import platform
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

MAX_IN_MEMORY_BYTES = 2**30
# The network and its activations need the rest.
_GPU_MEMORY_FRACTION = 0.25

# The `mallopt` parameters, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_TRAINING_TRIM_THRESHOLD = 2**30
# The current values cannot be read. These are the largest that glibc itself would choose.
_DEFAULT_TRIM_THRESHOLD = 2**26
_DEFAULT_MMAP_MAX = 65536
_TRIM_INTERVAL_SECONDS = 15

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_last_trim_time = time.monotonic()


def get_pixel_memory_limit(device: torch.device) -> int:
    """The bytes of decoded images that may stay on `device`."""
    if device.type != "cuda":
        return MAX_IN_MEMORY_BYTES
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return int(free_bytes * _GPU_MEMORY_FRACTION)


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Keep glibc from returning each large tensor to the kernel, which must then zero new pages.

    That takes a quarter of a MobileNet's training time on a CPU.
    """
    if _glibc is None:
        yield
        return
    _glibc.mallopt(_M_MMAP_MAX, 0)
    _glibc.mallopt(_M_TRIM_THRESHOLD, _TRAINING_TRIM_THRESHOLD)
    try:
        yield
    finally:
        _glibc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
        _glibc.mallopt(_M_TRIM_THRESHOLD, _DEFAULT_TRIM_THRESHOLD)
        _glibc.malloc_trim(0)


def trim_heap_periodically() -> None:
    """Return the heap's free gaps to the kernel: over a long run they add up to gigabytes."""
    global _last_trim_time
    if _glibc and time.monotonic() - _last_trim_time > _TRIM_INTERVAL_SECONDS:
        _glibc.malloc_trim(0)
        _last_trim_time = time.monotonic()


def map_batches(
    function: Callable[[Tensor], Tensor], batches: Iterable[Tensor], row_count: int
) -> Tensor:
    """Concatenate the outputs of `function`, which have `row_count` rows in total.

    Each output is copied and freed at once. If it were kept, it would fragment the memory that the
    next batch needs.
    """
    result = None
    start = 0
    for output in map(function, batches):
        if result is None:
            result = output.new_empty(row_count, *output.shape[1:])
        result[start : start + len(output)] = output
        start += len(output)
        trim_heap_periodically()
    assert result is not None
    return result
