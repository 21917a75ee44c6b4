"""The real images of an export: some to calibrate on, and others to evaluate on."""

import hashlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dnnpipe.data.discovery import find_images
from dnnpipe.data.duplicates import create_thumbnails, group_near_duplicates
from dnnpipe.data.image.decode import ImageArray
from dnnpipe.data.image.resize import ResizeConfig
from dnnpipe.data.readers.factory import is_dataset_file
from dnnpipe.data.sample import Sample, Splits
from dnnpipe.data.splits import create_validation_split
from dnnpipe.errors import DatasetError, DnnpipeError, PictureError
from dnnpipe.models.metadata import BaseMetadata, FilePrecision
from dnnpipe.models.ood_fitting import TrainImages, get_max_image_count
from dnnpipe.runs.split_record import SplitRecord, is_run_directory, open_splits
from dnnpipe.utils.files import PathLike
from dnnpipe.utils.logging import logger, suppress_logs
from dnnpipe.utils.parallel import get_core_count, map_in_order

_COMPARISON_COUNT = 24
_CALIBRATION_COUNT = 128
_DETECTOR_HOLDOUT_FRACTION = 0.2
_MAX_EVALUATION_COUNT = 10_000
_MAX_EVALUATION_BYTES = 2000 * 224 * 224 * 3


@dataclass(frozen=True)
class ExportImages:
    """Preprocessed images.

    Attributes:
        calibration: The images that set the INT8 ranges.
        evaluation: Other images, on which the accuracy drop is measured.
        evaluation_labels: Their labels, or None unless the model has a class for every one.
    """

    calibration: list[ImageArray]
    evaluation: list[ImageArray]
    evaluation_labels: list[tuple[str, ...]] | None

    @property
    def comparison(self) -> list[ImageArray]:
        """The images on which `cv2.dnn` is compared with the reference."""
        return [*self.evaluation, *self.calibration][:_COMPARISON_COUNT]


class _LoadedSample(NamedTuple):
    pixels: ImageArray
    sample: Sample


def find_samples(data: PathLike | None, source_path: Path | None) -> Splits:
    """The samples of `data`, or else of the run at `source_path`. A missing label is empty."""
    if source_path and _is_run_with_data(source_path, data):
        try:
            return _open_run_samples(source_path)
        except DnnpipeError as error:
            if data is None:
                logger.warning(f"comparing on synthetic images only: {error}")
    if data is None:
        return {}
    if is_dataset_file(Path(data)):
        return open_splits(Path(data))
    return _find_directory_samples(data)


def _open_run_samples(path: Path) -> Splits:
    """The run knows which images training has seen. A few-shot run may have only a test split."""
    splits = open_splits(path)
    if "validation" not in splits and "test" in splits:
        splits["validation"] = splits.pop("test")
    return splits


def _is_run_with_data(path: Path, data: PathLike | None) -> bool:
    if not is_run_directory(path):
        return False
    return data is None or Path(data).resolve() == SplitRecord.read(path).data


def _find_directory_samples(data: PathLike) -> Splits:
    """The splits of a dataset. Image files without splits are all taken, labeled or not."""
    try:
        with suppress_logs():
            splits = open_splits(Path(data))
    except DnnpipeError:
        splits = {}
    if splits and not _is_unsplit_image_files(splits):
        return splits
    labeled_samples = {str(sample.source): sample for sample in splits.get("all", [])}
    try:
        paths = [Path(path) for path in find_images(data)]
    except PictureError as error:
        raise DatasetError(f"`data` {data}: {error}") from error
    return {"all": [labeled_samples.get(str(path), Sample(str(path), "", path)) for path in paths]}


def _is_unsplit_image_files(splits: Splits) -> bool:
    if set(splits) != {"all"}:
        return False
    first_sample = splits["all"][0]
    return not first_sample.archive and isinstance(first_sample.source, Path)


