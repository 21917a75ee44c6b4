"""Grouping a stream of images into jobs for the worker threads."""

import os
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from dnnpipe.data.failure import Failure
from dnnpipe.infer.sources import NamedImage

# A job ends early at this size, so that large photos spread over the cores and few are in memory.
_MAX_JOB_BYTES = 16 * 2**20
# It also ends after this long, so that a camera's frames do not wait for a batch to fill.
_MAX_JOB_SECONDS = 0.02


class Job(NamedTuple):
    items: list[NamedImage | Failure]
    byte_count: int
    """The total size of its files and arrays."""


def group_into_jobs(
    items: Iterable[NamedImage | Failure], max_size: int, single_count: int
) -> Iterator[Job]:
    """Jobs of at most `max_size` items, after a job for each of the first `single_count`."""
    pending: list[NamedImage | Failure] = []
    byte_count = 0
    start = time.monotonic()
    try:
        for index, item in enumerate(items):
            pending.append(item)
            byte_count += _get_byte_count(item)
            if (
                len(pending) == max_size
                or index < single_count
                or byte_count >= _MAX_JOB_BYTES
                or time.monotonic() - start > _MAX_JOB_SECONDS
            ):
                yield Job(pending, byte_count)
                pending = []
                byte_count = 0
                start = time.monotonic()
    except Exception:  # The iterable failed. The items before the failure still get results.
        yield Job(pending, byte_count)
        raise
    if pending:
        yield Job(pending, byte_count)


def _get_byte_count(item: NamedImage | Failure) -> int:
    source = None if isinstance(item, Failure) else item.source
    if isinstance(source, np.ndarray):
        return source.nbytes
    if isinstance(source, (str, os.PathLike)):
        try:
            return os.stat(source).st_size  # noqa: PTH116 (making a Path costs more than the call)
        except (OSError, ValueError):  # Reading it will name the cause.
            return 0
    return len(source) if isinstance(source, bytes) else 0
