"""Mapping a class activation map back onto the image that it came from."""

from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.data.image.resize import Window
from dnnpipe.models.outputs import FloatArray

_MAX_OPACITY = 0.6
_CROPPED_AREA_DIMMING = 3
_EPSILON = 1e-12


def upsample_activation_map(
    activation_map: FloatArray, window: Window, width: int, height: int
) -> FloatArray:
    """Height x width, from 0 to 1; and 0 outside `window`, which the network did not see."""
    left, top, window_width, window_height = window
    row_count, column_count = activation_map.shape
    x_scale = column_count / window_width
    y_scale = row_count / window_height
    pixel_to_cell = [
        [x_scale, 0, (0.5 - left) * x_scale - 0.5],
        [0, y_scale, (0.5 - top) * y_scale - 0.5],
    ]
    heatmap = cv2.warpAffine(
        activation_map - activation_map.min(),
        np.array(pixel_to_cell),
        (width, height),
        flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REFLECT,
    ).clip(0)
    heatmap[~_create_window_mask(window, width, height)] = 0
    return cast(FloatArray, heatmap / max(heatmap.max(), _EPSILON))


def overlay_heatmap(image: ImageArray, activation_map: FloatArray, window: Window) -> ImageArray:
    """Colored where the label came from, and dark outside `window`."""
    height, width = image.shape[:2]
    heatmap = upsample_activation_map(activation_map, window, width, height)
    colors = cv2.applyColorMap((255 * heatmap).astype(np.uint8), cv2.COLORMAP_TURBO)
    opacity = _MAX_OPACITY * np.sqrt(heatmap)
    overlay = cast(ImageArray, cv2.blendLinear(image, colors, 1 - opacity, opacity))
    overlay[~_create_window_mask(window, width, height)] //= _CROPPED_AREA_DIMMING
    return overlay


def _create_window_mask(window: Window, width: int, height: int) -> NDArray[np.bool_]:
    left, top, window_width, window_height = window
    x = np.arange(width) + 0.5 - left
    y = np.arange(height) + 0.5 - top
    return np.outer((y >= 0) & (y <= window_height), (x >= 0) & (x <= window_width))
