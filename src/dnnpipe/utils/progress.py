"""Progress bars, drawn on stderr only when it is a terminal."""

import logging
import sys
from collections.abc import Iterable
from typing import TypeVar

from dnnpipe.utils.logging import logger

T = TypeVar("T")


def track_progress(steps: Iterable[T], total: int | None, description: str) -> Iterable[T]:
    if not (sys.stderr.isatty() and logger.isEnabledFor(logging.INFO)):
        return steps
    from rich import console, progress

    return progress.track(
        steps, description, total, console=console.Console(stderr=True), transient=True
    )
