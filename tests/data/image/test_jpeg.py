import numpy as np
import pytest
from PIL import Image

from dnnpipe.data.image.decode import decode_image
from dnnpipe.errors import PictureError
from tests.data.helpers import SCENE, get_mean_error
from tests.helpers import create_scene, encode_image


def test_cmyk_without_a_profile_decodes_to_bgr():
    cmyk = Image.fromarray(SCENE[..., ::-1]).convert("CMYK")
    assert get_mean_error(decode_image(encode_image(cmyk, "JPEG", quality=98)).pixels, SCENE) < 3


def test_a_thumbnail_does_not_hide_truncation():
    data = encode_image(create_scene(200, 200), "JPEG", comment=encode_image(SCENE, "JPEG"))
    with pytest.raises(PictureError, match="truncated"):
        decode_image(data[:-500])


def test_data_after_a_jpeg_is_ignored():
    data = encode_image(SCENE, "JPEG")
    assert (
        decode_image(data + b"a motion photo's video").pixels == decode_image(data).pixels
    ).all()


@pytest.mark.parametrize(("limit", "reduction"), [(1.9, 1), (2, 2), (7.9, 4), (100, 8)])
def test_a_jpeg_is_reduced_as_far_as_the_caller_allows(limit, reduction):
    image = decode_image(encode_image(create_scene(160, 80), "JPEG"), lambda width, height: limit)
    assert image[1:] == (160, 80, reduction)
    assert image.pixels.shape == (80 // reduction, 160 // reduction, 3)


@pytest.mark.filterwarnings("error")
def test_the_pixel_limit_of_pillow_does_not_apply(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert decode_image(encode_image(create_scene(30, 20), "JPEG"))[1:3] == (30, 20)


@pytest.mark.parametrize("progressive", [False, True])
def test_padding_between_segments_is_skipped_and_xmp_orientation_is_read(progressive):
    data = encode_image(
        create_scene(30, 20), "JPEG", progressive=progressive, xmp=b'tiff:Orientation="6"'
    )
    assert decode_image(data.replace(b"\xff\xdb", b"\0\xff\xff\xdb", 1)).pixels.shape == (30, 20, 3)


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_progressive_jpeg_is_reduced(mode):
    original = Image.fromarray(create_scene(400, 320)[..., ::-1]).convert(mode)
    data = encode_image(original, "JPEG", progressive=True, quality=95)
    image = decode_image(data, lambda width, height: 6)
    expected = np.asarray(original.convert("RGB").reduce(4))[..., ::-1]
    assert image.reduction == 4
    assert get_mean_error(image.pixels, expected) < 3
