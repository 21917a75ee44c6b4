"""Cameras and live streams, which are read without pause so that no frame waits in a queue."""

from __future__ import annotations  # Not every build of OpenCV has VideoCapture.

import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple, TypeVar

import cv2
import numpy as np

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.data.video_capture import STILL_IMAGE_MESSAGE, open_capture, retrieve_pixels
from dnnpipe.errors import PictureError
from dnnpipe.utils.logging import logger

T = TypeVar("T")

_MIN_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 4
_MAX_LIVE_SPEED = 2  # As a multiple of real time.
_JOIN_TIMEOUT_SECONDS = 1


class StreamTimeouts(NamedTuple):
    read_seconds: int
    reconnect_seconds: int


class LiveFrame(NamedTuple):
    pixels: ImageArray
    number: int


class LiveSource:
    """A camera, or a stream with no length. A stream that drops is reconnected."""

    def __init__(
        self,
        source: str | int,
        name: str,
        every: int,
        rate: float,
        start_time: float,
        timeouts: StreamTimeouts,
    ):
        self._source = source
        self._name = name
        self._every = every
        self._rate = rate
        self._timeouts = timeouts
        self._next_number = 0
        self._decoded_count = 0
        self._start_time = start_time
        self._last_frame_time = start_time
        self._first_pixels: ImageArray | None = None
        self._is_lossless = False
        self._has_motion = False

    def record_lossless_frame(self, pixels: ImageArray, number: int) -> None:
        """Record a frame that the caller read itself, while the source appeared to be a file."""
        if self._first_pixels is None:
            self._first_pixels = pixels.copy()
        self._has_motion = self._has_motion or not np.array_equal(pixels, self._first_pixels)
        self._record_arrival(number)
        self._is_lossless = True

    def iterate_frames(self, capture: cv2.VideoCapture | None) -> Generator[LiveFrame, None, None]:
        """The newest frame, each time one is requested. Without `capture`, it first reconnects."""
        consumed_count = 0
        try:
            with closing(_iterate_newest(partial(self._read_frames, capture))) as newest_frames:
                for frame in newest_frames:
                    consumed_count += 1
                    yield frame
        finally:
            if dropped_count := self._decoded_count - consumed_count:
                logger.info(f"dropped {dropped_count} frame(s) to keep up with a live source")

    def _record_arrival(self, number: int) -> None:
        self._next_number = number + 1
        self._last_frame_time = time.monotonic()

    def _read_frames(
        self, capture: cv2.VideoCapture | None, stop: threading.Event
    ) -> Iterator[LiveFrame]:
        # Another camera may get the number of one that is unplugged, so it is not reopened.
        is_camera = isinstance(self._source, int)
        if capture is None:
            capture = self._reconnect(stop)
        elif not capture.grab():
            capture.release()
            raise PictureError("it stopped sending after 0 frame(s)")
        elif self._may_be_file(capture):
            self._first_pixels = retrieve_pixels(capture, 0)
        while capture is not None:
            yield from self._read_connection(capture, stop)
            if is_camera:
                raise PictureError(f"it stopped sending after {self._next_number} frame(s)")
            if self._next_number == 1 and self._is_http():
                raise PictureError(STILL_IMAGE_MESSAGE)
            capture = None if stop.is_set() else self._reconnect(stop)

    def _read_connection(
        self, capture: cv2.VideoCapture, stop: threading.Event
    ) -> Iterator[LiveFrame]:
        """From the frame that `capture` has grabbed, until it drops or `stop` is set."""
        try:
            while True:
                number = self._next_number
                self._record_arrival(number)
                # Until a second frame comes, a URL could be a still image's.
                if number % self._every == 0 and (number or isinstance(self._source, int)):
                    frame = LiveFrame(retrieve_pixels(capture, number), number)
                    self._decoded_count += 1
                    yield frame
                if stop.is_set() or not capture.grab():
                    return
        finally:
            capture.release()

    def _reconnect(self, stop: threading.Event) -> cv2.VideoCapture | None:
        """A new capture that has grabbed a frame; None if `stop` is set, or a file has ended."""
        logger.warning(
            f"{self._name} dropped after frame {self._next_number - 1}; reconnecting for up to "
            f"{self._timeouts.reconnect_seconds} s"
        )
        deadline = time.monotonic() + self._timeouts.reconnect_seconds
        backoff_seconds = _MIN_BACKOFF_SECONDS
        while (remaining_seconds := deadline - time.monotonic()) > 0:
            if stop.wait(min(backoff_seconds, remaining_seconds)):
                return None
            backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)
            if capture := self._try_connect():
                if self._is_replay(capture):
                    self._end_recording()
                    return None
                self._first_pixels = None
                gap_seconds = time.monotonic() - self._last_frame_time
                self._next_number += round(gap_seconds * self._rate)
                logger.warning(
                    f"{self._name} is back after a gap of {gap_seconds:.1f} s, "
                    f"at frame {self._next_number}"
                )
                return capture
        raise PictureError(
            f"it stopped sending after frame {self._next_number - 1}, and did not come back "
            f"within {self._timeouts.reconnect_seconds} s"
        )

    def _try_connect(self) -> cv2.VideoCapture | None:
        with suppress(PictureError):
            capture = open_capture(self._source, self._timeouts.read_seconds)
            if capture.grab():
                return capture
        return None

    def _is_replay(self, capture: cv2.VideoCapture) -> bool:
        """Whether it is a file with no true length, which would be read again and again.

        A live stream of an unchanging scene also repeats its first frame, but comes in real time.
        """
        if self._first_pixels is None:
            return False
        speed = self._next_number / self._rate / (self._last_frame_time - self._start_time)
        is_repeated = np.array_equal(retrieve_pixels(capture, 0), self._first_pixels)
        return is_repeated and (self._has_motion or speed > _MAX_LIVE_SPEED)

    def _end_recording(self) -> None:
        if not self._is_lossless:
            raise PictureError(
                "it ended, and starts again at its first frame: it is a recording with no length, "
                "whose frames may have been dropped. Download it, and name the file"
            )
        logger.info(f"{self._name} is a recording, and all of it has been read")

    def _may_be_file(self, capture: cv2.VideoCapture) -> bool:
        is_motion_jpeg = capture.get(cv2.CAP_PROP_FOURCC) == cv2.VideoWriter.fourcc(*"MJPG")
        return self._is_http() and not is_motion_jpeg

    def _is_http(self) -> bool:
        return str(self._source).lower().startswith("http")


def _iterate_newest(
    read_items: Callable[[threading.Event], Iterator[T]],
) -> Generator[T, None, None]:
    """Run `read_items(stop)` on a thread, and yield its latest item whenever one is requested.

    Earlier items are dropped. `stop` is set when the consumer closes this iterator.
    """
    condition = threading.Condition()
    stop = threading.Event()
    latest_items: list[T] = []
    outcomes: list[Exception | None] = []

    def produce_items() -> None:
        outcome: Exception | None = None
        try:
            for item in read_items(stop):
                with condition:
                    latest_items[:] = [item]
                    condition.notify()
        except cv2.error as error:
            outcome = PictureError(str(error))
        except Exception as error:
            outcome = error
        with condition:
            outcomes.append(outcome)
            condition.notify()

    thread = threading.Thread(target=produce_items, name="dnnpipe-capture", daemon=True)
    thread.start()
    try:
        while True:
            with condition:
                condition.wait_for(lambda: latest_items or outcomes)
                if not latest_items:
                    break
                item = latest_items.pop()
            yield item
    finally:
        stop.set()
        thread.join(_JOIN_TIMEOUT_SECONDS)  # A stalled stream ends by its own timeout.
    if outcomes[0]:
        raise outcomes[0]
