"""A contact sheet: a grid of images, each captioned with its prediction."""

import io
import math
from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.figure import Figure

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.infer.prediction import Prediction

_COLUMN_COUNT = 8
_TILE_WIDTH_INCHES = 1.4
_TILE_HEIGHT_INCHES = 1.65
_TITLE_HEIGHT_INCHES = 0.4
_DPI = 90


class Tile(NamedTuple):
    pixels: ImageArray
    """H x W x C, in BGR or grayscale."""
    prediction: Prediction
    true_label: str


def render_contact_sheet(tiles: Sequence[Tile], title: str) -> bytes:
    """A PNG, in which the captions of incorrect predictions are red."""
    row_count = math.ceil(len(tiles) / _COLUMN_COUNT)
    width = _TILE_WIDTH_INCHES * _COLUMN_COUNT
    height = _TILE_HEIGHT_INCHES * row_count + _TITLE_HEIGHT_INCHES
    figure = Figure(figsize=(width, height), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for position, (pixels, prediction, true_label) in enumerate(tiles, 1):
        caption = f"{prediction.label} {prediction.score:.0%}"
        color = "black"
        if prediction.label != true_label:
            caption += f"\ntrue: {true_label}"
            color = "red"
        axes = figure.add_subplot(row_count, _COLUMN_COUNT, position)
        axes.imshow(pixels[..., ::-1], cmap="gray", vmin=0, vmax=255)
        axes.set_title(caption, fontsize=9, color=color, parse_math=False)
        axes.set_axis_off()
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=_DPI)
    return png.getvalue()
