"""Recognizing the files of a run directory that has no manifest, as releases to 0.3.1 wrote it."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import safetensors

from dnnpipe.runs import layout

_PLOT_HEADER = rb"\x89PNG.{0,64}Software\0(dnnpipe|Matplotlib)"
# What the first bytes of each file match, in every release.
_HEADER_PATTERNS = {
    layout.SETTINGS_FILE: rb'\{\s*"format_version": *\d+,\s*"network":',
    layout.HISTORY_FILE: rb'\{\s*"best_epoch": *\d+,\s*"epochs":',
    layout.SPLIT_FILE: rb'\{\s*"data": *"[^\n]*",\s*"splits":',
    layout.RECIPE_FILE: rb'model = "[^\n]*"\nsize = "',
    layout.REPORT_FILE: rb"<!doctype html>.{0,200}default-src 'none'; img-src data:; style-src",
    layout.CURVES_FILE: _PLOT_HEADER,
    layout.SWEEP_FILE: _PLOT_HEADER,
}
_HEADER_BYTES = 8192
# The last save writes the weights with the other files. A later change is the user's.
_MAX_SAVE_SECONDS = 60


def find_unlisted_run_files(directory: Path) -> Iterator[str]:
    """The files that have the form that dnnpipe gives them, and are no newer than its weights."""
    weights_path = directory / layout.WEIGHTS_FILE
    if not _has_dnnpipe_metadata(weights_path):
        return
    yield layout.WEIGHTS_FILE
    if _has_dnnpipe_metadata(directory / layout.STATE_FILE):
        yield layout.STATE_FILE
    max_mtime = weights_path.stat().st_mtime + _MAX_SAVE_SECONDS
    for name, pattern in _HEADER_PATTERNS.items():
        path = directory / name
        if not path.is_file() or path.stat().st_mtime > max_mtime:
            continue
        if name == layout.SWEEP_FILE and not _is_sweep(directory):
            continue
        with path.open("rb") as file:
            header = file.read(_HEADER_BYTES)
        if re.match(pattern, header, re.DOTALL):
            yield name


def _has_dnnpipe_metadata(path: Path) -> bool:
    with suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(path, "np") as file:
        return layout.METADATA_KEY in (file.metadata() or {})
    return False


def _is_sweep(directory: Path) -> bool:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return bool(json.loads((directory / layout.HISTORY_FILE).read_bytes())["trials"])
    return False
