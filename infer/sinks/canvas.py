"""One image and its predictions, drawn in the ways that sinks need."""

from collections.abc import Callable

import numpy as np

from dnnpipe.data.image.decode import ImageArray, decode_image
from dnnpipe.data.image.resize import ResizeConfig
from dnnpipe.infer.heatmap import overlay_heatmap
from dnnpipe.infer.prediction import Prediction
from dnnpipe.infer.sinks.caption import copy_as_bgr, draw_caption, upscale_for_caption
from dnnpipe.infer.sinks.region_overlay import draw_regions
from dnnpipe.infer.sinks.text import describe_prediction
from dnnpipe.infer.sources import NamedImage
from dnnpipe.models.outputs import FloatArray

_MAX_HEATMAP_PANELS = 4


class Canvas:
    """Each drawing is made once, for all sinks. A sink must not modify it, or keep the canvas.

    Args:
        image: The image.
        predictions: One for the whole image, or one for each of its regions.
        resize_config: The model's resize, which a heat map is mapped back through.
        pixels: The full-size image, if it is decoded already.
    """

    def __init__(
        self,
        image: NamedImage,
        predictions: list[Prediction],
        resize_config: ResizeConfig,
        pixels: ImageArray | None = None,
    ):
        self.image = image
        self.predictions = predictions
        self._resize_config = resize_config
        # Not `cached_property`, which before Python 3.12 holds one lock for all instances.
        self._pixels = pixels
        self._labeled: ImageArray | None = None
        self._heatmaps: ImageArray | None = None

    def decode_image(self) -> ImageArray:
        if self._pixels is None:
            bit_depth = self._resize_config.bit_depth
            self._pixels = decode_image(self.image.source, bit_depth=bit_depth).pixels
        return self._pixels

    def draw_labels(self) -> ImageArray:
        if self._labeled is None:
            first = self.predictions[0]
            if first.region:
                self._labeled = draw_regions(self.decode_image(), self.predictions)
            else:
                self._labeled = draw_caption(self.decode_image(), describe_prediction(first))
        return self._labeled

    def draw_heatmaps(self) -> ImageArray:
        if self._heatmaps is None:
            first = self.predictions[0]
            self._heatmaps = (
                self._draw_region_heatmaps() if first.region else self._draw_panels(first)
            )
        return self._heatmaps

    def _draw_panels(self, prediction: Prediction) -> ImageArray:
        """A panel for each selected class. A video frame has only the first."""
        assert prediction.activation_maps is not None
        pixels = upscale_for_caption(self.decode_image())
        panel_count = 1 if self.image.frame else _MAX_HEATMAP_PANELS
        activation_maps = prediction.activation_maps[:panel_count]
        lines = describe_prediction(prediction)
        panels = [
            draw_caption(self._overlay_heatmap(pixels, activation_map), [line])
            for activation_map, line in zip(activation_maps, lines, strict=False)
        ]
        return np.hstack(panels)

    def _draw_region_heatmaps(self) -> ImageArray:
        """The heat map of each region's first class. Where regions overlap, the last one shows."""
        pixels = copy_as_bgr(self.decode_image())
        output = pixels.copy()
        for prediction in self.predictions:
            region = prediction.region
            assert region and prediction.activation_maps is not None
            overlay = self._overlay_heatmap(region.crop(pixels), prediction.activation_maps[0])
            region.crop(output)[:] = overlay
        return draw_regions(output, self.predictions)

    def _overlay_heatmap(self, pixels: ImageArray, activation_map: FloatArray) -> ImageArray:
        height, width = pixels.shape[:2]
        window = self._resize_config.get_visible_window(width, height)
        return overlay_heatmap(pixels, activation_map, window)


Draw = Callable[[Canvas], ImageArray]
