"""Where `save` or `explain` writes: a directory or, for one input, an image or video file."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from dnnpipe.data.formats import IMAGE_SUFFIX, VIDEO_SUFFIX
from dnnpipe.errors import InvalidArgumentError
from dnnpipe.infer.sinks.directory import OutputDirectory
from dnnpipe.utils.files import validate_overwrite
from dnnpipe.utils.locking import lock_output_file

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff")
VIDEO_CODECS = {".mp4": "mp4v", ".mov": "mp4v", ".avi": "MJPG"}
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".parquet")


class Destination:
    """Validates `path`, which is the value of `parameter`.

    Attributes:
        directory: None if `path` names one image or video file.
    """

    def __init__(self, path: Path, parameter: str, *, force: bool):
        self.path = path
        self.directory: OutputDirectory | None = None
        self._parameter = parameter
        self._force = force
        self._is_written = False

        suffix = path.suffix.lower()
        if suffix in _TABLE_SUFFIXES and not path.is_dir():
            raise InvalidArgumentError(
                parameter,
                f"`{parameter}` writes images, not {path.name}. For a table, redirect the output "
                f"of `dnnpipe classify --format csv` to a file",
            )
        if path.is_dir() or not (IMAGE_SUFFIX.search(path.name) or VIDEO_SUFFIX.search(path.name)):
            self.directory = OutputDirectory(path, parameter)
        elif suffix in (*IMAGE_SUFFIXES, *VIDEO_CODECS):
            validate_overwrite([path], force, parameter)
        else:
            suffixes = ", ".join([*IMAGE_SUFFIXES, *VIDEO_CODECS])
            raise InvalidArgumentError(
                parameter, f"expected `{parameter}` to name a directory, or end in {suffixes}"
            )

    def validate_sources(self, sources: Sequence[object]) -> None:
        """Raise if writing would replace one of `sources`, or they do not fit in one file."""
        paths = [Path(source) for source in sources if isinstance(source, (str, os.PathLike))]
        if self.path.exists() and any(p.exists() and self.path.samefile(p) for p in paths):
            raise InvalidArgumentError(
                self._parameter, f"{self.path} is an input; choose another `{self._parameter}`"
            )
        if not self.directory and (len(sources) > 1 or any(path.is_dir() for path in paths)):
            raise InvalidArgumentError(
                self._parameter,
                f"`{self._parameter}` {self.path} can store only one input, and there are "
                f"several; name a directory",
            )

    def is_own_output(self, source: str, path: str) -> bool:
        return self.directory is not None and self.directory.is_own_output(source, path)

    @contextmanager
    def lock_file(self, source_name: str, *, is_video: bool) -> Iterator[None]:
        """Reserve the one output file for an input of the same kind."""
        holds_video = self.path.suffix.lower() in VIDEO_CODECS
        if self._is_written or is_video != holds_video:
            kind = "video" if holds_video else "image"
            raise InvalidArgumentError(
                self._parameter,
                f"`{self._parameter}` {self.path} holds one {kind}, not {source_name}; "
                f"name a directory",
            )
        self.validate_sources([source_name])
        self._is_written = True
        with lock_output_file(self.path):
            validate_overwrite([self.path], self._force, self._parameter)
            yield
