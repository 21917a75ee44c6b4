"""Saving each video or stream with its predictions drawn on it."""

from __future__ import annotations  # Not every build of OpenCV has VideoWriter.

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.errors import OutputError
from dnnpipe.infer.sinks.base import Sink
from dnnpipe.infer.sinks.canvas import Canvas, Draw
from dnnpipe.infer.sinks.destination import VIDEO_CODECS, Destination
from dnnpipe.infer.sinks.file_names import get_output_stem
from dnnpipe.utils.files import create_staging_directory, report_write_errors


class DrawnFrame(NamedTuple):
    source_name: str
    number: int
    rate: float
    pixels: ImageArray


@dataclass
class _Recording:
    source_name: str
    writer: cv2.VideoWriter
    size: tuple[int, int]
    last_frame_number: int
    frame_count: int = 0


class VideoSink(Sink[DrawnFrame | None]):
    """It ignores still images, which `ImageSink` takes. `every` is the frame step of the input."""

    def __init__(self, destination: Destination, draw: Draw, every: int):
        self._destination = destination
        self._draw = draw
        self._every = every
        self._exit_stack = ExitStack()
        self._recording: _Recording | None = None

    def prepare(self, canvas: Canvas) -> DrawnFrame | None:
        frame = canvas.image.frame
        if frame is None:
            return None
        return DrawnFrame(canvas.image.name, frame.number, frame.rate, self._draw(canvas))

    def write(self, prepared: DrawnFrame | None) -> None:
        if prepared is None:
            self.close()
            return
        recording = self._recording
        if (
            recording is None
            or recording.source_name != prepared.source_name
            or recording.last_frame_number >= prepared.number
        ):
            self.close()
            recording = self._recording = self._exit_stack.enter_context(self._record(prepared))

        pixels = prepared.pixels
        resized = (
            pixels if _get_size(pixels) == recording.size else cv2.resize(pixels, recording.size)
        )
        # Repeated for each dropped frame, so that the recording keeps the source's speed.
        for _ in range((prepared.number - recording.last_frame_number) // self._every):
            recording.writer.write(resized)
            recording.frame_count += 1
        recording.last_frame_number = prepared.number

    def is_own_output(self, source: str, path: str) -> bool:
        return self._destination.is_own_output(source, path)

    def close(self) -> None:
        """Finish the open video. That is also how Ctrl-C ends the recording of a camera."""
        self._recording = None
        self._exit_stack.close()

    @contextmanager
    def _record(self, first_frame: DrawnFrame) -> Iterator[_Recording]:
        source_name = first_frame.source_name
        directory = self._destination.directory
        path = self._destination.path
        if directory:
            path /= f"{get_output_stem(source_name)}.mp4"
        codec = VIDEO_CODECS[path.suffix.lower()]
        write_error = OutputError(
            f"cannot write the video {path.name} in {path.parent}: the disk is full, the "
            f"directory is read-only, or this OpenCV cannot encode {codec} at that size and rate"
        )
        with (
            nullcontext() if directory else self._destination.lock_file(source_name, is_video=True),
            report_write_errors(path),
            create_staging_directory(path.parent) as staging_directory,
        ):
            staged_path = staging_directory.absolute() / f"video{path.suffix}"
            size = _get_size(first_frame.pixels)
            rate = first_frame.rate / self._every
            writer = cv2.VideoWriter(str(staged_path), cv2.VideoWriter.fourcc(*codec), rate, size)
            if not writer.isOpened():
                raise write_error
            recording = _Recording(source_name, writer, size, first_frame.number - self._every)
            try:
                yield recording
            finally:
                writer.release()

            # OpenCV reports no failure to write, so the file is read back.
            stored_count = cv2.VideoCapture(str(staged_path)).get(cv2.CAP_PROP_FRAME_COUNT)
            if stored_count < max(recording.frame_count, 1):
                raise write_error
            if directory:
                directory.add_file(Path(path.name), staged_path)
            else:
                staged_path.replace(path)


def _get_size(pixels: ImageArray) -> tuple[int, int]:
    return pixels.shape[1], pixels.shape[0]
