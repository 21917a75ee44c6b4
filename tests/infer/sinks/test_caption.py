from pathlib import Path

import matplotlib
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from dnnpipe.infer.sinks import fonts
from dnnpipe.infer.sinks.caption import draw_caption

DEJAVU = str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))


@pytest.fixture(scope="module", autouse=True)
def use_one_font():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fonts, "find_installed_fonts", lambda: [__file__, DEJAVU])
        yield
    fonts._split_by_font_file.cache_clear()
    fonts._find_font_file.cache_clear()


def draw_label(label, shape=(200, 400, 3)):
    return draw_caption(np.zeros(shape, np.uint8), [(label, 0.5)])


def test_a_script_is_drawn_with_a_font_that_has_it():
    for label in ("кот", "γάτα", "قطة", "ca\u0301t"):
        [(text, font)] = fonts.split_by_font(label, 20)
        assert (text, font.path) == (label, DEJAVU)
    assert (draw_label("кот") != draw_label("пёс")).any()


def test_characters_that_no_font_has_are_escaped(logs):
    assert [text for text, _ in fonts.split_by_font("к猫t", 20)] == ["к", "\\u732b", "t"]
    assert "'猫'" in logs.text


@example("\xa0", 1, 1, False)  # Only a font that loads may be chosen for a space.
@given(st.text(max_size=200), st.integers(1, 500), st.integers(1, 500), st.booleans())
def test_no_label_or_size_breaks_it(label, height, width, gray):
    image = draw_label(label, (height, width) if gray else (height, width, 3))
    assert image.shape[2] == 3
    assert max(image.shape) >= 320
