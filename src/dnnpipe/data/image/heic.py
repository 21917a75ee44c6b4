"""Opening HEIC files, with the optional pillow-heif."""

import io
import re

from PIL import Image

from dnnpipe.data.image.raw_image import validate_pixel_count
from dnnpipe.errors import MissingExtraError, PictureError, explain_missing_extra

_MIN_LIBHEIF_VERSION = (1, 23, 4)


def open_heic(data: bytes) -> Image.Image:
    try:
        with explain_missing_extra():
            import pillow_heif
    except MissingExtraError as error:  # The other images of the batch can still be read.
        raise PictureError(f"cannot read HEIC: {error}") from error

    # Another package may have installed an older pillow-heif than the extra allows.
    version = pillow_heif.libheif_version()
    if tuple(map(int, re.findall("[0-9]+", version))) < _MIN_LIBHEIF_VERSION:
        raise PictureError(
            f"cannot read HEIC: libheif {version} has a heap overflow (CVE-2026-84383). "
            f"Run: pip install --upgrade pillow-heif"
        )
    heif_file = pillow_heif.open_heif(io.BytesIO(data))
    validate_pixel_count(*heif_file.size)
    return heif_file.to_pillow()
