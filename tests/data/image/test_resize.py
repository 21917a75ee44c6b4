import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image
from torchvision.transforms import CenterCrop, InterpolationMode, Resize

from dnnpipe.data.image.decode import decode_image
from dnnpipe.data.image.resize import ResizeConfig, to_blob
from tests.helpers import create_scene, encode_image

RESIZE_CONFIGS = [
    ResizeConfig(width=48, height=32, mode=mode, channels=channels, filter=filter)
    for filter in ("halving", "area")
    for mode in ("crop", "stretch", "letterbox")
    for channels in (1, 3)
] + [
    ResizeConfig(width=56, height=56, mode=mode, filter="bicubic", frame=(64, 64))
    for mode in ("crop", "stretch")
]


def resize_area(image, size):
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


@given(
    st.sampled_from(RESIZE_CONFIGS),
    st.integers(1, 3000),
    st.integers(1, 90),
    st.booleans(),
    st.booleans(),
)
def test_any_image_gets_the_input_shape(resize_config, long_side, short_side, is_tall, is_gray):
    shape = (long_side, short_side) if is_tall else (short_side, long_side)
    image = np.full(shape if is_gray else (*shape, 3), 114, np.uint8)
    for source in (image, encode_image(image, "JPEG")):
        resized = resize_config.preprocess(source)
        assert resized.shape == resize_config.shape
        assert resized.dtype == np.uint8
        assert np.abs(resized.astype(int) - 114).max() <= 1


def test_each_mode_selects_its_region():
    image = create_scene(301, 100)
    crop, stretch, letterbox = (
        ResizeConfig(width=40, height=20, mode=mode).preprocess(image)
        for mode in ("crop", "stretch", "letterbox")
    )
    assert (crop == resize_area(image[:, 50:250], (40, 20))).all()
    assert (stretch == resize_area(image, (40, 20))).all()
    assert (letterbox[3:16] == resize_area(image, (40, 13))).all()
    assert (letterbox[:3] == 114).all()
    assert (letterbox[16:] == 114).all()


@pytest.mark.parametrize("filter", ["bicubic", "bilinear"])
@pytest.mark.parametrize("size", [(500, 375), (333, 500), (256, 256), (1501, 997), (200, 150)])
def test_published_filters_match_torchvision(filter, size):
    image = create_scene(*size)
    scaled = Resize(256, InterpolationMode(filter))(Image.fromarray(image))
    resize_config = ResizeConfig(width=224, height=224, filter=filter, frame=(256, 256))
    assert (
        np.abs(resize_config.preprocess(image) - np.asarray(CenterCrop(224)(scaled), int)).mean()
        < 0.7
    )


@pytest.mark.parametrize("resize_config", RESIZE_CONFIGS, ids=str)
@pytest.mark.parametrize("size", [(300, 290), (1203, 901), (700, 2001)])
def test_a_reduced_jpeg_is_close_to_its_full_array(resize_config, size):
    data = encode_image(create_scene(*size), "JPEG", quality=95)
    array = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)
    assert (
        np.abs(resize_config.preprocess(data).astype(int) - resize_config.preprocess(array)).mean()
        < 2
    )


@pytest.mark.parametrize("resize_config", RESIZE_CONFIGS, ids=str)
def test_a_view_with_odd_strides_is_the_same_as_its_copy(resize_config):
    view = create_scene(120, 90)[::-1, ::2, ::-1]
    assert (resize_config.preprocess(view) == resize_config.preprocess(view.copy())).all()


def test_to_blob_matches_blob_from_image():
    image = create_scene(9, 7)
    assert np.array_equal(to_blob(image[None]), cv2.dnn.blobFromImage(image))


@pytest.mark.parametrize(("factor_x", "factor_y"), [(1, 1), (2, 2), (8, 8), (16, 2), (1, 4)])
def test_halving_averages_every_pixel(factor_x, factor_y):
    image = np.random.default_rng(0).integers(0, 256, (8 * factor_y, 12 * factor_x, 3), np.uint8)
    expected = image.reshape(8, factor_y, 12, factor_x, 3).mean((1, 3))
    resize_config = ResizeConfig(width=12, height=8, mode="stretch", filter="halving")
    assert np.abs(resize_config.preprocess(image) - expected).max() < 2.5  # Each step rounds.


@given(
    st.sampled_from(["crop", "stretch", "letterbox"]),
    st.tuples(st.integers(9, 400), st.integers(9, 400)),
    st.integers(1, 8),
)
def test_halving_samples_a_reduced_jpeg_where_it_samples_the_array(mode, shape, orientation):
    noise = np.random.default_rng(0).integers(64, 192, shape, np.uint8)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = encode_image(Image.fromarray(noise), "JPEG", quality=100, exif=exif)
    resize_config = ResizeConfig(width=20, height=14, mode=mode, filter="halving")
    expected = resize_config.preprocess(decode_image(data).pixels)
    assert np.abs(resize_config.preprocess(data).astype(int) - expected).max() <= 2
