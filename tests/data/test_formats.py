import pytest

from dnnpipe.data.formats import detect_image_format, is_image
from tests.data.helpers import IMAGE_FORMATS, SCENE
from tests.helpers import encode_image, write_file


@pytest.mark.parametrize("image_format", IMAGE_FORMATS)
def test_an_image_without_a_suffix_is_detected(image_format, tmp_path):
    assert is_image(str(write_file(tmp_path / "bare", encode_image(SCENE, image_format))))


@pytest.mark.parametrize(
    "text", ["BMW/1.jpg\nBMW/2.jpg\n", "P1010001.JPG\n", "P5 rear.jpg\n", "II*.png"]
)
def test_text_is_not_detected_as_an_image(text):
    assert detect_image_format(text.encode()) is None
