import struct

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dnnpipe.data.image.decode import decode_image
from dnnpipe.data.image.depth import BitDepthError
from tests.data.helpers import SCENE, get_mean_error, insert_chunk
from tests.helpers import create_scene, encode_image

IMAGE = create_scene(96, 64)
GRAY = cv2.normalize(IMAGE[..., 0], None, 0, 255, cv2.NORM_MINMAX)


def encode_with_opencv(samples, suffix=".png"):
    return cv2.imencode(suffix, samples)[1].tobytes()


def encode_gray_tiff(data, bit_depth, photometric, extra_tags=None):
    height, width = GRAY.shape
    tags = {256: width, 257: height, 258: bit_depth, 259: 1, 262: photometric, 273: 8}
    tags |= {277: 1, 278: height, 279: len(data), **(extra_tags or {})}
    entries = [struct.pack("<HHII", tag, 4, 1, value) for tag, value in sorted(tags.items())]
    header = b"II*\0" + struct.pack("<I", 8 + len(data))
    return b"".join([header, data, struct.pack("<H", len(tags)), *entries, bytes(4)])


@given(
    st.sampled_from([10, 12, 14]), st.sampled_from([".png", ".tif", ".pnm", None]), st.booleans()
)
def test_an_undeclared_depth_requires_bit_depth(bit_depth, suffix, is_color):
    expected = IMAGE if is_color else GRAY
    samples = expected.astype(np.uint16) << (bit_depth - 8)
    source = encode_with_opencv(samples, suffix) if suffix else samples
    with pytest.raises(BitDepthError, match=f"{bit_depth}-bit"):
        decode_image(source)
    assert (decode_image(source, bit_depth=bit_depth).pixels == expected).all()
    with pytest.raises(BitDepthError) as raised:
        decode_image(source, bit_depth=bit_depth - 2)
    assert raised.value.bit_depth == bit_depth - 2


def test_a_dark_image_is_not_stretched():
    dark = GRAY // 8
    assert (decode_image(dark.astype(np.uint16) << 4, bit_depth=12).pixels == dark).all()
    assert (decode_image(dark.astype(np.uint16) * 257).pixels == dark).all()


def test_a_declared_depth_overrides_bit_depth():
    samples = GRAY.astype(np.uint16) << 4
    bits = np.unpackbits(samples.astype(">u2").view(np.uint8)).reshape(-1, 16)[:, 4:]
    height, width = GRAY.shape
    files = [
        encode_gray_tiff(np.packbits(bits).tobytes(), 12, photometric=1),
        encode_gray_tiff(samples.astype("<u2").tobytes(), 16, 1, {281: 4095}),
        encode_gray_tiff((~(samples << 4)).astype("<u2").tobytes(), 16, 0, {281: 65535}),
        insert_chunk(encode_with_opencv(samples + 5), b"sBIT", b"\x0c"),
        insert_chunk(encode_with_opencv(samples << 4), b"sBIT", b"\x0c"),
        f"P5 {width} {height} 4095\n".encode() + samples.astype(">u2").tobytes(),
    ]
    for index, data in enumerate(files):
        assert get_mean_error(decode_image(data).pixels, GRAY) < 0.1, index
        if index != 2:  # It declares only which end is white.
            assert get_mean_error(decode_image(data, bit_depth=10).pixels, GRAY) < 0.1, index


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "PPM"])
def test_16_bit_gray_decodes_to_8_bits(image_format):
    gray = SCENE[..., 0]
    assert (
        decode_image(encode_image(gray.astype(np.uint16) * 257, image_format)).pixels == gray
    ).all()


def test_16_bit_color_decodes_to_8_bits():
    samples = SCENE.astype(np.uint16) * 257
    for suffix in (".png", ".tif"):
        assert (decode_image(cv2.imencode(suffix, samples)[1].tobytes()).pixels == SCENE).all()
