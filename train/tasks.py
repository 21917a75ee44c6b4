"""Training tasks, which own the forward pass and the loss. The trainer owns the optimization.

A task is three independent choices, each of which is made once:

- What is trained: `EndToEndTask`, or `FrozenFeatureTask` for `freeze=True`. few_shot.py has a
  subclass of that.
- The labels: single-label or multi-label, by the dataset's `TargetEncoding`.
- Soft targets besides the labels: none, a `Teacher`'s, or a `PseudoLabeler`'s. The
  distillation loss is `SoftTargets.combine_losses`, in losses.py.
"""

from abc import ABC, abstractmethod
from collections import OrderedDict
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from dnnpipe.errors import InvalidArgumentError
from dnnpipe.models.image_classifier import ImageClassifier, get_classifier_layers
from dnnpipe.models.ood import OodDetector
from dnnpipe.train.amp import allows_bf16, autocast_bf16
from dnnpipe.train.architectures import Architecture
from dnnpipe.train.batch_norm import update_batch_norm_statistics
from dnnpipe.train.config import TrainConfig
from dnnpipe.train.dataset import TrainingDataset
from dnnpipe.train.distillation import Teacher
from dnnpipe.train.distributed import DistributedContext
from dnnpipe.train.evaluation import compute_split_logits
from dnnpipe.train.finetune import freeze_early_layers
from dnnpipe.train.losses import ClassificationLoss, SoftTargets
from dnnpipe.train.ood import fit_model_detector
from dnnpipe.train.prediction import (
    compute_logits,
    extract_features,
    get_deployed_model,
    get_eval_batch_size,
    move_to_device,
)
from dnnpipe.train.pseudo_labels import PseudoLabeler
from dnnpipe.train.transforms import augment_batch, get_progressive_shape
from dnnpipe.utils.logging import logger

# The size of one forward and backward pass. A larger batch is accumulated over several.
CPU_MICRO_BATCH_PIXELS = 32 * 224 * 224
_GPU_MICRO_BATCH_PIXELS = 4 * CPU_MICRO_BATCH_PIXELS
_FEATURE_MICRO_BATCH_SIZE = 4096

_MIN_BATCH_NORM_BATCH_SIZE = 8


class StepOutput(NamedTuple):
    losses: Tensor
    """The loss of each image, to backpropagate."""
    metric_sums: Tensor
    """The sum of the losses against the labels, and the number of correct predictions."""


class LabeledLogits(NamedTuple):
    logits: Tensor
    targets: Tensor


class TrainingTask(ABC):
    """A model and a dataset, as the trainer sees them.

    Attributes:
        trainable_module: The part of `model` that the optimizer updates.
        micro_batch_size: The largest number of images in one forward and backward pass.
        uses_bf16: Whether `trainable_module` is trained in mixed precision.
        soft_targets: The second target of each image in the current epoch, if there is one.
        cross_validates: Whether the validation metrics are from cross-validation.
        pseudo_labeler: If set, it replaces `soft_targets` as the features change.
    """

    description: ClassVar[str]
    has_constant_features: ClassVar[bool]
    cross_validates = False
    trainable_module: nn.Module
    micro_batch_size: int
    uses_bf16: bool

    def __init__(self, model: ImageClassifier, dataset: TrainingDataset, config: TrainConfig):
        self.model = move_to_device(model, dataset.device)
        self.dataset = dataset
        self.config = config
        self.soft_targets: SoftTargets | None = None
        self.pseudo_labeler: PseudoLabeler | None = None
        train_targets = dataset.targets[dataset.split_indices["train"]]
        self._criterion = ClassificationLoss(config, dataset.encoding, train_targets)
        self._distributed_module: DistributedDataParallel | None = None

    @property
    def precision(self) -> str:
        return "bf16" if self.uses_bf16 else "fp32"

    def prepare_distributed(self) -> None:
        self._distributed_module = DistributedDataParallel(self.trainable_module)

    def sync_gradients(self, *, enabled: bool) -> AbstractContextManager[object]:
        """Whether the backward pass inside averages the gradients over the processes."""
        if enabled or self._distributed_module is None:
            return nullcontext()
        context: AbstractContextManager[object] = self._distributed_module.no_sync()
        return context

    def start_epoch(self) -> None:
        is_up_to_date = self.has_constant_features and self.soft_targets is not None
        if self.pseudo_labeler and not is_up_to_date:
            self.soft_targets = self.pseudo_labeler.create_soft_targets(self._extract_features)
        self.trainable_module.train()

    def end_epoch(self) -> None:
        """Prepare the model for validation and for a checkpoint."""
        self.trainable_module.eval()

    def run_training_step(self, indices: Tensor, progress: float) -> StepOutput:
        """The forward pass and loss of a micro-batch, with `progress` of the run's steps done."""
        inputs = self._load_training_inputs(indices, progress)
        with self._autocast():
            logits = self._forward(inputs).float()
        return self._compute_losses(logits, indices)

    def run_validation(self, indices: Tensor) -> Tensor:
        """The `StepOutput.metric_sums` of the model as it would be deployed, in FP32."""
        logits = self._compute_deployed_logits(indices)
        targets = self.dataset.targets[indices]
        return self._stack_metrics(self._criterion(logits, targets), logits, targets).sum(1)

    def create_empty_metric_sums(self) -> Tensor:
        """The `StepOutput.metric_sums` of no images."""
        return torch.zeros(2, device=self.dataset.device)

    def compute_validation_logits(self) -> LabeledLogits:
        """Of images that the weights were not fitted to, for calibration."""
        targets = self.dataset.targets[self.dataset.split_indices["validation"]]
        return LabeledLogits(compute_split_logits(self.model, self.dataset, "validation"), targets)

    def fit_ood_detector(self, epoch_count: int) -> OodDetector:
        """For the model as it is after `epoch_count` epochs."""
        return fit_model_detector(self.model, self.dataset, pass_count=epoch_count)

    def _forward(self, inputs: Tensor) -> Tensor:
        module = self._distributed_module
        logits: Tensor = (self.trainable_module if module is None else module)(inputs)
        return logits

    def _compute_losses(self, logits: Tensor, indices: Tensor) -> StepOutput:
        targets = self.dataset.targets.index_select(0, indices)
        smoothing = self.config.label_smoothing
        losses = self._criterion(logits, targets, smoothing)
        # The metric has no label smoothing, so that it can be compared with the validation loss.
        metric_losses = self._criterion(logits.detach(), targets) if smoothing else losses.detach()
        metrics = self._stack_metrics(metric_losses, logits, targets)
        if self.soft_targets:
            losses = self.soft_targets.combine_losses(losses, self._criterion, logits, indices)
            is_labeled = self.soft_targets.label_weights[indices] > 0
            metrics = metrics * is_labeled
        return StepOutput(losses, metrics.sum(1))

    def _stack_metrics(self, losses: Tensor, logits: Tensor, targets: Tensor) -> Tensor:
        return torch.stack([losses, self.dataset.encoding.is_correct(logits, targets)])

    def _autocast(self) -> AbstractContextManager[object]:
        return autocast_bf16(self.dataset.device, enabled=self.uses_bf16)

    @abstractmethod
    def _load_training_inputs(self, indices: Tensor, progress: float) -> Tensor:
        """The input of `trainable_module`."""

    @abstractmethod
    def _compute_deployed_logits(self, indices: Tensor) -> Tensor: ...

    @abstractmethod
    def _extract_features(self, indices: Tensor) -> Tensor:
        """The current input of the classifier layer, without augmentation."""


