import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageCms

from dnnpipe.data.image.color import create_color_transform
from dnnpipe.data.image.decode import decode_image
from dnnpipe.data.image.resize import LETTERBOX_GRAY, ResizeConfig
from tests.data.helpers import get_mean_error
from tests.helpers import create_scene, encode_image

IMAGE = create_scene(96, 64)
SRGB = ImageCms.createProfile("sRGB")
D50 = (0.9642, 1, 0.8249)


def encode_xyz(values):
    return b"XYZ " + bytes(4) + struct.pack(">3i", *(round(value * 65536) for value in values))


def encode_gamma(gamma):
    return b"curv" + bytes(4) + struct.pack(">IH2x", 1, round(gamma * 256))


def create_profile(signature, tags):
    """An ICC version 2 profile. `signature` is its class, color space and connection space."""
    tags = {b"wtpt": encode_xyz(D50), **tags}
    offsets = np.cumsum([132 + 12 * len(tags), *map(len, tags.values())]).tolist()
    directory = [
        struct.pack(">4sII", tag, offsets[index], len(tags[tag])) for index, tag in enumerate(tags)
    ]
    header = struct.pack(">I4xI12s12x4s28x", offsets[-1], 0x02100000, signature, b"acsp")
    header += encode_xyz(D50)[8:] + bytes(48)
    return b"".join([header, struct.pack(">I", len(tags)), *directory, *tags.values()])


def create_cmyk_profile():
    """Every ink darkens, and none colors: far from the naive conversion."""
    lightness = [255 - 60 * corner.bit_count() for corner in range(16)]
    identity = struct.pack(">9i", *(65536 * np.eye(3, dtype=int).ravel()))
    grid = bytes(value for level in lightness for value in (level, 128, 128))
    ramp = bytes(range(256))
    table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + identity + ramp * 4 + grid + ramp * 3
    return create_profile(b"prtrCMYKLab ", {b"A2B0": table})


PROPHOTO = create_profile(
    b"mntrRGB XYZ ",
    {
        b"rXYZ": encode_xyz((0.7977, 0.288, 0)),
        b"gXYZ": encode_xyz((0.1352, 0.7119, 0)),
        b"bXYZ": encode_xyz((0.0313, 0, 0.8249)),
        **dict.fromkeys([b"rTRC", b"gTRC", b"bTRC"], encode_gamma(1.8)),
    },
)


def encode_in_prophoto(image_format, image=IMAGE):
    rgb = Image.fromarray(image[..., ::-1])
    converted = ImageCms.profileToProfile(rgb, SRGB, io.BytesIO(PROPHOTO))
    return encode_image(
        converted, image_format, icc_profile=PROPHOTO, quality=100, subsampling=0, lossless=True
    )


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "TIFF", "WEBP"])
def test_a_wide_gamut_image_is_converted_to_srgb(image_format):
    data = encode_in_prophoto(image_format)
    assert get_mean_error(np.asarray(Image.open(io.BytesIO(data)))[..., ::-1], IMAGE) > 10
    assert get_mean_error(decode_image(data).pixels, IMAGE) < 1.5


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("mode", ["stretch", "letterbox"])
def test_preprocess_converts_the_image_but_not_the_padding(mode, channels):
    resize_config = ResizeConfig(width=32, height=32, mode=mode, channels=channels)
    pixels = resize_config.preprocess(encode_in_prophoto("PNG"))
    assert get_mean_error(pixels, resize_config.preprocess(IMAGE)) < 1.5
    assert (pixels[0] == LETTERBOX_GRAY).all() == (mode == "letterbox")


@pytest.mark.parametrize("image_format", ["JPEG", "TIFF"])
@pytest.mark.parametrize(
    ("mode", "profile"),
    [
        ("CMYK", create_cmyk_profile()),
        ("L", create_profile(b"mntrGRAYXYZ ", {b"kTRC": encode_gamma(1)})),
    ],
    ids=["cmyk", "linear-gray"],
)
def test_cmyk_and_gray_profiles_are_applied(mode, profile, image_format):
    image = Image.fromarray(IMAGE).convert(mode)
    expected = ImageCms.profileToProfile(image, io.BytesIO(profile), SRGB, outputMode="RGB")
    assert get_mean_error(np.asarray(image.convert("RGB")), np.asarray(expected)) > 10
    data = encode_image(image, image_format, icc_profile=profile, quality=100)
    pixels = ResizeConfig(width=96, height=64).preprocess(data)
    assert get_mean_error(pixels[..., ::-1], np.asarray(expected)) < 1.5


@pytest.mark.parametrize("profile", [ImageCms.ImageCmsProfile(SRGB).tobytes(), PROPHOTO[:150]])
def test_an_srgb_or_damaged_profile_changes_nothing(profile):
    assert create_color_transform(profile, "RGB") is None
    assert (decode_image(encode_image(IMAGE, icc_profile=profile)).pixels == IMAGE).all()
