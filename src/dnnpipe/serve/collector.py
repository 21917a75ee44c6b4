"""`collect`: storing the images that a model does not know, or is not confident about."""

import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import cv2

from dnnpipe.data.collection import CollectedPrediction, CollectionWriter
from dnnpipe.data.image.decode import decode_image
from dnnpipe.errors import DnnpipeError, summarize_error
from dnnpipe.infer.prediction import Prediction
from dnnpipe.serve.metrics import ServerMetrics
from dnnpipe.serve.tasks import Task
from dnnpipe.utils.logging import logger

# A prediction with a lower confidence is worth labeling, whatever `min_score` a client gave.
MIN_CONFIDENT_SCORE = 0.8
_SUGGESTION_COUNT = 5
# Otherwise the tiles of one image could fill the directory.
_MAX_REGIONS_PER_IMAGE = 16
# If the disk is slower than the requests, images are dropped, and no request waits.
_MAX_PENDING_BYTES = 64 * 2**20
_MIN_LOG_INTERVAL_SECONDS = 3600


class Collector:
    """Stores images on a thread of its own."""

    def __init__(self, writer: CollectionWriter, metrics: ServerMetrics):
        self._writer = writer
        self._metrics = metrics
        self._thread = ThreadPoolExecutor(1, "dnnpipe-collector")
        self._lock = threading.Lock()
        self._pending_byte_count = 0
        self._next_log_time = 0.0

    def add(self, task: Task, predictions: Sequence[Prediction]) -> None:
        if not (predictions := list(filter(_is_worth_labeling, predictions))):
            return
        predictions = sorted(predictions, key=lambda each: each.score)[:_MAX_REGIONS_PER_IMAGE]
        byte_count = memoryview(task.image).nbytes
        with self._lock:
            if self._pending_byte_count + byte_count > _MAX_PENDING_BYTES:
                self._metrics.collected.labels("dropped").inc(len(predictions))
                return
            self._pending_byte_count += byte_count
        self._thread.submit(self._store_predictions, task, predictions, byte_count)

    def close(self) -> None:
        """Wait until every image that was added is stored."""
        self._thread.shutdown()

    def _store_predictions(
        self, task: Task, predictions: Sequence[Prediction], byte_count: int
    ) -> None:
        remaining_count = len(predictions)
        try:
            self._writer.validate_space(0)
            for prediction, image in zip(
                predictions, _encode_images(task, predictions), strict=True
            ):
                is_new = self._writer.add(
                    task.model.name, image, _describe_prediction(task, prediction)
                )
                self._metrics.collected.labels("stored" if is_new else "duplicate").inc()
                remaining_count -= 1
        except (DnnpipeError, OSError) as error:
            self._metrics.collected.labels("dropped").inc(remaining_count)
            if time.monotonic() >= self._next_log_time:
                self._next_log_time = time.monotonic() + _MIN_LOG_INTERVAL_SECONDS
                logger.warning(f"not collecting: {summarize_error(error)}")
        finally:
            with self._lock:
                self._pending_byte_count -= byte_count


@contextmanager
def open_collector(directory: Path, max_bytes: int, metrics: ServerMetrics) -> Iterator[Collector]:
    with CollectionWriter.open(directory, max_bytes) as writer:
        collector = Collector(writer, metrics)
        try:
            yield collector
        finally:
            collector.close()


def _is_worth_labeling(prediction: Prediction) -> bool:
    if prediction.ood or prediction.unsure:
        return True
    if prediction.matches is None:
        return prediction.score < MIN_CONFIDENT_SCORE
    return bool((abs(prediction.probabilities - 0.5) < MIN_CONFIDENT_SCORE - 0.5).any())


def _encode_images(task: Task, predictions: Sequence[Prediction]) -> Iterator[bytes]:
    """What the model was shown for each prediction: the file as it was sent, or else a PNG."""
    if isinstance(task.image, bytes) and not task.options.regions:
        yield task.image
        return
    pixels = decode_image(task.image, bit_depth=task.model.metadata.input.bit_depth).pixels
    for prediction in predictions:
        crop = prediction.region.crop(pixels) if prediction.region else pixels
        yield cv2.imencode(".png", crop)[1].tobytes()


def _describe_prediction(task: Task, prediction: Prediction) -> CollectedPrediction:
    labels = task.model.metadata.labels
    matches = prediction.matches
    indices = (-prediction.probabilities).argsort(kind="stable")[:_SUGGESTION_COUNT]
    return CollectedPrediction(
        model_sha256=task.model.digest,
        scores={labels[index]: float(prediction.probabilities[index]) for index in indices},
        # `prediction.labels` is empty for an unknown image, which needs a suggestion too.
        labels=None if matches is None else tuple(match.label for match in matches),
        ood=prediction.ood,
        ood_score=prediction.ood_score,
        classes=labels,
        bit_depth=task.model.metadata.input.bit_depth,
    )
