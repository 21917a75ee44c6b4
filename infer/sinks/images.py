"""Saving each still image with its prediction drawn on it."""

from pathlib import Path
from typing import NamedTuple

import cv2

from dnnpipe.infer.sinks.base import Sink
from dnnpipe.infer.sinks.canvas import Canvas, Draw
from dnnpipe.infer.sinks.destination import IMAGE_SUFFIXES, Destination
from dnnpipe.infer.sinks.file_names import get_output_stem
from dnnpipe.utils.files import write_files

_MAX_JPEG_SIDE = 65500


class EncodedImage(NamedTuple):
    source_name: str
    suffix: str
    content: bytes


class ImageSink(Sink[EncodedImage | None]):
    """It ignores video frames, which `VideoSink` takes."""

    def __init__(self, destination: Destination, draw: Draw):
        self._destination = destination
        self._draw = draw

    def prepare(self, canvas: Canvas) -> EncodedImage | None:
        if canvas.image.frame:
            return None
        pixels = self._draw(canvas)
        suffix = self._destination.path.suffix
        if self._destination.directory or suffix.lower() not in IMAGE_SUFFIXES:
            suffix = ".jpg" if max(pixels.shape) <= _MAX_JPEG_SIDE else ".png"
        return EncodedImage(canvas.image.name, suffix, cv2.imencode(suffix, pixels)[1].tobytes())

    def write(self, prepared: EncodedImage | None) -> None:
        if prepared is None:
            return
        if directory := self._destination.directory:
            file_name = get_output_stem(prepared.source_name) + prepared.suffix
            directory.add_file(Path(file_name), prepared.content)
        else:
            with self._destination.lock_file(prepared.source_name, is_video=False):
                write_files({self._destination.path: prepared.content})

    def is_own_output(self, source: str, path: str) -> bool:
        return self._destination.is_own_output(source, path)
