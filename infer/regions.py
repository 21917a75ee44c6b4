"""The regions of an image that are classified separately: regions of interest, and tiles."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.data.image.resize import parse_size
from dnnpipe.errors import InvalidArgumentError, PictureError

DEFAULT_OVERLAP = 0.2
MAX_OVERLAP = 0.9
MAX_REGION_COUNT = 20_000

_REGION_TEXT = re.compile(r"[0-9]{1,9}(,[0-9]{1,9}){3}")

RoiArgument = Sequence[int] | Sequence[Sequence[int]] | str | Sequence[str] | None
TileArgument = int | tuple[int, int] | str | None


class Region(NamedTuple):
    """A rectangle in the pixels of the upright image, as in OpenCV's `Rect`.

    Attributes:
        x: The left edge.
        y: The top edge.
        width: The width.
        height: The height.
    """

    x: int
    y: int
    width: int
    height: int

    def __str__(self) -> str:
        return ",".join(map(str, self))

    def crop(self, pixels: ImageArray) -> ImageArray:
        """Cut the region out of an image.

        Args:
            pixels: The whole image.

        Returns:
            A view of its pixels.
        """
        return pixels[self.y : self.y + self.height, self.x : self.x + self.width]


@dataclass(frozen=True)
class RegionLayout:
    """Each region of interest, or else the whole image, is divided into tiles if there is a size.

    Attributes:
        rois: The regions of interest.
        tile_size: The width and height of a tile.
        overlap: The minimum fraction of a tile's side that it shares with its neighbor.
    """

    rois: tuple[Region, ...]
    tile_size: tuple[int, int] | None
    overlap: float
    max_region_count: int = MAX_REGION_COUNT

    def list_regions(self, pixels: ImageArray) -> list[Region]:
        """Tiles are in row-major order. Raises `PictureError` if the layout does not fit."""
        height, width = pixels.shape[:2]
        regions: list[Region] = []
        for area in self.rois or [Region(0, 0, width, height)]:
            if area.x + area.width > width or area.y + area.height > height:
                raise PictureError(
                    f"the region {area} (x, y, width, height) extends beyond the "
                    f"{width}x{height} image"
                )
            tile_width, tile_height = self.tile_size or (area.width, area.height)
            tile_width = min(tile_width, area.width)
            tile_height = min(tile_height, area.height)
            columns = self._compute_offsets(area.width, tile_width)
            rows = self._compute_offsets(area.height, tile_height)
            if len(regions) + len(columns) * len(rows) > self.max_region_count:
                raise PictureError(
                    f"the {width}x{height} image has more than {self.max_region_count:,} "
                    f"regions; use less overlap, or tiles of more pixels"
                )
            regions += [
                Region(area.x + x, area.y + y, tile_width, tile_height)
                for y in rows
                for x in columns
            ]
        return regions

    def _compute_offsets(self, length: int, tile_length: int) -> list[int]:
        """Evenly spaced from edge to edge, so that every tile is whole."""
        max_stride = max(tile_length - round(tile_length * self.overlap), 1)
        max_offset = length - tile_length
        stride_count = math.ceil(max_offset / max_stride)
        return [index * max_offset // max(stride_count, 1) for index in range(stride_count + 1)]


def parse_region_layout(
    roi: RoiArgument, tile: TileArgument, overlap: float
) -> RegionLayout | None:
    """None where the arguments ask for whole images."""
    if not (isinstance(overlap, Real) and 0 <= overlap <= MAX_OVERLAP):
        raise InvalidArgumentError(
            "overlap",
            f"expected `overlap` to be a fraction from 0 to {MAX_OVERLAP}; got {overlap}",
        )
    if tile is None and overlap != DEFAULT_OVERLAP:
        raise InvalidArgumentError("overlap", "`overlap` is between tiles; give `tile` too")
    if roi is None and tile is None:
        return None
    tile_size = None if tile is None else parse_size(tile, "tile")
    return RegionLayout(() if roi is None else _parse_rois(roi), tile_size, overlap)


def _parse_rois(roi: object) -> tuple[Region, ...]:
    """One region, or several."""
    if isinstance(roi, np.ndarray):
        roi = roi.tolist()
    if isinstance(roi, (list, tuple)) and roi and not isinstance(roi[0], Real):
        return tuple(map(_parse_region, roi))
    return (_parse_region(roi),)


def _parse_region(value: object) -> Region:
    is_sequence = isinstance(value, (list, tuple, np.ndarray))
    text = ",".join(map(str, value)) if is_sequence else str(value)  # type: ignore[call-overload]
    numbers = re.sub(r"\s*,\s*", ",", text.strip("[]() "))
    if _REGION_TEXT.fullmatch(numbers):
        region = Region(*map(int, numbers.split(",")))
        if region.width and region.height:
            return region
    raise InvalidArgumentError(
        "roi",
        f"expected `roi` to be X,Y,WIDTH,HEIGHT: four integers in pixels, none negative, with a "
        f"width and a height above 0; got '{text}'",
    )
