"""Reading the frames of a video file, a camera or a stream."""

from __future__ import annotations  # Not every build of OpenCV has VideoCapture.

import os
import re
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import cv2

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.data.video_capture import (
    STILL_IMAGE_MESSAGE,
    VideoSource,
    open_capture,
    retrieve_pixels,
)
from dnnpipe.data.video_container import is_video_complete
from dnnpipe.data.video_stream import LiveSource, StreamTimeouts
from dnnpipe.errors import PictureError
from dnnpipe.utils.logging import logger

TIMEOUT_SECONDS = 10
"""For opening a stream, and for each of its frames."""
RECONNECT_TIMEOUT_SECONDS = 30

_CAMERA_NAME = re.compile(r"(?:/dev/video)?([0-9]{1,2})")
_DEFAULT_FRAME_RATE = 30
_MAX_FRAME_RATE = 1000
# A source that declares this many frames, or none, has no known length.
_MAX_FRAME_COUNT = 2**31
_MAX_GRAB_RETRIES = 30
# How far a complete video may be from the frame count, and the duration, that it declares.
_FRAME_COUNT_TOLERANCE = 2
_MIN_DURATION_FRACTION = 0.97
_DURATION_TOLERANCE_SECONDS = 0.1


class Frame(NamedTuple):
    pixels: ImageArray
    number: int
    """From 0, counting those that were skipped or dropped."""
    rate: float
    """The source's frames per second."""
    is_live: bool


def parse_camera_index(name: str) -> int | None:
    """A file or directory called `0` takes precedence over the camera."""
    match = _CAMERA_NAME.fullmatch(name)
    if match and (name.startswith("/") or not os.path.lexists(name)):
        return int(match[1])
    return None


def read_frames(source: VideoSource, every: int, name: str = "") -> Generator[Frame, None, None]:
    """Every `every`th frame of a file, a URL or a camera. `name` stands for it in log messages.

    Raises:
        PictureError: It cannot be opened, is damaged or truncated, or stops sending.
    """
    start_time = time.monotonic()
    capture = open_capture(source, TIMEOUT_SECONDS)
    rate = capture.get(cv2.CAP_PROP_FPS)
    if not 0 < rate <= _MAX_FRAME_RATE:
        rate = _DEFAULT_FRAME_RATE
    declared_count = capture.get(cv2.CAP_PROP_FRAME_COUNT)

    live_source = None
    if not isinstance(source, Path):
        timeouts = StreamTimeouts(TIMEOUT_SECONDS, RECONNECT_TIMEOUT_SECONDS)
        live_source = LiveSource(source, name, every, rate, start_time, timeouts)
        # A URL may also be a file's, which has a length and loses nothing by waiting.
        if isinstance(source, int) or not 0 < declared_count < _MAX_FRAME_COUNT:
            yield from _read_live_frames(live_source, capture, rate)
            return

    frame_count = 0
    last_seconds = 0.0
    try:
        if isinstance(source, str) and declared_count == 1:
            raise PictureError(STILL_IMAGE_MESSAGE)
        while capture.grab():
            last_seconds = capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            if frame_count % every == 0:
                pixels = retrieve_pixels(capture, frame_count)
                if live_source:
                    live_source.record_lossless_frame(pixels, frame_count)
                yield Frame(pixels, frame_count, rate, is_live=False)
            frame_count += 1
        # `grab` fails alike at the end and on a damaged frame, but more frames follow the latter.
        is_short = frame_count < declared_count - _FRAME_COUNT_TOLERANCE
        if is_short and any(capture.grab() for _ in range(_MAX_GRAB_RETRIES)):
            raise PictureError(f"damaged: frame {frame_count} cannot be decoded")
    finally:
        capture.release()

    if live_source and frame_count > declared_count + _FRAME_COUNT_TOLERANCE:
        # A live fragmented MP4 declares the length of its first fragments only.
        yield from _read_live_frames(live_source, None, rate)
    elif is_short or not frame_count:
        _validate_short_video(source, frame_count, declared_count, last_seconds, rate)


def _read_live_frames(
    live_source: LiveSource, capture: cv2.VideoCapture | None, rate: float
) -> Iterator[Frame]:
    with closing(live_source.iterate_frames(capture)) as live_frames:
        for pixels, number in live_frames:
            yield Frame(pixels, number, rate, is_live=True)


def _validate_short_video(
    source: VideoSource, frame_count: int, declared_count: float, last_seconds: float, rate: float
) -> None:
    """Raise if a video with fewer frames than it declares is truncated; warn if that is unclear."""
    # The count includes frames that an edit list trims, or follows from a longer sound track.
    decoded_seconds = last_seconds + (1 + _FRAME_COUNT_TOLERANCE) / rate
    if frame_count and isinstance(source, Path) and is_video_complete(source, decoded_seconds):
        return
    # The count is only an estimate where the frame rate varies; the time is not.
    declared_seconds = (declared_count - _FRAME_COUNT_TOLERANCE) / rate
    min_seconds = declared_seconds * _MIN_DURATION_FRACTION - _DURATION_TOLERANCE_SECONDS
    if not frame_count or last_seconds < min_seconds:
        expected = f" of about {declared_count:.0f}" if declared_count > 0 else ""
        raise PictureError(
            f"damaged or truncated: the video ends after {frame_count} frames{expected}"
        )
    logger.warning(
        f"a video that declares {declared_count:.0f} frames gave {frame_count}; it may be damaged"
    )
