"""The samples and splits that every dataset format is read into."""

import hashlib
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from dnnpipe.data.image.decode import ImageSource, read_file
from dnnpipe.errors import PictureError

Split = Literal["train", "validation", "test", "all"]


class Sample(NamedTuple):
    name: str
    """Unique within its dataset, and the same wherever the dataset is moved."""
    label: str
    source: ImageSource
    group: str = ""
    """Samples of one group stay in the same split."""
    archive: Path | None = None
    """The file that it was extracted from, if any."""
    labels: tuple[str, ...] | None = None
    """None unless the dataset is multi-label. `label` is then the rarest of these, or empty."""

    @property
    def classes(self) -> tuple[str, ...]:
        return (self.label,) if self.labels is None else self.labels

    @property
    def display_name(self) -> str:
        """Its name in a message: its path, if it has one."""
        if self.archive:
            return f"{self.archive}: {self.name}"
        return str(self.source) if isinstance(self.source, Path) else self.name


Splits = dict[Split, list[Sample]]
"""A dataset. One that comes with no splits has the single key "all"."""


def hash_content(content: ImageSource) -> bytes:
    """A digest of a file's bytes or of an array. Runs store its start, so it must not change."""
    if isinstance(content, np.ndarray):
        content = repr(content.shape).encode() + content.tobytes()
    assert isinstance(content, bytes)
    return hashlib.sha256(content).digest()


def compute_content_digest(sample: Sample) -> bytes:
    """Empty if its file cannot be read."""
    try:
        source = sample.source
        return hash_content(read_file(source) if isinstance(source, Path) else source)
    except PictureError:
        return b""
