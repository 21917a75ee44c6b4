"""Selecting the labeled samples to evaluate a model on, and running a session over them."""

import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from dnnpipe.data.discovery import find_images, get_natural_sort_key
from dnnpipe.data.failure import Failure
from dnnpipe.data.imagenet import rename_imagenet_classes
from dnnpipe.data.sample import Sample, Split
from dnnpipe.data.split_names import parse_split
from dnnpipe.errors import DatasetError, InvalidArgumentError, PictureError
from dnnpipe.infer.postprocess import (
    MISSING_OOD_SCORE_ADVICE,
    PredictOptions,
    resolve_ood_threshold,
)
from dnnpipe.infer.prediction import Prediction
from dnnpipe.infer.predictor import Predictor
from dnnpipe.infer.session import InferenceSession
from dnnpipe.infer.sources import NamedImage
from dnnpipe.metrics.evaluator import Evaluator
from dnnpipe.metrics.ood import ScoredSample
from dnnpipe.metrics.records import PredictionRecords
from dnnpipe.models.metadata import ModelMetadata
from dnnpipe.models.model_file import ModelFile
from dnnpipe.runs.split_record import SplitRecord, is_run_directory, open_splits
from dnnpipe.runs.training_images import find_trained_samples
from dnnpipe.utils.files import PathLike
from dnnpipe.utils.logging import logger
from dnnpipe.utils.progress import track_progress

_SPLIT_PREFERENCE: tuple[Split, ...] = ("test", "validation", "train", "all")
_SPLIT_WARNINGS: dict[Split, str] = {
    "validation": (
        "has no test split; using its validation split, which may have been used to select the "
        "model"
    ),
    "train": "has only a train split; the accuracy of a model trained on it is overestimated",
    "all": (
        "has no splits; using every image. If the model was trained on this directory, name its "
        "run directory instead, to use only the images that training held out"
    ),
}
_EXAMPLE_CLASS_COUNT = 3


class EvaluationSet(NamedTuple):
    """The samples of one split of the dataset or run directory at `path`."""

    path: Path
    split: Split
    samples: list[Sample]

    def exclude_names(self, names: set[str]) -> "EvaluationSet":
        return self._replace(samples=[each for each in self.samples if each.name not in names])


class EvaluationOutput(NamedTuple):
    """The predictions on an `EvaluationSet`, before any metric is computed."""

    records: PredictionRecords
    failures: list[Failure]
    images_per_second: float


def select_evaluation_set(
    data: Path,
    models: Sequence[ModelFile],
    columns: Mapping[str, str] | None,
    split_name: str | None = None,
) -> EvaluationSet:
    """The split `split_name`, or else the one that is least likely to have influenced a model.

    Raises `DatasetError` if `models`, which are all multi-label or none, cannot be measured on it.
    """
    is_multi_label = bool(models[0].metadata.thresholds)
    splits = open_splits(data, multi_label=is_multi_label, columns=columns)
    split = next(name for name in _SPLIT_PREFERENCE if name in splits)
    if split_name is not None:
        requested_split = "all" if split_name == "all" else parse_split(str(split_name))
        if requested_split is None or requested_split not in splits:
            raise InvalidArgumentError(
                "split",
                f"expected `split` to be one that {data} has "
                f"({', '.join(splits)}), got '{split_name}'",
            )
        split = requested_split
    samples = rename_imagenet_classes(splits[split], models[-1].metadata.labels)
    if not is_multi_label and samples[0].labels is not None:
        raise DatasetError(
            f"{data} is a multi-label dataset, but {models[0].name} is a single-label model. "
            f"Train a model on that table"
        )
    for model in models:
        _validate_shared_classes(data, samples, model.metadata.labels)
    return EvaluationSet(data, split, samples)


def warn_of_biased_split(evaluation_set: EvaluationSet) -> None:
    if evaluation_set.split in _SPLIT_WARNINGS:
        logger.warning(f"{evaluation_set.path} {_SPLIT_WARNINGS[evaluation_set.split]}")


def find_overlap(model: ModelFile, evaluation_set: EvaluationSet) -> list[Sample] | None:
    """The samples that the model was trained on, or None if that is unknown.

    Raises `DatasetError` if it is unknown, and they are another run's.
    """
    data = evaluation_set.path
    samples = find_trained_samples(model.metadata.split, data, evaluation_set.samples)
    if samples is None and _is_from_other_run(model, data):
        raise DatasetError(
            f"{model.name} comes from a run with another split than {data}'s, and this machine has "
            f"no record of its training images, which may be held out there. Name its own run, "
            f"or export that run again on this machine"
        )
    return samples


