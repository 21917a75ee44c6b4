"""An ordered, bounded parallel map, and the size of OpenCV's thread pool."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import cv2

T = TypeVar("T")
R = TypeVar("R")

# Enough that one slow image does not leave the other cores idle.
_PREFETCH_JOBS_PER_WORKER = 4

_thread_limit_lock = threading.Lock()
_active_thread_limits: list[int] = []
_original_thread_count = 0


def get_core_count() -> int:
    """The cores that this process may use, within its affinity mask and container quota."""
    return cv2.getNumberOfCPUs()


@contextmanager
def limit_opencv_threads(limit: int) -> Iterator[None]:
    """Size OpenCV's process-wide pool; the last of any overlapping users restores it."""
    global _original_thread_count
    with _thread_limit_lock:
        if not _active_thread_limits:
            _original_thread_count = cv2.getNumThreads()
        _active_thread_limits.append(limit)
        cv2.setNumThreads(limit)
    try:
        yield
    finally:
        with _thread_limit_lock:
            _active_thread_limits.remove(limit)
            cv2.setNumThreads(
                _active_thread_limits[-1] if _active_thread_limits else _original_thread_count
            )


def map_in_order(
    function: Callable[[T], R], jobs: Iterable[T], workers: int, pool_size: int = 1
) -> Iterator[R]:
    """A lazy `map` on threads. `jobs` is only ever advanced on the caller's thread.

    Threads are enough because OpenCV releases the GIL. Each runs OpenCV single-threaded: its pool
    serves one caller at a time, and would compete with the workers for the cores. Where they leave
    cores idle, `pool_size` gives those to it.
    """
    futures: deque[Future[R]] = deque()
    max_pending = _PREFETCH_JOBS_PER_WORKER * workers
    with limit_opencv_threads(pool_size):
        pool = ThreadPoolExecutor(workers, thread_name_prefix="dnnpipe")
        try:
            for future in _submit_jobs(pool, function, jobs):
                futures.append(future)
                while futures and (futures[0].done() or len(futures) >= max_pending):
                    yield futures.popleft().result()
            while futures:
                yield futures.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def _submit_jobs(
    pool: ThreadPoolExecutor, function: Callable[[T], R], jobs: Iterable[T]
) -> Iterator[Future[R]]:
    """If `jobs` raises, the error is delivered in order, after the results of the earlier jobs."""
    try:
        for job in jobs:
            yield pool.submit(function, job)
    except Exception as error:
        failed_future: Future[R] = Future()
        failed_future.set_exception(error)
        yield failed_future
