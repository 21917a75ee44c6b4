"""Running a session over corrupted copies of labeled images."""

import math
from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from dnnpipe.data.image.decode import ImageArray, decode_image
from dnnpipe.data.image.resize import ResizeConfig, stack_images
from dnnpipe.data.sample import Sample
from dnnpipe.errors import DatasetError, PictureError
from dnnpipe.infer.postprocess import PredictOptions, resolve_ood_threshold
from dnnpipe.infer.prediction import Prediction
from dnnpipe.infer.predictor import Predictor
from dnnpipe.infer.session import InferenceSession
from dnnpipe.infer.sources import NamedImage
from dnnpipe.metrics.corruptions import CORRUPTIONS
from dnnpipe.metrics.evaluator import Evaluator
from dnnpipe.metrics.robustness import CorruptionMetrics, compute_corruption_metrics
from dnnpipe.utils.progress import track_progress

# A JPEG is decoded at no less than this many times the final size, so that it is antialiased.
_MIN_REMAINING_DOWNSCALE = 2


def measure_robustness(
    session: InferenceSession, samples: Sequence[Sample], ood_threshold: float | None = None
) -> list[CorruptionMetrics]:
    """The metrics under each of `CORRUPTIONS`. Every one of `samples` must be readable."""
    metadata = session.metadata
    predictor = Predictor(session, PredictOptions(ood_threshold=ood_threshold))
    threshold = resolve_ood_threshold(metadata, ood_threshold)
    evaluators = [
        Evaluator(metadata.labels, metadata.thresholds, samples, threshold) for _ in CORRUPTIONS
    ]
    predictions_by_sample = _predict_corrupted_samples(predictor, samples)
    tracked_predictions = track_progress(predictions_by_sample, len(samples), "robustness")
    for predictions, sample in zip(tracked_predictions, samples, strict=True):
        for evaluator, prediction in zip(evaluators, predictions, strict=True):
            evaluator.add(sample, prediction.probabilities, prediction.ood_score)
    return [
        compute_corruption_metrics(corruption, evaluator.create_records())
        for corruption, evaluator in zip(CORRUPTIONS, evaluators, strict=True)
    ]


def _predict_corrupted_samples(
    predictor: Predictor, samples: Sequence[Sample]
) -> Iterator[tuple[Prediction, ...]]:
    """For each sample, a prediction for each corruption. Each image is decoded once."""
    resize_config = predictor.session.metadata.input
    batch_size = predictor.session.batch_policy.batch_size

    def predict_job(start: int) -> list[tuple[Prediction, ...]]:
        batch_samples = samples[start : start + batch_size]
        named_images = [NamedImage(sample.display_name, sample.source) for sample in batch_samples]
        images = [_load_image(sample, resize_config) for sample in batch_samples]
        # One for each sample, so that the result depends on neither the backend nor the threads.
        generators = [np.random.default_rng(start + offset) for offset in range(len(images))]
        predictions_by_corruption = []
        for corruption in CORRUPTIONS:
            arrays = list(map(resize_config.preprocess, map(corruption.apply, images, generators)))
            batch = stack_images(arrays, resize_config.shape)
            predictions_by_corruption.append(predictor.predict_batch(named_images, batch))
        return list(zip(*predictions_by_corruption, strict=True))

    for rows in predictor.session.map_jobs(predict_job, range(0, len(samples), batch_size)):
        yield from rows


def _load_image(sample: Sample, resize_config: ResizeConfig) -> ImageArray:
    """The whole image at the scale of the network's input, as H x W x C.

    A corruption at full size would vanish in the resize, and one after it would change the padding.
    """
    input_width, input_height = resize_config.frame or (resize_config.width, resize_config.height)

    def get_downscale(width: int, height: int) -> float:
        scales = width / input_width, height / input_height
        return max(max(scales) if resize_config.mode == "letterbox" else min(scales), 1)

    def get_max_reduction(width: int, height: int) -> float:
        return get_downscale(width, height) / _MIN_REMAINING_DOWNSCALE

    try:
        image = decode_image(sample.source, get_max_reduction, resize_config.bit_depth)
    except PictureError as error:
        raise DatasetError(f"{sample.display_name} has become unreadable: {error}") from error
    downscale = get_downscale(image.width, image.height)
    width, height = math.ceil(image.width / downscale), math.ceil(image.height / downscale)
    pixels = cv2.resize(image.pixels, (width, height), interpolation=cv2.INTER_AREA)
    return np.asarray(pixels, np.uint8).reshape(height, width, -1)