class EndToEndTask(TrainingTask):
    """Trains the network on augmented images, except for the layers that `hold_stride` freezes.

    Args:
        local_batch_size: The number of images of each batch that this process gets.
        has_random_weights: Whether the model is untrained, so has no batch norm statistics yet.
    """

    description = "the network"
    has_constant_features = False

    def __init__(
        self,
        model: ImageClassifier,
        dataset: TrainingDataset,
        config: TrainConfig,
        *,
        uses_bf16: bool,
        local_batch_size: int,
        has_random_weights: bool,
    ):
        super().__init__(model, dataset, config)
        self.trainable_module = model
        self.uses_bf16 = uses_bf16
        self._input_shape = model.config.input.height, model.config.input.width
        self.micro_batch_size = get_micro_batch_size(model, dataset.device)

        self._eval_mode_layers: set[nn.Module] = set()
        if config.hold_stride:
            self._eval_mode_layers = freeze_early_layers(model, config.hold_stride)
        self._batch_norms = [
            layer
            for layer in model.modules()
            if isinstance(layer, _BatchNorm) and layer not in self._eval_mode_layers
        ]
        pass_size = min(local_batch_size, self.micro_batch_size)
        if self._batch_norms and pass_size < _MIN_BATCH_NORM_BATCH_SIZE:
            logger.info("with so few images in a pass, batch norm keeps its first statistics")
            if has_random_weights:
                self._update_batch_norm_statistics()
            self._eval_mode_layers.update(self._batch_norms)
            self._batch_norms = []

    def start_epoch(self) -> None:
        super().start_epoch()
        for layer in self._eval_mode_layers:
            layer.training = False

    def end_epoch(self) -> None:
        super().end_epoch()
        if self._batch_norms:
            self._update_batch_norm_statistics()

    def _load_training_inputs(self, indices: Tensor, progress: float) -> Tensor:
        shape = get_progressive_shape(self._input_shape, self.config.first_scale, progress)
        return augment_batch(self.dataset.get_images(indices), self.config, shape)

    def _compute_deployed_logits(self, indices: Tensor) -> Tensor:
        model = get_deployed_model(self.model)
        return compute_logits(model, self.dataset.get_images, indices, get_eval_batch_size(model))

    def _extract_features(self, indices: Tensor) -> Tensor:
        with self._autocast():
            return extract_features(self.model, self.dataset.get_images, indices)

    def _update_batch_norm_statistics(self) -> None:
        update_batch_norm_statistics(
            self.model,
            self._batch_norms,
            self.dataset,
            self.micro_batch_size,
            uses_bf16=self.uses_bf16,
        )


