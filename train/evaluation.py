"""Evaluating a trained network in PyTorch, on the held-out images of its dataset."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.data.sample import Split
from dnnpipe.metrics.evaluation import EvaluationResult
from dnnpipe.metrics.evaluator import Evaluator
from dnnpipe.metrics.records import PredictionRecords
from dnnpipe.models.config import ModelConfig
from dnnpipe.models.image_classifier import ImageClassifier
from dnnpipe.models.metadata import OOD_THRESHOLD
from dnnpipe.models.ood_stages import compute_ood_features
from dnnpipe.models.outputs import FloatArray
from dnnpipe.models.runtime import Runtime
from dnnpipe.train.dataset import TrainingDataset
from dnnpipe.train.prediction import compute_logits, get_eval_batch_size, move_to_device


@dataclass(frozen=True)
class FinalEvaluation:
    """The predictions on the test split or, if there is none, on the validation split.

    Attributes:
        load_image: Returns the pixels of the sample with an index in `records`.
    """

    config: ModelConfig
    split: Split
    result: EvaluationResult
    records: PredictionRecords
    load_image: Callable[[int], ImageArray]

    @property
    def test_accuracy(self) -> float | None:
        return self.result.accuracy if self.split == "test" else None


def compute_split_logits(model: ImageClassifier, dataset: TrainingDataset, split: Split) -> Tensor:
    """In FP32, without augmentation, and before temperature scaling."""
    move_to_device(model, dataset.device)
    indices = dataset.split_indices[split]
    return compute_logits(model, dataset.get_images, indices, get_eval_batch_size(model))


def evaluate_final_model(model: ImageClassifier, dataset: TrainingDataset) -> FinalEvaluation:
    split: Split = "test" if "test" in dataset.split_indices else "validation"
    indices = dataset.split_indices[split]
    samples = dataset.get_samples(indices)
    evaluator = Evaluator(model.config.labels, model.config.thresholds, samples, OOD_THRESHOLD)
    move_to_device(model, dataset.device).eval()
    for batch in indices.split(get_eval_batch_size(model)):
        rows = zip(dataset.get_samples(batch), *_predict_batch(model, dataset, batch), strict=True)
        for sample, scores, ood_score in rows:
            evaluator.add(sample, scores, ood_score)
    records = evaluator.create_records()
    runtime = Runtime("pytorch", dataset.device.type, "fp32", f"PyTorch {torch.__version__}")
    result = EvaluationResult.from_records(records, split, runtime, dataset.skipped)

    def load_image(index: int) -> ImageArray:
        image = dataset.get_images(indices[index : index + 1])[0]
        return image.permute(1, 2, 0).byte().cpu().numpy()

    return FinalEvaluation(model.config, split, result, records, load_image)


def _predict_batch(
    model: ImageClassifier, dataset: TrainingDataset, indices: Tensor
) -> tuple[FloatArray, Sequence[float | None]]:
    """The probabilities and the out-of-distribution scores."""
    detector = model.ood_detector
    logits, features = compute_ood_features(
        model, model.ood_stage_names, dataset.get_images(indices)
    )
    probabilities = model.probabilities(logits / model.config.temperature).cpu().numpy()
    if detector is None:  # A sweep that an earlier release began.
        return probabilities, [None] * len(indices)
    return probabilities, detector.compute_scores(features).ravel().tolist()
