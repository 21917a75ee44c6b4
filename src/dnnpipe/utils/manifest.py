"""The record of which files in an output directory dnnpipe wrote, and so may replace."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from pydantic import TypeAdapter

from dnnpipe.errors import OutputError
from dnnpipe.utils.files import write_files

_BLOCK_BYTES = 2**20

Digests = dict[str, list[str]]
"""For each relative path, the SHA-256 digests that its file may have."""


class UserFileError(OutputError):
    """An output would replace a file that dnnpipe cannot prove to be its own."""

    def __init__(self, path: Path):
        super().__init__(
            f"dnnpipe did not write {path}, or it has been edited since, so not even `force=True` "
            f"replaces it. Move or delete it, or choose another `out`"
        )
        self.path = path


class Manifest:
    """The digests of the files that one command wrote in `directory`, kept in `file_name`.

    Each command has a manifest of its own, so that none replaces the results of another.

    Releases up to 0.3.1 wrote no manifest. Where there is none, `find_unlisted_files` names the
    files that are dnnpipe's by other evidence.
    """

    def __init__(
        self,
        directory: Path,
        file_name: str,
        find_unlisted_files: Callable[[Path], Iterable[str]] = lambda _: (),
    ):
        self._directory = directory
        self._file_name = file_name
        try:
            self._digests = TypeAdapter(Digests).validate_python(
                json.loads((directory / file_name).read_bytes())
            )
        except (OSError, ValueError):
            self._digests = {}
            for name in find_unlisted_files(directory):
                self._digests[name] = [hash_file(directory / name)]

    @property
    def names(self) -> list[str]:
        return list(self._digests)

    def is_owned(self, name: str) -> bool:
        """Whether the file exists, with content that dnnpipe wrote."""
        path = self._directory / name
        return name in self._digests and path.is_file() and hash_file(path) in self._digests[name]

    def validate_replaceable(self, names: Iterable[str]) -> None:
        for name in names:
            if os.path.lexists(self._directory / name) and not self.is_owned(name):
                raise UserFileError(self._directory / name)

    def adopt_file(self, name: str) -> None:
        """Record the present content of a file as dnnpipe's."""
        self._digests[name] = [hash_file(self._directory / name)]
        self.write_files({})

    def write_files(self, contents: Mapping[str, bytes]) -> None:
        """Write files in order, unless that would replace one of the user's.

        The manifest is replaced first, and accepts both the old and the new content of each file.
        A kill at any point therefore leaves no file unaccounted for.
        """
        for name, data in contents.items():
            path = self._directory / name
            digest = hash_bytes(data)
            old_digests = [hash_file(path)] if path.is_file() else []
            known_digests = {digest, *self._digests.get(name, [])}
            if os.path.lexists(path) and known_digests.isdisjoint(old_digests):
                raise UserFileError(path)
            self._digests[name] = [digest, *old_digests]
        files = {self._file_name: serialize_manifest(self._digests), **contents}
        write_files({self._directory / name: data for name, data in files.items()})

    def remove_files(self, names: Iterable[str]) -> None:
        """Remove those of these files that dnnpipe wrote."""
        for name in filter(self.is_owned, names):
            (self._directory / name).unlink()


def serialize_manifest(digests: Digests) -> bytes:
    return json.dumps(digests, indent=1).encode()


def hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def hash_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()
