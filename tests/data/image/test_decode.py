import os
import struct
import subprocess
import sys
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dnnpipe.data.discovery import find_images
from dnnpipe.data.image.decode import MAX_FILE_BYTES, decode_image
from dnnpipe.data.image.raw_image import UnsupportedPixelFormatError
from dnnpipe.errors import PictureError
from tests.data.helpers import IMAGE_FORMATS, PILLOW_SCENE, SCENE, get_mean_error
from tests.helpers import SHARED, encode_image, needs_shared, write_file


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space")
@pytest.mark.parametrize("image_format", ["PNG", "JPEG"])
def test_running_out_of_memory_is_not_reported_as_damage(image_format, tmp_path):
    script = (
        "import resource, sys, psutil; from dnnpipe.data.image.decode import decode_image;"
        "resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**8,) * 2);"
        "decode_image(sys.argv[1])"
    )
    path = write_file(
        tmp_path / "large", encode_image(Image.new("RGB", (8000, 8000)), image_format)
    )
    stderr = subprocess.run([sys.executable, "-c", script, path], capture_output=True).stderr
    assert stderr.endswith(f"not enough memory to decode this {image_format}\n".encode())


@pytest.mark.parametrize("image_format", IMAGE_FORMATS)
def test_every_format_decodes_to_bgr_whatever_its_suffix(image_format, tmp_path):
    path = write_file(tmp_path / "café, 猫 [1].jpg", encode_image(SCENE, image_format, quality=100))
    assert get_mean_error(decode_image(path).pixels, SCENE) < 8


@pytest.mark.parametrize("image_format", IMAGE_FORMATS)
@given(fraction=st.floats(0.01, 0.9))
def test_a_truncated_file_is_rejected(image_format, fraction):
    data = encode_image(SCENE, image_format)
    with pytest.raises(PictureError):
        decode_image(data[: int(len(data) * fraction)])


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(IMAGE_FORMATS), st.integers(0, 400), st.binary(min_size=1, max_size=2))
def test_a_corrupted_file_decodes_or_is_rejected(image_format, offset, random_bytes):
    data = bytearray(encode_image(SCENE, image_format))
    data[offset : offset + len(random_bytes)] = random_bytes
    try:
        assert decode_image(data).pixels.dtype == np.uint8
    except PictureError as error:
        assert str(error)


@pytest.mark.parametrize(
    ("source", "expected_text"),
    [
        (b"", "empty"),
        (b"hello", "not an image"),
        (b"\0\0\0\x18ftypheic\0\0\0\0", "HEIC"),
        ("no/such.jpg", "No such file"),
        (".", "directory"),
        (None, "NoneType"),
        (np.zeros((4, 4, 3), np.float32), "float32"),
        (np.zeros((3, 8, 8), np.uint8), r"got shape \(3, 8, 8\)"),
        (np.zeros((0, 8, 3), np.uint8), "got shape"),
        (encode_image(np.zeros((4, 4), np.float32), "TIFF"), "no fixed range"),
    ],
)
def test_bad_input_names_its_cause(source, expected_text):
    with pytest.raises(PictureError, match=expected_text):
        decode_image(source)


def test_limits_are_enforced_before_decoding(tmp_path):
    data = bytearray(encode_image(SCENE, "JPEG"))
    struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, 60000, 60000)
    with pytest.raises(PictureError, match="250 megapixels"):
        decode_image(data)
    os.truncate(write_file(tmp_path / "huge.jpg", b""), MAX_FILE_BYTES + 1)
    with pytest.raises(PictureError, match="512 MiB"):
        decode_image(tmp_path / "huge.jpg")


@pytest.mark.parametrize("image_format", ["MPO", "GIF", "TIFF", "PNG", "WEBP"])
def test_a_multi_frame_file_decodes_to_its_first_frame(image_format):
    data = encode_image(
        SCENE, image_format, save_all=True, append_images=[Image.new("RGB", PILLOW_SCENE.size)]
    )
    assert get_mean_error(decode_image(data).pixels, SCENE) < 13


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "CMYK"])
def test_every_pixel_mode_matches_its_rgb_conversion(mode):
    image = PILLOW_SCENE.convert(mode)
    pixels = np.atleast_3d(decode_image(encode_image(image, "TIFF")).pixels)
    assert (pixels == np.asarray(image.convert("RGB"))[..., ::-1]).all()


def test_an_unsupported_pixel_format_is_not_reported_as_damage():
    jpeg = bytearray(encode_image(SCENE, "JPEG"))
    jpeg[jpeg.index(b"\xff\xc0") + 4] = 12
    for data in (jpeg, cv2.imencode(".tif", SCENE.astype(np.float32), [259, 1])[1].tobytes()):
        with pytest.raises(UnsupportedPixelFormatError):
            decode_image(data)


def test_the_pixel_limit_is_checked_against_the_header():
    def encode_png_of_size(width, height):
        data = bytearray(encode_image(SCENE))
        struct.pack_into(">II", data, 16, width, height)
        struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
        return data

    bmp = bytearray(encode_image(SCENE, "BMP"))
    struct.pack_into("<II", bmp, 18, 60000, 60000)
    for data in (encode_png_of_size(60000, 60000), bmp, b"P5 60000 60000 255\n"):
        with pytest.raises(PictureError, match=r"60000x60000.*250 megapixels"):
            decode_image(data)


@pytest.mark.filterwarnings("error")
def test_200_megapixels_are_within_the_limit():
    assert decode_image(encode_image(Image.new("1", (16320, 12240)))).width == 16320


@needs_shared
def test_public_sample_files_decode_or_are_rejected():
    pixels_by_name = {}
    rejected_names = set()
    for path in find_images(SHARED / "formats"):
        name = path.rpartition("/")[2]
        try:
            pixels_by_name[name] = pixels = decode_image(path).pixels
        except PictureError:
            rejected_names.add(name.partition(".")[0])
            continue
        opencv_pixels = (
            None if "avif" in name or "jpg" in name else cv2.imread(path, cv2.IMREAD_UNCHANGED)
        )
        if (
            opencv_pixels is not None and name != "hpredict.tiff"
        ):  # There OpenCV multiplies by alpha.
            assert (
                np.abs(
                    np.atleast_3d(decode_image(opencv_pixels).pixels)
                    - np.atleast_3d(pixels).astype(int)
                ).mean()
                < 1
            )
    assert rejected_names == {"hpredict_cmyk", "rgb32f_color", "plum-blossom-small"}
    assert pixels_by_name["iphone_13_pro_max.HEIC"].shape == (4032, 3024, 3)
    for name in ("kimono.avif", "kimono.rotate90.avif", "kimono.mirror-horizontal.avif"):
        assert get_mean_error(pixels_by_name[name], pixels_by_name["kimono.jpg"]) < 4
    fox = pixels_by_name["fox.profile0.8bpc.yuv420.avif"]
    assert get_mean_error(pixels_by_name["fox.profile0.10bpc.yuv420.avif"], fox) < 4
    gray = np.atleast_3d(pixels_by_name["fox.profile0.8bpc.yuv420.monochrome.avif"])[..., 0]
    assert get_mean_error(gray, cv2.cvtColor(fox, cv2.COLOR_BGR2GRAY)) < 4
