"""What a worker does with a batch of images: decoding them, classifying them and drawing."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import NamedTuple

import cv2
import numpy as np

from dnnpipe.data.formats import HEADER_BYTES, IMAGE_FORMAT_NAMES, detect_image_format
from dnnpipe.data.image.decode import ImageArray, decode_image, read_pixel_count
from dnnpipe.data.image.resize import stack_images
from dnnpipe.infer.heatmap import overlay_heatmap
from dnnpipe.infer.postprocess import PredictOptions
from dnnpipe.infer.prediction import Prediction
from dnnpipe.infer.predictor import Predictor
from dnnpipe.infer.sources import NamedImage
from dnnpipe.serve.models import ServedModel
from dnnpipe.serve.responses import CONTENT_TOO_LARGE, HttpError

_MAX_HEATMAP_SIDE = 640


class TaskResult(NamedTuple):
    predictions: list[Prediction]
    """One for the image, or one for each region."""
    heatmap_jpeg: bytes | None = None


@dataclass(frozen=True, eq=False)
class Task:
    """One image of a request. It is never a path, so no client can have a file opened."""

    model: ServedModel
    options: PredictOptions
    name: str
    image: bytes | ImageArray
    future: Future[TaskResult] = field(default_factory=Future)

    @property
    def named_image(self) -> NamedImage:
        return NamedImage(self.name, self.image)


class TaskRunner:
    """Threads may share it. Together, they decode at most `max_pixels` at a time."""

    def __init__(self, max_pixels: int):
        self._max_pixels = max_pixels
        self._free_pixel_count = max_pixels
        self._condition = threading.Condition()

    def run_batch(self, tasks: Sequence[Task], latency_mode: bool) -> None:
        """The tasks have one model and equal options. A bad image fails only its own task."""
        try:
            self._predict_batch(tasks, latency_mode)
        except Exception as error:
            for task in tasks:
                if not task.future.done():
                    _fail_task(task, error)

    def _predict_batch(self, tasks: Sequence[Task], latency_mode: bool) -> None:
        predictor = Predictor(tasks[0].model.session, tasks[0].options)
        resize_config = predictor.session.metadata.input
        decoded_tasks = []
        arrays = []
        for task in tasks:
            try:
                with self._reserve_pixels(task.image):
                    if task.options.regions:
                        task.future.set_result(_predict_regions(predictor, task, latency_mode))
                    else:
                        arrays.append(resize_config.preprocess(task.image))
                        decoded_tasks.append(task)
            except Exception as error:
                _fail_task(task, error)
        if not decoded_tasks:
            return

        images = [task.named_image for task in decoded_tasks]
        batch = stack_images(arrays, resize_config.shape)
        predictions = predictor.predict_batch(images, batch, latency_mode)
        for task, prediction in zip(decoded_tasks, predictions, strict=True):
            heatmap_jpeg = None
            if task.options.explain:
                with self._reserve_pixels(task.image):
                    heatmap_jpeg = _render_heatmap(task, prediction)
            task.future.set_result(TaskResult([prediction], heatmap_jpeg))

    @contextmanager
    def _reserve_pixels(self, image: bytes | ImageArray) -> Iterator[None]:
        count = read_pixel_count(image)
        if count > self._max_pixels:
            raise HttpError(
                CONTENT_TOO_LARGE,
                f"the image has {count / 1e6:.4g} megapixels; "
                f"the limit is {self._max_pixels / 1e6:g}",
            )
        with self._condition:
            self._condition.wait_for(lambda: self._free_pixel_count >= count)
            self._free_pixel_count -= count
        try:
            yield
        finally:
            with self._condition:
                self._free_pixel_count += count
                self._condition.notify_all()


def validate_image_format(data: bytes, subject: str) -> None:
    """It reads only the signature, so that such a request need not wait in the queue."""
    if not data:
        raise HttpError(HTTPStatus.BAD_REQUEST, f"{subject} is empty; expected an image's bytes")
    if not detect_image_format(data[:HEADER_BYTES]):
        raise HttpError(
            HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
            f"{subject} is not an image; expected the bytes of a {IMAGE_FORMAT_NAMES} file. "
            f"The server opens no path or URL",
        )


def _fail_task(task: Task, error: Exception) -> None:
    # A traceback refers to the task, and that cycle would keep its image until a collection.
    task.future.set_exception(error.with_traceback(None))


def _predict_regions(predictor: Predictor, task: Task, latency_mode: bool) -> TaskResult:
    pixels = decode_image(task.image, bit_depth=task.model.metadata.input.bit_depth).pixels
    [predictions] = predictor.predict_regions([task.named_image], pixels[None], latency_mode)
    return TaskResult(predictions)


def _render_heatmap(task: Task, prediction: Prediction) -> bytes:
    """The image with the heat map of its likeliest label over it, as a JPEG."""
    assert prediction.activation_maps is not None
    resize_config = task.model.metadata.input
    image = decode_image(
        task.image, lambda *size: max(size) / _MAX_HEATMAP_SIDE, resize_config.bit_depth
    )
    scale = _MAX_HEATMAP_SIDE / max(image.width, image.height)
    size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    pixels = cv2.resize(image.pixels, size, interpolation=cv2.INTER_AREA)
    if pixels.ndim == 2:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR)
    overlay = overlay_heatmap(
        np.asarray(pixels, np.uint8),
        prediction.activation_maps[0],
        resize_config.get_visible_window(*size),
    )
    return cv2.imencode(".jpg", overlay)[1].tobytes()
