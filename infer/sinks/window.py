"""Showing each image and its prediction in a window."""

import os
import re
import sys
from typing import NamedTuple

import cv2

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.errors import InvalidArgumentError
from dnnpipe.infer.sinks.base import Sink
from dnnpipe.infer.sinks.canvas import Canvas, Draw

_TITLE = "dnnpipe: any key continues, q or Esc stops"
_MAX_SIDE = 1000
_ESCAPE_KEY = 27
_STOP_KEYS = (ord("q"), _ESCAPE_KEY)
# Waits are short, so that Ctrl-C works.
_STILL_POLL_MS = 50
_FRAME_POLL_MS = 1
_DISPLAY_VARIABLES = ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")


class WindowImage(NamedTuple):
    pixels: ImageArray
    is_still: bool


class WindowSink(Sink[WindowImage]):
    def __init__(self, draw: Draw):
        if re.search(r"GUI: +NONE", cv2.getBuildInformation()):
            raise InvalidArgumentError(
                "show",
                "this OpenCV has no windows. Use `save`, or replace it: pip uninstall "
                "opencv-python-headless && pip install opencv-python",
            )
        # With no display, Qt would abort the process.
        if sys.platform == "linux" and not any(map(os.environ.get, _DISPLAY_VARIABLES)):
            raise InvalidArgumentError(
                "show", "there is no display for `show`, as DISPLAY is not set. Use `save`"
            )
        self._draw = draw
        self._current_image: WindowImage | None = None

    def prepare(self, canvas: Canvas) -> WindowImage:
        return WindowImage(self._draw(canvas), is_still=canvas.image.frame is None)

    def write(self, prepared: WindowImage) -> None:
        height, width = prepared.pixels.shape[:2]
        scale = min(_MAX_SIDE / max(height, width), 1)
        size = [max(round(side * scale), 1) for side in (width, height)]
        cv2.imshow(_TITLE, cv2.resize(prepared.pixels, size, interpolation=cv2.INTER_AREA))
        self._current_image = prepared

    def should_continue(self) -> bool:
        """A still image stays until a key is pressed."""
        is_still = self._current_image is not None and self._current_image.is_still
        while True:
            key = cv2.waitKey(_STILL_POLL_MS if is_still else _FRAME_POLL_MS)
            if key in _STOP_KEYS or cv2.getWindowProperty(_TITLE, cv2.WND_PROP_VISIBLE) == 0:
                return False
            if key >= 0 or not is_still:
                return True

    def close(self) -> None:
        if self._current_image is not None:
            cv2.destroyAllWindows()
