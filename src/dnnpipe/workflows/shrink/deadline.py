"""The time limit of a search, which also stops a training run that cannot meet it."""

import time
from collections.abc import Callable

from dnnpipe.train.trainer import Callback, Trainer

_MIN_SECONDS_TO_EXTRAPOLATE = 3


class DeadlineExceededError(Exception):
    """It abandons one candidate, and never leaves the search."""


class Deadline(Callback):
    """`end_time` is on the clock of `get_time`."""

    def __init__(self, end_time: float, get_time: Callable[[], float] = time.monotonic):
        self.end_time = end_time
        self._get_time = get_time
        self._reference_point: tuple[float, float] | None = None

    def validate_remaining_time(self, required_seconds: float = 0) -> None:
        if self._get_time() + required_seconds > self.end_time:
            raise DeadlineExceededError

    def on_step_start(self, trainer: Trainer) -> None:
        now = self._get_time()
        remaining_seconds = 0.0
        if not trainer.progress:
            self._reference_point = None
        elif self._reference_point is None:  # The first step is far slower than the rest.
            self._reference_point = now, trainer.progress
        else:
            start_time, start_progress = self._reference_point
            if now - start_time > _MIN_SECONDS_TO_EXTRAPOLATE:
                total_seconds = (now - start_time) / (trainer.progress - start_progress)
                remaining_seconds = total_seconds * (1 - trainer.progress)
        self.validate_remaining_time(remaining_seconds)
