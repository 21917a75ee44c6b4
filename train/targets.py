"""Single-label and multi-label targets, and everything in training that differs between them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from dnnpipe.data.sample import Sample
from dnnpipe.errors import InvalidArgumentError
from dnnpipe.models.config import ModelConfig
from dnnpipe.models.outputs import Head
from dnnpipe.train.config import TrainOptions

DEFAULT_THRESHOLD = 0.5


@dataclass(frozen=True)
class TargetEncoding(ABC):
    """How labels become tensors. `class_names` is in the order of the network's outputs."""

    class_names: tuple[str, ...]
    is_multi_label: ClassVar[bool]
    default_head: ClassVar[Head]

    @property
    def class_count(self) -> int:
        return len(self.class_names)

    @property
    @abstractmethod
    def outcome_count(self) -> int:
        """The number of outcomes over which label smoothing spreads its probability."""

    @property
    @abstractmethod
    def initial_thresholds(self) -> tuple[float, ...] | None:
        """A new model's `ModelConfig.thresholds`."""

    @abstractmethod
    def encode(self, samples: Sequence[Sample]) -> Tensor:
        """The target of each sample. That of an unlabeled sample is a placeholder."""

    @abstractmethod
    def to_indicators(self, targets: Tensor) -> Tensor:
        """N x classes booleans: whether each image has each class."""

    @abstractmethod
    def predict_indicators(self, scores: Tensor) -> Tensor:
        """The classes that scores from 0 to 1 predict, in the form of `to_indicators`."""

    @abstractmethod
    def is_correct(self, logits: Tensor, targets: Tensor) -> Tensor:
        """For each image, whether the prediction is exactly its target."""

    @abstractmethod
    def compute_class_weights(self, targets: Tensor) -> Tensor | None:
        """Loss weights that make up for rare classes in `targets`. None if all are equal."""

    def validate_options(self, options: TrainOptions) -> None:  # noqa: B027
        """Raise if an option cannot be used with these targets."""

    def validate_teacher(self, teacher_config: ModelConfig) -> None:
        """Raise if the teacher cannot predict these targets."""
        for name in self.class_names:
            if name not in teacher_config.labels:
                raise InvalidArgumentError(
                    "teacher",
                    f"the `teacher` run does not have the class '{name}'. Classes are matched by "
                    f"name; to add classes to a run, give it as `init`",
                )

    def _get_class_indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.class_names)}


class SingleLabelEncoding(TargetEncoding):
    """A target is a class index."""

    is_multi_label = False
    default_head = "softmax"

    @property
    def outcome_count(self) -> int:
        return self.class_count

    @property
    def initial_thresholds(self) -> None:
        return None

    def encode(self, samples: Sequence[Sample]) -> Tensor:
        class_indices = self._get_class_indices()
        return torch.tensor([class_indices.get(sample.label, 0) for sample in samples])

    def to_indicators(self, targets: Tensor) -> Tensor:
        return functional.one_hot(targets, self.class_count).bool()

    def predict_indicators(self, scores: Tensor) -> Tensor:
        return scores >= scores.amax(1, keepdim=True)

    def is_correct(self, logits: Tensor, targets: Tensor) -> Tensor:
        return logits.argmax(1) == targets

    def compute_class_weights(self, targets: Tensor) -> Tensor | None:
        """Weights with a mean of 1, with which no class counts less than half of the largest.

        Making all classes equal would cost accuracy where they are only mildly imbalanced.
        """
        counts = torch.bincount(targets, minlength=self.class_count).float()
        weights = (counts.max() / (2 * counts)).clamp(min=1)
        if weights.max() <= 1:
            return None
        return weights * len(targets) / (weights * counts).sum()


class MultiLabelEncoding(TargetEncoding):
    """A target is a row of booleans, one for each class."""

    is_multi_label = True
    default_head = "sigmoid"

    @property
    def outcome_count(self) -> int:
        return 2  # Each class is present or absent.

    @property
    def initial_thresholds(self) -> tuple[float, ...]:
        return (DEFAULT_THRESHOLD,) * self.class_count

    def encode(self, samples: Sequence[Sample]) -> Tensor:
        class_indices = self._get_class_indices()
        coordinates = [
            (sample_index, class_indices[name])
            for sample_index, sample in enumerate(samples)
            for name in sample.labels or ()
        ]
        targets = torch.zeros(len(samples), self.class_count, dtype=torch.bool)
        targets[tuple(torch.tensor(coordinates).T)] = True
        return targets

    def to_indicators(self, targets: Tensor) -> Tensor:
        return targets

    def predict_indicators(self, scores: Tensor) -> Tensor:
        return scores >= DEFAULT_THRESHOLD

    def is_correct(self, logits: Tensor, targets: Tensor) -> Tensor:
        return ((logits > 0) == targets).all(1)

    def compute_class_weights(self, targets: Tensor) -> None:
        """Each class's calibrated threshold makes up for its rarity instead."""
        return None

    def validate_options(self, options: TrainOptions) -> None:
        if options.unlabeled and not options.teacher:
            raise InvalidArgumentError(
                "unlabeled",
                "with a multi-label dataset, `unlabeled` needs a `teacher`: "
                "train a run on the labeled images first",
            )
        if options.is_set("head") and options.head == "softmax":
            raise InvalidArgumentError(
                "head", "the dataset is multi-label, so the head must be sigmoid"
            )

    def validate_teacher(self, teacher_config: ModelConfig) -> None:
        super().validate_teacher(teacher_config)
        if not teacher_config.thresholds:
            raise InvalidArgumentError(
                "teacher", "the dataset is multi-label, and the `teacher` run is single-label"
            )


def create_target_encoding(class_names: tuple[str, ...], sample: Sample) -> TargetEncoding:
    """The encoding for the dataset of which `sample` is any labeled sample."""
    if sample.labels is None:
        return SingleLabelEncoding(class_names)
    return MultiLabelEncoding(class_names)