def select_unseen_samples(model: ModelFile, evaluation_set: EvaluationSet) -> EvaluationSet:
    """Leave the model's training images out of a dataset without splits, or warn of a bias."""
    samples = evaluation_set.samples
    can_match = evaluation_set.split == "all" and model.metadata.split is not None
    overlap = find_overlap(model, evaluation_set) if can_match else None
    if overlap is None:
        warn_of_biased_split(evaluation_set)
    elif len(overlap) == len(samples):
        logger.warning(f"{model.name} was trained on every image, so its accuracy is overestimated")
    elif overlap:
        logger.warning(
            f"left out {len(overlap)} of {len(samples)} images, which {model.name} was trained on. "
            f"The rest may include its validation images; name its run directory for a test split"
        )
        return evaluation_set.exclude_names({sample.name for sample in overlap})
    return evaluation_set


def validate_held_out(model: ModelFile, evaluation_set: EvaluationSet) -> None:
    """Raise if another run holds out images that the model was trained on."""
    if evaluation_set.split == "train" or not _is_from_other_run(model, evaluation_set.path):
        return
    if samples := find_overlap(model, evaluation_set):
        raise DatasetError(
            f"{model.name} comes from a run with another split, and was trained on {len(samples)} "
            f"of the {len(evaluation_set.samples)} images that {evaluation_set.path} holds out, "
            f"such as {samples[0].name}. Name its own run, or use the compare command, which "
            f"leaves them out"
        )


def _is_from_other_run(model: ModelFile, data: Path) -> bool:
    split_digest = model.metadata.split
    return is_run_directory(data) and split_digest not in (None, SplitRecord.read(data).digest())


def list_outliers(source: PathLike, metadata: ModelMetadata) -> list[Sample]:
    """The images of a directory or glob, as samples without a label."""
    if metadata.ood_threshold is None:
        raise InvalidArgumentError(
            "outliers", f"`outliers` cannot apply: {MISSING_OOD_SCORE_ADVICE}"
        )
    try:
        paths = list(map(Path, find_images(source)))
    except PictureError as error:
        raise DatasetError(f"`outliers` {source}: {error}") from error
    return [Sample(path.name, "", path) for path in paths]


def predict_evaluation_set(
    session: InferenceSession,
    evaluation_set: EvaluationSet,
    outliers: Sequence[Sample] = (),
    ood_threshold: float | None = None,
) -> EvaluationOutput:
    """Classify every sample. Raises `DatasetError` if none, or no outlier, can be read."""
    samples = evaluation_set.samples
    metadata = session.metadata
    predictor = Predictor(session, PredictOptions(ood_threshold=ood_threshold))
    threshold = resolve_ood_threshold(metadata, ood_threshold)
    evaluator = Evaluator(metadata.labels, metadata.thresholds, samples, threshold)
    if evaluator.unknown_classes:
        logger.warning(
            f"the model does not know these classes, whose images count as errors: "
            f"{evaluator.unknown_classes}"
        )

    failures: list[Failure] = []
    scored_outliers = [
        ScoredSample(sample, prediction.ood_score)
        for sample, prediction in _predict_samples(predictor, outliers, failures)
        if prediction.ood_score is not None
    ]
    if outliers and not scored_outliers:
        raise DatasetError(
            f"`outliers` has no image that can be read; {failures[0].source}: {failures[0].error}"
        )

    image_count = 0
    start = time.perf_counter()
    for sample, prediction in _predict_samples(predictor, samples, failures):
        evaluator.add(sample, prediction.probabilities, prediction.ood_score)
        image_count += 1
    seconds = time.perf_counter() - start
    if not image_count:
        raise DatasetError(
            f"none of the {len(samples)} image(s) in {evaluation_set.path} could be read"
        )
    records = evaluator.create_records(scored_outliers)
    return EvaluationOutput(records, failures, image_count / seconds)


def _predict_samples(
    predictor: Predictor, samples: Sequence[Sample], failures: list[Failure]
) -> Iterator[tuple[Sample, Prediction]]:
    """The samples that can be read. The others are logged, and appended to `failures`."""
    images = (NamedImage(sample.display_name, sample.source) for sample in samples)
    results = track_progress(predictor.predict_stream(images), len(samples), "evaluating")
    for result, sample in zip(results, samples, strict=True):
        if isinstance(result, Failure):
            logger.warning(f"cannot read {result.source}: {result.error}")
            failures.append(result)
        else:
            yield sample, result


def _validate_shared_classes(data: Path, samples: list[Sample], labels: Sequence[str]) -> None:
    dataset_classes = {name for sample in samples for name in sample.classes}
    if dataset_classes.isdisjoint(labels):
        model_examples = ", ".join(labels[:_EXAMPLE_CLASS_COUNT])
        sorted_classes = sorted(dataset_classes, key=get_natural_sort_key)
        dataset_examples = ", ".join(sorted_classes[:_EXAMPLE_CLASS_COUNT])
        raise DatasetError(
            f"the model knows none of the classes in {data}. Classes are matched by name: its "
            f"own include {model_examples}, and the dataset's include {dataset_examples}"
        )
