"""The training loop, and the callback interface."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dnnpipe.models.config import is_backbone
from dnnpipe.runs.history import EpochMetrics, StopReason, to_recipe_key
from dnnpipe.train.amp import keep_slow_layers_in_fp32
from dnnpipe.train.checkpoint import Checkpoint
from dnnpipe.train.distributed import DistributedContext
from dnnpipe.train.losses import NonFiniteError
from dnnpipe.train.memory import trim_heap_periodically
from dnnpipe.train.optim import Optimizer, compute_lr_factor
from dnnpipe.train.tasks import TrainingTask

# Each measurement makes a GPU wait for the host.
_GRADIENT_MEASUREMENTS_PER_EPOCH = 16
_MIN_IMAGES_TO_RANK_EPOCHS = 30
_LOGGED_OPTIONS = {"optimizer", "lr", "batch_size", "schedule", "flip"}


class Callback:
    """The base class of `train_model`'s callbacks. A subclass overrides any of the hooks.

    Each hook gets the trainer, and may read these of its attributes:

    - `epochs`: The `EpochMetrics` of each finished epoch.
    - `step`, `step_count`: The index of the current optimizer step, and the number of all steps.
    - `config`: The resolved settings, such as `config.lr`.
    - `run_path`: The run directory. Each trial of a sweep has its own.

    `trainer.request_stop()` ends training after the current epoch, and the run is finished as
    usual. An exception ends it at once. Under torchrun, the hooks run in every process, and all
    must stop in the same epoch.
    """

    def on_fit_start(self, trainer: "Trainer") -> None:
        """If the run is resumed, `trainer.epochs` already has the earlier epochs.

        Args:
            trainer: The trainer of the run.
        """

    def on_step_start(self, trainer: "Trainer") -> None:
        """Before the forward pass of each batch.

        Args:
            trainer: The trainer of the run.
        """

    def on_step_end(self, trainer: "Trainer") -> None:
        """After the optimizer has updated the weights.

        Args:
            trainer: The trainer of the run.
        """

    def on_epoch_end(self, trainer: "Trainer") -> None:
        """After validation. The epoch's metrics are `trainer.epochs[-1]`.

        Args:
            trainer: The trainer of the run.
        """

    def on_fit_end(self, trainer: "Trainer") -> None:
        """After the last epoch, unless an exception ended training.

        Args:
            trainer: The trainer of the run.
        """

    def on_exception(self, trainer: "Trainer", error: BaseException) -> None:
        """Before `error`, which may be a `KeyboardInterrupt`, ends training.

        Args:
            trainer: The trainer of the run.
            error: The exception.
        """


class _MeanMetrics(NamedTuple):
    loss: float
    accuracy: float


class Trainer:
    """Optimizes a task's model. Everything else, such as saving and logging, is a `Callback`.

    Attributes:
        epochs: The metrics of each finished epoch.
        notes: The advice from diagnostics, by the problem's name.
        step: The index of the current optimizer step, counted over all epochs.
        stop_reason: None until training is to stop.
    """

    def __init__(
        self,
        task: TrainingTask,
        context: DistributedContext,
        run_path: Path,
        callbacks: Sequence[Callback] = (),
    ):
        self.run_path = run_path
        self.task = task
        self.config = task.config
        self.context = context
        self.callbacks = callbacks
        self.optimizer = Optimizer(task.trainable_module, task.config)
        self.steps_per_epoch = task.config.count_batches(len(task.dataset.epoch_indices))
        self.step_count = task.config.epochs * self.steps_per_epoch
        self.step = 0
        self.epochs: list[EpochMetrics] = []
        self.notes: dict[str, str] = {}
        self.stop_reason: StopReason | None = None

    @property
    def progress(self) -> float:
        """The fraction of the run's steps that precede the current one."""
        return self.step / self.step_count

    def describe_training(self) -> str:
        options = ", ".join(
            f"{to_recipe_key(name)} {str(value).lower()}"
            for name, value in self.config.model_dump(include=_LOGGED_OPTIONS).items()
        )
        return (
            f"training {self.task.description} for {self.config.epochs} epoch(s) on "
            f"{self.context.describe_device()}, in {self.task.precision}: {options}"
        )

    def request_stop(self) -> None:
        """End training after the current epoch."""
        self.stop_reason = self.stop_reason or "callback"

    def restore(self, checkpoint: Checkpoint) -> None:
        """Continue after the checkpoint's last epoch. The model must already have its weights."""
        self.epochs = list(checkpoint.epochs)
        self.notes = dict(checkpoint.notes)
        self.step = len(self.epochs) * self.steps_per_epoch
        self.optimizer.load_state_dict(checkpoint.optimizer_state)

    def fit(self) -> None:
        """Train until the last epoch, or until a callback sets `stop_reason`.

        Raises:
            NonFiniteError: If the loss or a gradient is NaN or infinite.
        """
        try:
            if self.context.is_distributed:
                self.task.prepare_distributed()
            for callback in self.callbacks:
                callback.on_fit_start(self)
            # A run needs one epoch, whenever a callback stops it.
            while len(self.epochs) < (1 if self.stop_reason else self.config.epochs):
                self.epochs.append(self._run_epoch(len(self.epochs) + 1))
                for callback in self.callbacks:
                    callback.on_epoch_end(self)
        except BaseException as error:
            for callback in self.callbacks:
                callback.on_exception(self, error)
            raise
        self.stop_reason = self.stop_reason or "epochs"
        for callback in self.callbacks:
            callback.on_fit_end(self)

    def _run_epoch(self, epoch: int) -> EpochMetrics:
        start_time = time.perf_counter()
        dataset = self.task.dataset
        batches = self._seed_and_shuffle(epoch)
        measurement_interval = math.ceil(len(batches) / _GRADIENT_MEASUREMENTS_PER_EPOCH)
        metric_sums = self.task.create_empty_metric_sums()
        gradient_norms = []
        learning_rates = []

        self.task.start_epoch()
        with keep_slow_layers_in_fp32(self.task.trainable_module):
            for batch_index, batch in enumerate(batches):
                for callback in self.callbacks:
                    callback.on_step_start(self)
                metric_sums += self._accumulate_gradients(batch)
                if batch_index % measurement_interval == 0:
                    gradient_norms.append(_measure_gradient_norms(self.task.trainable_module))
                lr_factor = compute_lr_factor(self.config.schedule, self.step, self.step_count)
                learning_rates.append(self.config.lr * lr_factor)
                self.optimizer.step(learning_rates[-1])  # It also clears the gradients.
                for callback in self.callbacks:
                    callback.on_step_end(self)
                self.step += 1
                trim_heap_periodically()
        self.task.end_epoch()

        labeled_count = len(dataset.epoch_indices) - len(dataset.unlabeled_indices)
        train = self._reduce_metrics(metric_sums, labeled_count)
        validation = self._validate()
        return EpochMetrics(
            epoch=epoch,
            train_loss=train.loss,
            train_accuracy=train.accuracy,
            validation_loss=validation.loss,
            validation_accuracy=validation.accuracy,
            seconds=time.perf_counter() - start_time,
            learning_rate=sum(learning_rates) / len(learning_rates),
            gradient_norms={
                name: sum(norms[name] for norms in gradient_norms) / len(gradient_norms)
                for name in gradient_norms[0]
            },
            supersedes_earlier=self._keeps_last_epoch(),
        )

    def _keeps_last_epoch(self) -> bool:
        """A few validation images rank epochs by chance, and may choose a half-trained one.

        A pretrained backbone, or a network with pseudo-labels, loses little by training to the end.
        """
        config = self.config
        is_fine_tuning = is_backbone(config.model) and not config.freeze
        return (
            len(self.task.dataset.split_indices["validation"]) < _MIN_IMAGES_TO_RANK_EPOCHS
            and (is_fine_tuning or self.task.pseudo_labeler is not None)
            and config.schedule != "constant"
            and not config.patience
        )

    def _seed_and_shuffle(self, epoch: int) -> tuple[Tensor, ...]:
        """Each epoch has its own seed, so a resumed run draws what an uninterrupted one would."""
        seed = self.config.seed
        process_generator = np.random.default_rng([seed, epoch, self.context.rank + 1])
        torch.manual_seed(process_generator.integers(2**63))
        indices = self.task.dataset.epoch_indices
        order = torch.from_numpy(np.random.default_rng([seed, epoch]).permutation(len(indices)))
        # The batches are of nearly equal size: a last one of a few images would upset batch norm.
        return indices[order.to(indices.device)].tensor_split(self.steps_per_epoch)

    def _accumulate_gradients(self, batch: Tensor) -> Tensor:
        """Backpropagate the batch's mean loss in micro-batches, and return the metric sums."""
        world_size = self.context.world_size
        micro_batch_count = math.ceil(len(batch) / world_size / self.task.micro_batch_size)
        micro_batches = self.context.shard(batch).tensor_split(micro_batch_count)
        loss_scale = world_size / len(batch)  # DistributedDataParallel divides by `world_size`.
        metric_sums = self.task.create_empty_metric_sums()
        for number, indices in enumerate(micro_batches, 1):
            with self.task.sync_gradients(enabled=number == micro_batch_count):
                output = self.task.run_training_step(indices, self.progress)
                (output.losses.sum() * loss_scale).backward()
            metric_sums += output.metric_sums
        return metric_sums

    def _validate(self) -> _MeanMetrics:
        indices = self.task.dataset.split_indices["validation"]
        shard = self.context.shard(indices)
        if len(shard):
            metric_sums = self.task.run_validation(shard)
        else:
            metric_sums = self.task.create_empty_metric_sums()
        return self._reduce_metrics(metric_sums, len(indices))

    def _reduce_metrics(self, metric_sums: Tensor, image_count: int) -> _MeanMetrics:
        """The means over `image_count` images, from each process's sums over its own."""
        loss_sum, correct_count = self.context.all_reduce(metric_sums).tolist()
        if not math.isfinite(loss_sum):
            raise NonFiniteError
        return _MeanMetrics(loss_sum / image_count, correct_count / image_count)


def _measure_gradient_norms(module: nn.Module) -> dict[str, float]:
    """The norm for each trained linear or convolutional layer, over its weight and bias."""
    norm_tensors = {}
    for name, layer in module.named_modules():
        if isinstance(layer, (nn.Linear, nn.Conv2d)):
            gradients = [p.grad for p in layer.parameters() if p.grad is not None]
            if gradients:
                norm_tensors[name.removeprefix("body.")] = nn.utils.get_total_norm(gradients)
    norms = torch.stack(list(norm_tensors.values())).tolist()
    if not all(map(math.isfinite, norms)):
        raise NonFiniteError
    return dict(zip(norm_tensors, norms, strict=True))