class FrozenFeatureTask(TrainingTask):
    """Trains only the classifier layer, in FP32, on features that are computed once."""

    description = "the classifier"
    has_constant_features = True

    def __init__(
        self,
        model: ImageClassifier,
        dataset: TrainingDataset,
        config: TrainConfig,
        *,
        extracts_in_bf16: bool,
    ):
        super().__init__(model, dataset, config)
        classifier, *other_classifiers = get_classifier_layers(model.body)
        if other_classifiers:
            raise InvalidArgumentError(
                "freeze",
                f"a frozen network must have one classifier layer, and "
                f"{model.config.architecture} has two. Choose another `model`",
            )
        cache_key = model.config, extracts_in_bf16
        if cache_key not in dataset.frozen_features:
            dataset.frozen_features.clear()
            dataset.frozen_detectors.clear()
            dataset.frozen_features[cache_key] = self._compute_features(in_bf16=extracts_in_bf16)
        self._features = dataset.frozen_features[cache_key]
        self._cache_key = cache_key
        layers = OrderedDict[str, nn.Module](
            dropout=nn.Dropout(config.dropout), classifier=classifier, flatten=nn.Flatten()
        )
        self.trainable_module = nn.Sequential(layers)
        self.micro_batch_size = _FEATURE_MICRO_BATCH_SIZE
        self.uses_bf16 = False

    def fit_ood_detector(self, epoch_count: int) -> OodDetector:
        """It does not read the classifier layer, so the trials of a sweep share one."""
        detectors = self.dataset.frozen_detectors
        if self._cache_key not in detectors:
            detectors[self._cache_key] = fit_model_detector(self.model, self.dataset, pass_count=1)
        return detectors[self._cache_key]

    def _load_training_inputs(self, indices: Tensor, progress: float) -> Tensor:
        return self._features[indices]

    def _compute_deployed_logits(self, indices: Tensor) -> Tensor:
        return compute_logits(
            self.trainable_module, self._extract_features, indices, self.micro_batch_size
        )

    def _extract_features(self, indices: Tensor) -> Tensor:
        return self._features[indices]

    def _compute_features(self, *, in_bf16: bool) -> Tensor:
        """A row for each sample. Those of the test split are left uninitialized."""
        dataset = self.dataset
        validation_indices = dataset.split_indices["validation"]
        # Validation is always in FP32, as the deployed model is.
        validation_features = extract_features(self.model, dataset.get_images, validation_indices)
        if validation_features.ndim == 4 and validation_features.shape[2:] != (1, 1):
            raise InvalidArgumentError(
                "freeze",
                f"a frozen network must pool before its classifier layer, which "
                f"{self.model.config.architecture} does not. Choose another `model`",
            )
        feature_shape = validation_features.shape[1:]
        features = validation_features.new_empty(len(dataset.samples), *feature_shape)
        features[validation_indices] = validation_features
        fit_indices = dataset.fit_indices
        with autocast_bf16(dataset.device, enabled=in_bf16):
            features[fit_indices] = extract_features(self.model, dataset.get_images, fit_indices)
        return features


def get_micro_batch_size(model: ImageClassifier, device: torch.device) -> int:
    pixel_count = CPU_MICRO_BATCH_PIXELS if device.type == "cpu" else _GPU_MICRO_BATCH_PIXELS
    return max(pixel_count // (model.config.input.height * model.config.input.width), 1)


def can_use_bf16(architecture: Architecture, config: TrainConfig, device: torch.device) -> bool:
    return architecture.benefits_from_bf16 and allows_bf16(config, device)


def create_task(
    model: ImageClassifier,
    architecture: Architecture,
    dataset: TrainingDataset,
    config: TrainConfig,
    context: DistributedContext,
    *,
    teacher: Teacher | None,
    is_resumed: bool,
) -> TrainingTask:
    epoch_size = len(dataset.epoch_indices)
    batch_size = epoch_size // config.count_batches(epoch_size)
    if batch_size < context.world_size:
        raise InvalidArgumentError(
            "batch_size",
            f"a batch of {batch_size} cannot be divided among {context.world_size} processes; "
            f"raise `batch_size`, or start fewer processes",
        )

    # These come first, so that their networks are freed before the model moves to the device.
    soft_targets = teacher.create_soft_targets(dataset, model.config) if teacher else None
    pseudo_labeler = None
    if config.unlabeled and not teacher:
        pseudo_labeler = PseudoLabeler(dataset, config.guide, context)

    uses_bf16 = can_use_bf16(architecture, config, context.device)
    task: TrainingTask
    if config.freeze:
        task = FrozenFeatureTask(model, dataset, config, extracts_in_bf16=uses_bf16)
    else:
        task = EndToEndTask(
            model,
            dataset,
            config,
            uses_bf16=uses_bf16,
            local_batch_size=batch_size // context.world_size,
            has_random_weights=not (is_resumed or config.init or architecture.is_pretrained),
        )
    task.soft_targets = soft_targets
    task.pseudo_labeler = pseudo_labeler
    return task
