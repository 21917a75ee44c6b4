import zlib

import numpy as np
import pytest
from PIL import Image

from dnnpipe.data.image.decode import decode_image
from dnnpipe.data.image.pillow import decode_with_pillow
from dnnpipe.data.image.png import decode_small_png
from tests.data.helpers import insert_chunk
from tests.helpers import create_scene, encode_image


@pytest.mark.parametrize(
    ("chunk_type", "body", "checksum"),
    [
        (b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(bytes(2**21)), None),
        (b"zTXt", b"Comment\0\0" + zlib.compress(bytes(2**21)), None),
        (b"iCCP", b"large\0\0" + zlib.compress(bytes(2**21)), None),
        (b"tEXt", b"Author\0me", 0),
        (b"pHYs", bytes(9), 0),
    ],
    ids=["xmp", "comment", "profile", "text-checksum", "size-checksum"],
)
def test_large_or_damaged_png_metadata_is_skipped(chunk_type, body, checksum):
    assert (
        decode_image(
            insert_chunk(encode_image(create_scene(300, 20)), chunk_type, body, checksum)
        ).pixels
        == create_scene(300, 20)
    ).all()


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_the_small_png_decoder_matches_pillow(mode):
    data = encode_image(Image.fromarray(create_scene(30, 20)).convert(mode), dpi=(72, 72))
    expected = decode_with_pillow(data, "PNG", bit_depth=None).pixels
    np.testing.assert_array_equal(decode_small_png(data), expected)
    np.testing.assert_array_equal(decode_image(data).pixels, expected)
