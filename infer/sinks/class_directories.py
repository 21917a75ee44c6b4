"""Copying each image into a directory that is named after its label."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from dnnpipe.data.formats import detect_image_format
from dnnpipe.infer.prediction import NO_LABEL, Prediction, disambiguate_label
from dnnpipe.infer.sinks.base import Sink
from dnnpipe.infer.sinks.canvas import Canvas
from dnnpipe.infer.sinks.directory import OutputDirectory
from dnnpipe.infer.sinks.file_names import create_directory_names, get_output_stem
from dnnpipe.infer.sources import NamedImage


class ImageCopy(NamedTuple):
    relative_path: Path
    content: bytes
    mtime_ns: int | None


class ClassDirectorySink(Sink[list[ImageCopy]]):
    """A region is copied as an image of its own."""

    def __init__(self, root: Path, labels: Sequence[str]):
        self._directory = OutputDirectory(root, "sort_into")
        self._class_names = create_directory_names(labels)

    def prepare(self, canvas: Canvas) -> list[ImageCopy]:
        copies = []
        for prediction in canvas.predictions:
            image = canvas.image
            if region := prediction.region:
                image = image._replace(source=region.crop(canvas.decode_image()), region=region)
            file_name, content = create_file_copy(image)
            copies += [
                ImageCopy(Path(name, file_name), content, image.mtime_ns)
                for name in self._list_directory_names(prediction)
            ]
        return copies

    def write(self, prepared: list[ImageCopy]) -> None:
        for image_copy in prepared:
            self._directory.add_file(*image_copy)

    def is_own_output(self, source: str, path: str) -> bool:
        return self._directory.is_own_output(source, path)

    def _list_directory_names(self, prediction: Prediction) -> list[str]:
        if prediction.selected:
            return [self._class_names[entry.index] for entry in prediction.selected]
        label = prediction.label if prediction.ood or prediction.unsure else NO_LABEL
        return [disambiguate_label(label, self._class_names)]


def create_file_copy(image: NamedImage) -> tuple[str, bytes]:
    """A file name and content: a file as it is, an array as a PNG, and a frame as a JPEG."""
    stem = get_output_stem(image.name)
    if isinstance(image.source, bytes):
        if image.mtime_ns is not None:
            return Path(image.name).name, image.source
        file_name = f"{stem}.{detect_image_format(image.source)}".lower()
        return file_name.replace(".jpeg", ".jpg"), image.source
    suffix = ".png"
    if image.frame:
        stem += f"-{image.frame.number:06}"
        suffix = ".jpg"
    if region := image.region:
        stem += f"-{region.x}_{region.y}_{region.width}x{region.height}"
    return stem + suffix, cv2.imencode(suffix, np.asarray(image.source))[1].tobytes()
