"""The directory that `serve --collect` fills. docs/serve.md describes its files."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, Field

from dnnpipe.data.formats import HEADER_BYTES, IMAGE_SUFFIX, detect_image_format
from dnnpipe.data.image.depth import BitDepth
from dnnpipe.errors import DatasetError, OutputError
from dnnpipe.utils.documents import parse_versioned_document
from dnnpipe.utils.files import create_staging_directory, report_write_errors, write_synced_file
from dnnpipe.utils.manifest import hash_bytes

FORMAT_VERSION = 1
PREDICTION_SUFFIX = ".prediction.json"
_NAME_LENGTH = 24
_SUFFIX_BY_FORMAT = {"JPEG": "jpg"}
# A file takes whole blocks of a disk.
_BLOCK_BYTES = 4096
_RECOUNT_INTERVAL_SECONDS = 60


class CollectedPrediction(BaseModel, frozen=True):
    """The file beside each image: what the model made of it.

    Attributes:
        scores: The probabilities of the likeliest classes, best first.
        labels: For a multi-label model, the classes that reached their thresholds.
        classes: All of the model's classes.
        bit_depth: The model's, for an image with 16-bit samples.
    """

    format_version: int = FORMAT_VERSION
    model_sha256: str
    scores: dict[str, float] = Field(min_length=1)
    labels: tuple[str, ...] | None = None
    ood: bool
    ood_score: float | None
    classes: tuple[str, ...]
    bit_depth: BitDepth | None = None


class CollectedImage(NamedTuple):
    path: Path
    prediction: CollectedPrediction


def is_collection(path: Path) -> bool:
    """Whether it is such a directory, or the subdirectory of one model.

    A dataset to which some of its files were moved also has images with no prediction.
    """
    image_paths = (each for each in _list_files(path) if IMAGE_SUFFIX.search(each.name))
    first_path = next(image_paths, None)
    return first_path is not None and all(map(_has_prediction, chain([first_path], image_paths)))


def list_collected_images(directory: Path) -> list[CollectedImage]:
    images = []
    class_lists: dict[tuple[str, ...], tuple[str, ...]] = {}
    for path in sorted(filter(_has_prediction, _list_files(directory))):
        prediction_path = path.with_suffix(PREDICTION_SUFFIX)
        prediction = parse_versioned_document(
            CollectedPrediction,
            prediction_path.read_bytes(),
            FORMAT_VERSION,
            str(prediction_path),
            DatasetError,
        )
        # One copy for all images, since a model may have 1,000 classes.
        classes = class_lists.setdefault(prediction.classes, prediction.classes)
        images.append(CollectedImage(path, prediction.model_copy(update={"classes": classes})))
    return images


def _list_files(directory: Path) -> Iterator[Path]:
    return chain(directory.glob("*"), directory.glob("*/*"))


def _has_prediction(path: Path) -> bool:
    return bool(IMAGE_SUFFIX.search(path.name)) and path.with_suffix(PREDICTION_SUFFIX).is_file()


class CollectionWriter:
    """Adds files to a directory until it holds `max_bytes`. It never deletes or replaces one."""

    def __init__(self, directory: Path, staging_directory: Path, max_bytes: int):
        self._directory = directory
        self._staging_directory = staging_directory
        self._max_bytes = max_bytes
        self._count_bytes()

    @classmethod
    @contextmanager
    def open(cls, directory: Path, max_bytes: int) -> Iterator["CollectionWriter"]:
        with ExitStack() as stack:
            with report_write_errors(directory):
                staging_directory = stack.enter_context(create_staging_directory(directory))
            yield cls(directory, staging_directory, max_bytes)

    def validate_space(self, byte_count: int) -> None:
        def has_space() -> bool:
            return self._byte_count + max(byte_count, _BLOCK_BYTES) <= self._max_bytes

        if not has_space() and time.monotonic() >= self._next_count_time:
            self._count_bytes()  # The user may have moved files away.
        if not has_space():
            raise OutputError(
                f"{self._directory} has reached its limit of {self._max_bytes / 1e6:g} MB; "
                f"move its images away, or raise `collect_limit`"
            )

    def add(self, model_name: str, image: bytes, prediction: CollectedPrediction) -> bool:
        """Returns False if the image is there already."""
        image_format = str(detect_image_format(image[:HEADER_BYTES]))
        suffix = _SUFFIX_BY_FORMAT.get(image_format, image_format.lower())
        image_path = self._directory / model_name / f"{hash_bytes(image)[:_NAME_LENGTH]}.{suffix}"
        if image_path.exists():
            return False
        contents = {
            image_path.with_suffix(PREDICTION_SUFFIX): prediction.model_dump_json().encode(),
            image_path: image,
        }
        byte_count = sum(_round_to_blocks(len(data)) for data in contents.values())
        self.validate_space(byte_count)
        for directory in (image_path.parent, self._staging_directory):
            directory.mkdir(parents=True, exist_ok=True)
        for path, data in contents.items():
            staged_path = self._staging_directory / path.name
            staged_path.unlink(missing_ok=True)  # A failed write may have left it.
            write_synced_file(staged_path, data)
            staged_path.replace(path)
        self._byte_count += byte_count
        return True

    def _count_bytes(self) -> None:
        self._byte_count = 0
        for parent, _, names in os.walk(self._directory):
            for name in names:
                with suppress(OSError):  # It may have been moved since the listing.
                    self._byte_count += _round_to_blocks(Path(parent, name).lstat().st_size)
        self._next_count_time = time.monotonic() + _RECOUNT_INTERVAL_SECONDS


def _round_to_blocks(byte_count: int) -> int:
    return -(-byte_count // _BLOCK_BYTES) * _BLOCK_BYTES
