"""Writing a label table, and the images that exist only in memory."""

import csv
import io
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from dnnpipe.data.image.arrays import validate_array
from dnnpipe.data.image.decode import read_file
from dnnpipe.data.image.objects import convert_image, is_image_object
from dnnpipe.data.image.pillow import convert_pillow_image
from dnnpipe.errors import DatasetError, PictureError
from dnnpipe.utils.files import report_write_errors
from dnnpipe.utils.logging import logger
from dnnpipe.utils.manifest import hash_bytes

TABLE_FILE = "labels.csv"
_DIGEST_LENGTH = 16


class DatasetWriter:
    def __init__(self, directory: Path):
        self.directory = directory
        self._has_logged_color = False
        directory.mkdir()

    def write_table(self, rows: Iterable[Sequence[object]]) -> str:
        """Returns a digest of the table, and so of the images whose digests it names."""
        text = io.StringIO()
        csv.writer(text).writerows(rows)
        try:
            content = text.getvalue().encode()
        except UnicodeEncodeError:
            raise DatasetError("a path or a label is not valid Unicode") from None
        self._write_file(TABLE_FILE, content)
        return hash_bytes(content)

    def store_image(self, image: object, row_index: int) -> str:
        """The table's cell for an image."""
        if isinstance(image, Mapping):  # As Hugging Face stores one.
            image = image.get("bytes") or image.get("path")
        if isinstance(image, (str, os.PathLike)):
            return str(Path(image).expanduser().absolute())
        if isinstance(image, np.ndarray) and image.ndim == 3 and not self._has_logged_color:
            self._has_logged_color = True
            logger.warning("reading the dataset's arrays as RGB; convert any from OpenCV first")
        try:
            content = _encode_image(image)
        except PictureError as error:
            raise DatasetError(f"the image at index {row_index}: {error}") from error
        # A decoder reads the signature, and not the suffix.
        name = f"row-{row_index}-{hash_bytes(content)[:_DIGEST_LENGTH]}.png"
        self._write_file(name, content)
        return name

    def _write_file(self, name: str, content: bytes) -> None:
        with report_write_errors(self.directory):
            (self.directory / name).write_bytes(content)


def format_names(names: Iterable[object]) -> str:
    """A cell that the table reader takes as exactly these labels."""
    return json.dumps(list(map(str, names)), ensure_ascii=False)


def _encode_image(image: object) -> bytes:
    if not (is_image_object(image) or isinstance(image, (bytes, np.ndarray))):
        raise PictureError(
            f"expected a path, bytes, a PIL image, an array or a tensor, got {type(image).__name__}"
        )
    if isinstance(image, Image.Image) and (content := _read_unchanged_file(image)):
        return content
    if isinstance(image, Image.Image) and image.mode.startswith("I;16"):
        image = np.asarray(image).astype(np.uint16)  # Training finds its bit depth.
    source = convert_image(image, "rgb" if isinstance(image, np.ndarray) else None, None)
    if isinstance(source, bytes):
        return source
    assert isinstance(source, np.ndarray)
    validate_array(source)
    return cv2.imencode(".png", source)[1].tobytes()


def _read_unchanged_file(image: Image.Image) -> bytes | None:
    """The file that `image` still equals. Only a file's own bytes show that a model has seen it."""
    with suppress(OSError, ValueError, PictureError):
        content = read_file(getattr(image, "filename", ""))
        with Image.open(io.BytesIO(content)) as original:
            pixels = convert_pillow_image(original, None)
        if np.array_equal(pixels, convert_pillow_image(image, None)):
            return content
    return None
