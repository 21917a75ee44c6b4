"""Opening a `cv2.VideoCapture`, and naming the cause where that fails."""

from __future__ import annotations  # Not every build of OpenCV has VideoCapture.

import os
import re
from pathlib import Path
from typing import cast

import cv2

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.data.image.raw_image import validate_pixel_count
from dnnpipe.errors import PictureError

VideoSource = Path | str | int
"""A file, a URL or a camera's index."""

STILL_IMAGE_MESSAGE = "expected a stream or a video, got one image; download it, or pipe it to `-`"
_FFMPEG_QUIET = "-8"
_SURROGATE = re.compile("[\ud800-\udfff]")


def open_capture(source: VideoSource, timeout_seconds: int) -> cv2.VideoCapture:
    """`timeout_seconds` applies to opening a stream, and to each of its frames."""
    if not hasattr(cv2, "VideoCapture"):
        raise PictureError("this OpenCV was built without its videoio module, which reads video")
    if isinstance(source, int):
        capture = cv2.VideoCapture(source)
        cause = "there is no such camera, or it is in use, or this user may not open it"
    elif isinstance(source, str):
        # FFmpeg's messages quote the URL, with its password.
        os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", _FFMPEG_QUIET)
        capture = _open_with_ffmpeg(source, timeout_seconds)
        cause = "no stream there answers; check its address, user name and password"
    else:
        # FFmpeg would take the start of a relative name such as "12:30.mp4" for a protocol.
        capture = _open_with_ffmpeg(str(source.absolute()), timeout_seconds)
        cause = "a damaged or truncated video, or one in a codec that this OpenCV lacks"
    if not capture.isOpened():
        raise PictureError(cause)
    width = int(capture.get(cv2.CAP_PROP_FRAME_WIDTH))
    height = int(capture.get(cv2.CAP_PROP_FRAME_HEIGHT))
    validate_pixel_count(width, height)
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # Phones store video on its side.
    return capture


def retrieve_pixels(capture: cv2.VideoCapture, frame_number: int) -> ImageArray:
    """Decode the frame that `capture` has grabbed."""
    is_decoded, pixels = capture.retrieve()
    if not is_decoded:
        raise PictureError(f"damaged: frame {frame_number} cannot be decoded")
    return cast(ImageArray, pixels)


def _open_with_ffmpeg(location: str, timeout_seconds: int) -> cv2.VideoCapture:
    if _SURROGATE.search(location):
        raise PictureError("OpenCV cannot open a name that is not UTF-8; rename it")
    if not cv2.videoio_registry.hasBackend(cv2.CAP_FFMPEG):
        raise PictureError(f"OpenCV {cv2.__version__} was built without FFmpeg, which reads video")
    timeout_milliseconds = 1000 * timeout_seconds
    parameters = [
        *(cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, timeout_milliseconds),
        *(cv2.CAP_PROP_READ_TIMEOUT_MSEC, timeout_milliseconds),
    ]
    return cv2.VideoCapture(location, cv2.CAP_FFMPEG, parameters)
