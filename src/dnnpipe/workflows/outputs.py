"""The files that `evaluate`, `compare` and `audit` write besides their results."""

from collections.abc import Callable
from pathlib import Path

from dnnpipe.errors import InvalidArgumentError
from dnnpipe.utils.arguments import parse_path
from dnnpipe.utils.files import validate_overwrite, write_files
from dnnpipe.utils.locking import lock_output_file

HTML_SUFFIXES = (".html", ".htm")


class OutputFile:
    """Created before the first image is read, so that a bad path fails early."""

    def __init__(self, path: object, parameter: str, suffixes: tuple[str, ...], *, force: bool):
        self.path: Path = parse_path(path, parameter)
        self._parameter = parameter
        self._force = force
        if self.path.suffix.lower() not in suffixes:
            raise InvalidArgumentError(
                parameter, f"expected `{parameter}` to end in {suffixes[0]}; got {self.path}"
            )
        validate_overwrite([self.path], force, parameter)

    def write(self, render: Callable[[], bytes]) -> None:
        with lock_output_file(self.path):
            validate_overwrite([self.path], self._force, self._parameter)
            write_files({self.path: render()})
