import io
import sys

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from dnnpipe.data.image.decode import decode_image
from dnnpipe.errors import PictureError
from tests.data.helpers import PILLOW_SCENE, SCENE, create_rotation_exif, get_mean_error


def encode_heic(image, **options):
    pillow_heif.from_pillow(image).save(file := io.BytesIO(), quality=95, **options)
    return file.getvalue()


def test_heic_is_upright_and_opaque():
    assert get_mean_error(decode_image(encode_heic(PILLOW_SCENE)).pixels, SCENE) < 9
    assert (
        get_mean_error(
            decode_image(encode_heic(PILLOW_SCENE, exif=create_rotation_exif())).pixels,
            np.rot90(SCENE, -1),
        )
        < 9
    )
    assert decode_image(encode_heic(Image.new("RGBA", (32, 32), (9, 99, 9, 0)))).pixels.min() > 250
    with pytest.raises(PictureError, match="truncated"):
        decode_image(encode_heic(PILLOW_SCENE)[:-100])


def test_a_missing_decoder_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(PictureError, match=r"HEIC.*\[heic\]"):
        decode_image(encode_heic(PILLOW_SCENE))


def test_a_vulnerable_libheif_opens_no_file(monkeypatch):
    data = encode_heic(PILLOW_SCENE)
    monkeypatch.setattr(pillow_heif, "libheif_version", lambda: "1.23.0")
    monkeypatch.delattr(pillow_heif, "open_heif")
    with pytest.raises(PictureError, match=r"libheif 1\.23\.0 .*CVE-2026-84383"):
        decode_image(data)
