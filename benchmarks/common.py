"""Timing, input and Markdown table helpers that the benchmarks share."""

import os
import sys
import time
from collections.abc import Callable, Iterable
from itertools import cycle, islice
from pathlib import Path

DNNPIPE_COMMAND = (sys.executable, "-m", "dnnpipe")


def measure_seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def repeat_to_length(items: Iterable, length: int) -> list:
    """The first `length` of `items`, which are repeated if there are fewer."""
    return list(islice(cycle(items), length))


def create_cold_cache_environment(cache_directory: Path) -> dict[str, str]:
    """Environment variables that give dnnpipe an empty cache, but keep downloaded weights."""
    return os.environ | {
        "XDG_CACHE_HOME": str(cache_directory),
        "HF_HOME": os.environ.get("HF_HOME", "~/.cache/huggingface"),
    }


def format_row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def format_header(*columns: str) -> str:
    separators = ["---"] * len(columns)
    return f"{format_row(*columns)}\n{format_row(*separators)}"


def print_row(*cells: object) -> None:
    print(format_row(*cells), flush=True)


def print_header(*columns: str) -> None:
    print(format_header(*columns), flush=True)