def load_export_images(
    splits: Splits, metadata: BaseMetadata, precision: FilePrecision
) -> ExportImages:
    """Load as many images as an export at `precision` needs.

    The selection depends only on the samples' names. A test split is used only if there is no
    other.
    """
    resize_config = metadata.input
    calibration_samples, held_out_samples = _split_samples(
        splits, _CALIBRATION_COUNT if precision == "int8" else 0
    )
    calibration = [image.pixels for image in _load_images(calibration_samples, resize_config)]

    evaluation_count = _COMPARISON_COUNT
    if precision != "fp32":
        affordable_count = _MAX_EVALUATION_BYTES // math.prod(resize_config.shape)
        evaluation_count = min(max(affordable_count, _COMPARISON_COUNT), _MAX_EVALUATION_COUNT)
    calibration_contents = {pixels.tobytes() for pixels in calibration}
    evaluation = [
        image
        for image in _load_images(held_out_samples[:evaluation_count], resize_config)
        if image.pixels.tobytes() not in calibration_contents
    ]

    evaluation_labels = [image.sample.classes for image in evaluation]
    unknown_labels = set().union(*evaluation_labels) - set(metadata.labels)
    if precision != "fp32" and any(unknown_labels):
        logger.info(
            f"not using the directories as labels: the model has no class '{max(unknown_labels)}'"
        )
    return ExportImages(
        calibration=calibration,
        evaluation=[image.pixels for image in evaluation],
        evaluation_labels=None if unknown_labels else evaluation_labels,
    )


def load_detector_images(splits: Splits, metadata: BaseMetadata) -> tuple[TrainImages, ImageArray]:
    """The images to fit an out-of-distribution detector on, and others to set its threshold by.

    The others are the validation split, or are held out as training holds them out: near-duplicates
    on both sides would give a threshold that rejects every new image. That needs SciPy.
    """
    resize_config = metadata.input
    max_count = get_max_image_count(resize_config.shape)
    pool = next(splits[name] for name in ("train", "all", "validation", "test") if name in splits)
    images = _load_images(_shuffle_samples(pool)[:max_count], resize_config)
    thumbnails = create_thumbnails(image.pixels for image in images)
    groups = group_near_duplicates(thumbnails).tolist() if images else []

    fit_indices: Sequence[int] = range(len(images))
    if "validation" in splits and pool is not splits["validation"]:
        held_out = _load_images(_shuffle_samples(splits["validation"])[:max_count], resize_config)
    else:
        samples = [image.sample for image in images]
        indices = create_validation_split(
            samples, groups, with_test=False, validation_fraction=_DETECTOR_HOLDOUT_FRACTION
        )
        fit_indices = indices.get("train", [])
        held_out = [images[index] for index in indices.get("validation", [])]
    train_images = TrainImages(
        np.array([images[index].pixels for index in fit_indices]),
        labels=[images[index].sample.label for index in fit_indices],
        groups=[images[index].sample.group or groups[index] for index in fit_indices],
    )
    return train_images, np.array([image.pixels for image in held_out])


def _split_samples(splits: Splits, calibration_count: int) -> tuple[list[Sample], list[Sample]]:
    """At most `calibration_count` samples to calibrate on, and the held-out samples."""
    training_samples = _shuffle_samples(splits.get("train") or splits.get("all") or [])
    validation_samples = _shuffle_samples(splits.get("validation", []))
    if training_samples and validation_samples:
        return training_samples[:calibration_count], validation_samples
    samples = training_samples or validation_samples or _shuffle_samples(splits.get("test", []))
    calibration_count = min(calibration_count, len(samples) // 2)
    return samples[:calibration_count], samples[calibration_count:]


def _shuffle_samples(samples: Sequence[Sample]) -> list[Sample]:
    def hash_sample(sample: Sample) -> bytes:
        return hashlib.blake2b(os.fsencode(f"{sample.label}/{Path(sample.name).name}")).digest()

    return sorted(samples, key=hash_sample)


def _load_images(samples: Sequence[Sample], resize_config: ResizeConfig) -> list[_LoadedSample]:
    def load_image(sample: Sample) -> _LoadedSample | None:
        try:
            return _LoadedSample(resize_config.preprocess(sample.source), sample)
        except PictureError as error:
            logger.warning(f"skipped {sample.display_name}: {error}")
            return None

    images = map_in_order(load_image, samples, get_core_count())
    return [image for image in images if image is not None]
