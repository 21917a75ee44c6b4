"""The loss functions. Each returns one value for each image. docs/methods.md has the equations."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from dnnpipe.errors import TrainingError
from dnnpipe.train.config import TrainConfig
from dnnpipe.train.targets import TargetEncoding


class NonFiniteError(TrainingError):
    """A loss, a gradient or a feature is NaN or infinite."""


class ClassificationLoss:
    """The config's `loss` for its `head`, weighted by the class frequencies in `train_targets`."""

    def __init__(self, config: TrainConfig, encoding: TargetEncoding, train_targets: Tensor):
        self._encoding = encoding
        self._is_softmax = config.head == "softmax"
        self._is_mse = config.loss == "mse"
        self._class_weights: Tensor | None = None
        if config.balance:
            self._class_weights = encoding.compute_class_weights(train_targets)

    def __call__(self, logits: Tensor, targets: Tensor, smoothing: float = 0) -> Tensor:
        if self._is_softmax and not self._is_mse:
            losses = functional.cross_entropy(
                logits, targets, reduction="none", label_smoothing=smoothing
            )
        else:
            off_value = smoothing / self._encoding.outcome_count
            on_value = 1 - smoothing + off_value
            probabilities = torch.where(self._encoding.to_indicators(targets), on_value, off_value)
            losses = self._compute_unweighted(logits, probabilities.to(logits.dtype))
        if self._class_weights is None:
            return losses
        return losses * self._class_weights[targets]

    def compute_soft(self, logits: Tensor, probabilities: Tensor) -> Tensor:
        """The loss against a row of probabilities in place of a label."""
        losses = self._compute_unweighted(logits, probabilities)
        if self._class_weights is None:
            return losses
        return losses * self._class_weights[probabilities.argmax(1)]

    def _compute_unweighted(self, logits: Tensor, probabilities: Tensor) -> Tensor:
        if self._is_mse:
            outputs = logits.softmax(1) if self._is_softmax else logits.sigmoid()
            return functional.mse_loss(outputs, probabilities, reduction="none").sum(1) / 2
        if self._is_softmax:
            return functional.cross_entropy(logits, probabilities, reduction="none")
        return functional.binary_cross_entropy_with_logits(
            logits, probabilities, reduction="none"
        ).sum(1)


@dataclass(frozen=True)
class SoftTargets:
    """A second target for each sample of a dataset: a teacher's output, or a pseudo-label.

    Attributes:
        probabilities: N x classes.
        soft_weights: The weight of the loss against `probabilities`.
        label_weights: The weight of the loss against the label. It is 0 where there is none.
        temperature: The student's logits are divided by this.
    """

    probabilities: Tensor
    soft_weights: Tensor
    label_weights: Tensor
    temperature: float

    def combine_losses(
        self, label_losses: Tensor, criterion: ClassificationLoss, logits: Tensor, indices: Tensor
    ) -> Tensor:
        soft_losses = criterion.compute_soft(logits / self.temperature, self.probabilities[indices])
        # The temperature shrinks the gradient by its square.
        soft_losses = soft_losses * self.temperature**2
        return self.label_weights[indices] * label_losses + self.soft_weights[indices] * soft_losses
