import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from dnnpipe.data.image.decode import decode_image
from tests.data.helpers import SCENE, create_rotation_exif, get_mean_error
from tests.helpers import SHARED, encode_image, needs_shared


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(image_format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode_image(SCENE, image_format, exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))[..., ::-1]
    image = decode_image(data)
    assert (image.width, image.height) == ((32, 48) if orientation > 4 else (48, 32))
    assert get_mean_error(image.pixels, expected) < 1


def test_a_broken_exif_block_is_ignored():
    data = encode_image(SCENE, "JPEG", dpi=(72, 72), exif=b"Exif\0\0garbagegarbage")
    assert (decode_image(data).pixels == decode_image(encode_image(SCENE, "JPEG")).pixels).all()


@needs_shared
def test_photos_in_every_orientation_decode_upright():
    directory = SHARED / "formats" / "exif_orientation"
    upright = decode_image(directory / "Landscape_1.jpg").pixels
    for orientation in range(2, 9):
        assert (
            get_mean_error(decode_image(directory / f"Landscape_{orientation}.jpg").pixels, upright)
            < 5
        )


def test_avif_orientation_is_applied():
    assert (
        get_mean_error(
            decode_image(encode_image(SCENE, "AVIF", exif=create_rotation_exif())).pixels,
            np.rot90(SCENE, -1),
        )
        < 8
    )
