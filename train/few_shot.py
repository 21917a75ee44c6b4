"""Few-shot training: a frozen backbone, and a classifier layer that is solved in closed form."""

import math
import time
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from dnnpipe.data.splits import NO_FOLD, assign_folds
from dnnpipe.errors import InvalidArgumentError
from dnnpipe.metrics.statistics import IntArray
from dnnpipe.models.image_classifier import ImageClassifier, get_classifier_layers
from dnnpipe.models.ood import OodDetector
from dnnpipe.runs.history import EpochMetrics
from dnnpipe.train.config import TrainConfig
from dnnpipe.train.dataset import TrainingDataset
from dnnpipe.train.losses import NonFiniteError
from dnnpipe.train.ood import fit_model_detector
from dnnpipe.train.ridge import RidgeClassifier, fit_ridge_classifier
from dnnpipe.train.tasks import FrozenFeatureTask, LabeledLogits
from dnnpipe.train.trainer import Trainer

_FOLD_COUNT = 10


class FewShotTask(FrozenFeatureTask):
    """Fits the classifier layer to features that are computed once.

    Args:
        cross_validates: Validate on out-of-fold predictions too.
        trains_on_validation: Fit to the validation split, besides the train split.
    """

    def __init__(
        self,
        model: ImageClassifier,
        dataset: TrainingDataset,
        config: TrainConfig,
        *,
        cross_validates: bool,
        trains_on_validation: bool,
    ):
        classifier, *other_classifiers = get_classifier_layers(model.body)
        is_linear = isinstance(classifier, (nn.Linear, nn.Conv2d)) and classifier.bias is not None
        if other_classifiers or not is_linear:
            raise InvalidArgumentError(
                "few_shot",
                f"`few_shot=True` needs one linear classifier layer with a bias, which "
                f"{model.config.architecture} lacks. Choose another `model`",
            )
        super().__init__(model, dataset, config, extracts_in_bf16=False)
        self.cross_validates = cross_validates
        self._classifier = classifier
        self._fit_indices = dataset.split_indices["train"]
        self._held_out_indices = dataset.split_indices["validation"]
        if trains_on_validation:
            self._fit_indices = torch.cat([self._fit_indices, self._held_out_indices])
            self._held_out_indices = self._held_out_indices[:0]

    @torch.no_grad()
    def fit_classifier(self) -> LabeledLogits:
        """Set the classifier layer's weights, and return its logits for the fitted images."""
        for name, values in (("weight", self._ridge.weight), ("bias", self._ridge.bias)):
            parameter = self._classifier.get_parameter(name)
            parameter.copy_(parameter.new_tensor(values).reshape(parameter.shape))
        return self._compute_labeled_logits(self._fit_indices)

    def compute_validation_logits(self) -> LabeledLogits:
        outputs = []
        if len(self._held_out_indices):
            outputs.append(self._compute_labeled_logits(self._held_out_indices))
        if self.cross_validates:
            indices = self._fit_indices[np.flatnonzero(self._folds != NO_FOLD).tolist()]
            logits = self._features.new_tensor(self._ridge.out_of_fold_logits)
            outputs.append(LabeledLogits(logits, self.dataset.targets[indices]))
        return LabeledLogits(*map(torch.cat, zip(*outputs, strict=True)))

    def fit_ood_detector(self, epoch_count: int) -> OodDetector:
        return fit_model_detector(self.model, self.dataset, 1, has_trained_features=False)

    def compute_mean_metrics(self, output: LabeledLogits) -> tuple[float, float]:
        """The loss and the accuracy."""
        loss, accuracy = self._stack_metrics(self._criterion(*output), *output).mean(1).tolist()
        if not math.isfinite(loss):
            raise NonFiniteError
        return loss, accuracy

    @cached_property
    def _folds(self) -> IntArray:
        dataset = self.dataset
        indices = self._fit_indices.tolist()
        folds = assign_folds(
            dataset.get_samples(self._fit_indices),
            [dataset.pixel_digests[index] for index in indices],
            [dataset.duplicate_groups[index] for index in indices],
            _FOLD_COUNT,
        )
        return np.array(folds)

    @cached_property
    def _ridge(self) -> RidgeClassifier:
        """It depends only on the features, so a resumed run needs no state for it."""
        features = self._extract_features(self._fit_indices).flatten(1)
        if not features.isfinite().all():
            raise NonFiniteError
        targets = self.dataset.targets[self._fit_indices].cpu().numpy()
        return fit_ridge_classifier(
            features.cpu().double().numpy(), targets, self._folds, balance=self.config.balance
        )

    def _compute_labeled_logits(self, indices: Tensor) -> LabeledLogits:
        return LabeledLogits(self._compute_deployed_logits(indices), self.dataset.targets[indices])


class FewShotTrainer(Trainer):
    """Its one epoch has one step, which solves for the weights."""

    task: FewShotTask

    def describe_training(self) -> str:
        validation = ", with cross-validation" if self.task.cross_validates else ""
        return f"fitting the classifier layer by ridge regression{validation}"

    def _run_epoch(self, epoch: int) -> EpochMetrics:
        start_time = time.perf_counter()
        for callback in self.callbacks:
            callback.on_step_start(self)
        train_metrics = self.task.compute_mean_metrics(self.task.fit_classifier())
        for callback in self.callbacks:
            callback.on_step_end(self)
        self.step += 1
        validation_metrics = self.task.compute_mean_metrics(self.task.compute_validation_logits())
        seconds = time.perf_counter() - start_time
        return EpochMetrics(epoch, *train_metrics, *validation_metrics, seconds)
