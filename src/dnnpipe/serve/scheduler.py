"""The queue of images, and the worker threads that take batches from it."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus

import cv2

from dnnpipe.serve.limits import Limits
from dnnpipe.serve.metrics import ServerMetrics
from dnnpipe.serve.responses import HttpError
from dnnpipe.serve.tasks import Task
from dnnpipe.utils.parallel import limit_opencv_threads

RunBatch = Callable[[Sequence[Task], bool], None]
"""Completes the future of each task. The second argument is `latency_mode`."""


class Scheduler:
    """No task waits for a batch to fill: batches form only from tasks that are waiting anyway.

    A task that finds the server idle runs on every core. Otherwise each worker has one core.
    """

    def __init__(
        self, run_batch: RunBatch, worker_count: int, limits: Limits, metrics: ServerMetrics
    ):
        self._run_batch = run_batch
        self._worker_count = worker_count
        self._max_queue_length = limits.max_queue_length
        self._metrics = metrics
        self._queue: deque[Task] = deque()
        self._condition = threading.Condition()
        self._busy_count = 0
        self._is_stopping = False
        metrics.queue_depth.set_function(lambda: len(self._queue))

    @contextmanager
    def run_workers(self) -> Iterator[None]:
        workers = [
            threading.Thread(target=self._run_worker, name="dnnpipe-worker", daemon=True)
            for _ in range(self._worker_count)
        ]
        with limit_opencv_threads(1):
            for worker in workers:
                worker.start()
            try:
                yield
            finally:
                with self._condition:
                    self._is_stopping = True
                    self._condition.notify_all()
                for worker in workers:
                    worker.join()

    def validate_capacity(self, task_count: int) -> None:
        if len(self._queue) + task_count > self._max_queue_length:
            raise HttpError(
                HTTPStatus.SERVICE_UNAVAILABLE,
                f"the queue is full, at its limit of {self._max_queue_length} images; try again",
            )

    def submit(self, tasks: Sequence[Task]) -> None:
        """Queue all of `tasks`, or raise and queue none."""
        with self._condition:
            self.validate_capacity(len(tasks))
            self._queue.extend(tasks)
            self._condition.notify(len(tasks))

    def discard_cancelled(self) -> None:
        with self._condition:
            self._queue = deque(task for task in self._queue if not task.future.cancelled())

    def _run_worker(self) -> None:
        while self._run_next_batch():
            pass

    def _run_next_batch(self) -> bool:
        """A function of its own, so that an idle worker keeps no image or old model alive."""
        with self._condition:
            self._condition.wait_for(lambda: self._queue or self._is_stopping)
            if self._is_stopping:
                return False
            tasks = self._take_batch()
            latency_mode = not (self._busy_count or self._queue)
            self._busy_count += 1
            backend = tasks[0].model.session.backend
            thread_count = backend.thread_count if latency_mode else backend.opencv_thread_count
            if cv2.getNumThreads() != thread_count:
                cv2.setNumThreads(thread_count)
        try:
            if tasks := [task for task in tasks if task.future.set_running_or_notify_cancel()]:
                self._metrics.batch_size.observe(len(tasks))
                self._run_batch(tasks, latency_mode)
        finally:
            with self._condition:
                self._busy_count -= 1
        return True

    def _take_batch(self) -> list[Task]:
        """The oldest task, and others like it if that leaves enough for the other engines."""
        first = self._queue.popleft()
        policy = first.model.session.batch_policy
        engine_count = first.model.session.backend.max_concurrency
        max_count = min(policy.batch_size, math.ceil((len(self._queue) + 1) / engine_count))
        if max_count < max(policy.min_image_count, 2) or first.options.regions:
            return [first]
        others = []
        for task in self._queue:
            if task.model is first.model and task.options == first.options:
                others.append(task)
                if len(others) == max_count - 1:
                    break
        if 1 + len(others) < policy.min_image_count:
            return [first]
        for task in others:
            self._queue.remove(task)
        return [first, *others]
