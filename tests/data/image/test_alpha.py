import numpy as np
import pytest
from PIL import Image

from dnnpipe.data.image.decode import decode_image
from dnnpipe.errors import PictureError
from tests.helpers import create_scene, encode_image

IMAGE = create_scene(96, 64)


def test_a_white_drawing_on_transparency_stays_visible():
    drawing = np.full((9, 9, 4), 255, np.uint8)
    drawing[..., 3] = np.eye(9) * 255
    for source in (drawing, encode_image(Image.fromarray(drawing))):
        assert (decode_image(source).pixels[..., 0] == np.eye(9) * 255).all()
    faint_black = np.dstack([np.zeros((9, 9, 3), np.uint8), drawing[..., 3] // 32])
    assert decode_image(faint_black).pixels.min() > 240
    with pytest.raises(PictureError, match="transparent"):
        decode_image(np.dstack([IMAGE, np.zeros_like(IMAGE[..., 0])]))


def test_alpha_is_composited_on_white():
    rgba = np.array([[[255, 0, 0, 255], [9, 99, 9, 0], [0, 0, 0, 128]]], np.uint8)
    expected = [[[0, 0, 255], [255, 255, 255], [127, 127, 127]]]
    assert decode_image(encode_image(Image.fromarray(rgba))).pixels.tolist() == expected
    assert decode_image(rgba[..., [2, 1, 0, 3]]).pixels.tolist() == expected


@pytest.mark.parametrize("image_format", ["PNG", "GIF"])
def test_a_transparent_palette_entry_is_white(image_format):
    image = Image.new("P", (2, 1))
    image.putpalette([10, 200, 30, 0, 0, 255])
    image.putpixel((1, 0), 1)
    pixels = decode_image(encode_image(image, image_format, transparency=0)).pixels
    assert pixels.tolist() == [[[255, 255, 255], [255, 0, 0]]]
