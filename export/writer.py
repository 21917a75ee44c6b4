"""Writing a model file, with the side files that a program with only OpenCV reads.

Whatever side files exist describe the model beside them, even after a kill: the old ones are
removed before the model is replaced, and the new ones are added after it. The labels are removed
first and added last, so the set is complete whenever they exist.
"""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from dnnpipe.errors import DnnpipeError, InvalidArgumentError
from dnnpipe.models.metadata import BaseMetadata
from dnnpipe.models.model_file import ModelFile, read_model_file
from dnnpipe.utils.files import move_files, report_write_errors, stage_files, validate_overwrite
from dnnpipe.utils.locking import lock_output_file
from dnnpipe.utils.manifest import UserFileError


class SidePaths(NamedTuple):
    labels: Path
    resize: Path
    thresholds: Path


def get_side_paths(model_path: Path) -> SidePaths:
    return SidePaths(
        labels=model_path.with_suffix(".labels.txt"),
        resize=model_path.with_suffix(".resize.json"),
        thresholds=model_path.with_suffix(".thresholds.txt"),
    )


@contextmanager
def reserve_model_path(path: Path, source_path: Path | None, *, force: bool) -> Iterator[None]:
    """Check that a model may be written at `path`, and lock that path against other commands."""
    if path.suffix.lower() != ".onnx":
        raise InvalidArgumentError(
            "out", f"expected `out` to end in .onnx, by which OpenCV knows its format; got {path}"
        )
    if source_path and source_path.exists() and path.exists() and path.samefile(source_path):
        raise InvalidArgumentError("out", f"{path} is the file to export; choose another `out`")
    with lock_output_file(path):
        validate_overwrite([path, *get_side_paths(path)], force=force)
        yield


def validate_side_files(path: Path, metadata: BaseMetadata) -> None:
    """Raise `UserFileError` unless each side file matches the model at `path`, or `metadata`."""
    side_files = _read_side_files(path)
    if not side_files:
        return
    generated_files = [_serialize_side_files(path, metadata)]
    with suppress(DnnpipeError):
        generated_files.append(_serialize_side_files(path, read_model_file(path).metadata))
    for side_path, content in side_files.items():
        content = content.replace(b"\r\n", b"\n")  # Git on Windows changes line endings.
        if not any(content == files.get(side_path) for files in generated_files):
            raise UserFileError(side_path)


def write_model(
    path: Path, model_file: ModelFile, extra_files: Mapping[Path, bytes] | None = None
) -> None:
    """Write the model and its side files. An error leaves the old ones as they were."""
    validate_side_files(path, model_file.metadata)
    old_side_files = _read_side_files(path)
    new_side_files = _serialize_side_files(path, model_file.metadata)
    if old_side_files == new_side_files:
        old_side_files = {}
        new_side_files = {}
    contents = {path: model_file.data}
    contents.update(reversed(new_side_files.items()))
    contents.update(extra_files or {})
    with stage_files(contents) as staged_paths, report_write_errors(path):
        backup_directory = staged_paths[path].with_name("backup")
        backup_directory.mkdir()
        # A copy, so that `path` is replaced in one step and is never absent.
        backup_path = shutil.copy2(path, backup_directory) if path.exists() else None
        moves = [(side_path, backup_directory / side_path.name) for side_path in old_side_files]
        moves += [(staged_path, target) for target, staged_path in staged_paths.items()]
        try:
            move_files(moves)
        except BaseException:
            if backup_path and not path.exists():
                Path(backup_path).replace(path)
            raise


def _read_side_files(path: Path) -> dict[Path, bytes]:
    existing_paths = filter(Path.exists, get_side_paths(path))
    return {side_path: side_path.read_bytes() for side_path in existing_paths}


def _serialize_side_files(path: Path, metadata: BaseMetadata) -> dict[Path, bytes]:
    side_paths = get_side_paths(path)
    texts = {
        side_paths.labels: "".join(f"{label}\n" for label in metadata.labels),
        side_paths.resize: metadata.input.model_dump_json(indent=1, exclude_none=True),
    }
    if metadata.thresholds:
        texts[side_paths.thresholds] = "".join(f"{value}\n" for value in metadata.thresholds)
    return {side_path: text.encode() for side_path, text in texts.items()}
