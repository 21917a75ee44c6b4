"""`minutes`: choosing the input size and the number of epochs that fit in a time budget."""

import math
import time
from dataclasses import dataclass, replace

from dnnpipe.errors import InvalidArgumentError
from dnnpipe.models.config import ModelConfig
from dnnpipe.models.image_classifier import ImageClassifier
from dnnpipe.train.architectures import Size
from dnnpipe.train.config import TrainConfig, TrainOptions
from dnnpipe.train.dataset import TrainingDataset, count_labeled_repeats
from dnnpipe.train.defaults import resolve_config
from dnnpipe.train.guides import list_guide_names
from dnnpipe.train.inputs import TrainingInputs
from dnnpipe.train.model_plan import ModelPlan
from dnnpipe.train.ood import count_fitting_passes
from dnnpipe.train.speed import NetworkCost, measure_decoding_seconds, measure_network_cost
from dnnpipe.train.tasks import can_use_bf16
from dnnpipe.utils.logging import logger, suppress_logs

# A smaller input is better than fewer epochs than this.
_PREFERRED_MIN_EPOCHS = 4
# Beyond this multiple of the default number of epochs, a network only overfits.
_MAX_EPOCH_MULTIPLIER = 4
# The images of the flip probe and of one batch norm update, as passes of inference.
_FLIP_PROBE_PASSES = 480
_BATCH_NORM_PASSES = 128
# A guide or a teacher is taken to be this many times as slow as the trained network.
_LARGE_NETWORK_COST = 8
# For the export check, and for the checkpoint, the plots and the report.
_SETUP_SECONDS = 5
_FINISHING_SECONDS = 5


@dataclass(frozen=True)
class _Workload:
    """The work of a run, in images, and its speed."""

    config: TrainConfig
    cost: NetworkCost
    input_shape: tuple[int, int, int]
    epoch_size: int
    validation_count: int
    test_count: int
    process_count: int

    def estimate_seconds(self, epoch_count: int) -> float:
        """From the first epoch to the finished run."""
        if self.config.freeze:
            epoch_count = 1
        epoch_passes = self.validation_count + _BATCH_NORM_PASSES
        if self.config.unlabeled and not self.config.teacher:  # For the pseudo-labels.
            epoch_passes += self.epoch_size
        passes = epoch_count * epoch_passes + self.validation_count + self.test_count
        passes += count_fitting_passes(
            self.input_shape, self.epoch_size, self.validation_count, epoch_count
        )
        training_seconds = epoch_count * self.epoch_size * self.cost.training / self.process_count
        return training_seconds + passes * self.cost.inference + _FINISHING_SECONDS

    def estimate_setup_seconds(self) -> float:
        """From the decoded images to the first epoch."""
        passes = min(_FLIP_PROBE_PASSES, 2 * self.epoch_size) if self.config.flip else 0
        if self.config.freeze:
            passes += self.epoch_size
        large_network_count = bool(self.config.teacher) + len(list_guide_names(self.config.guide))
        passes += large_network_count * self.epoch_size * _LARGE_NETWORK_COST
        return passes * self.cost.inference + _SETUP_SECONDS

    def count_epochs(self, seconds: float) -> int:
        """The most that fit in `seconds`, which may be 0."""
        if self.config.freeze:  # Its epochs take no time to speak of.
            return self.config.epochs if self.estimate_seconds(1) <= seconds else 0
        max_count = self.config.epochs * _MAX_EPOCH_MULTIPLIER
        return sum(self.estimate_seconds(count) <= seconds for count in range(1, max_count + 1))


class TimeBudget:
    """The time left for one run, counted from the creation of this object."""

    _workload: _Workload

    def __init__(self, minutes: float, inputs: TrainingInputs):
        self._minutes = minutes
        self._deadline = time.monotonic() + 60 * minutes
        self._inputs = inputs

    def fit_plan(self, plan: ModelPlan, *, has_fixed_size: bool) -> ModelPlan:
        """The plan with its final size and an estimate of `epochs`, in place of `minutes`."""
        sizes = [(plan.resize_config.width, plan.resize_config.height)]
        if not has_fixed_size:
            sizes += plan.architecture.list_smaller_sizes(sizes[0])
        return self._inputs.context.run_on_primary(lambda: self._choose_plan(plan, sizes))

    def fit_epochs(self, dataset: TrainingDataset) -> int:
        """The final number of epochs, for the time that is left just before the first."""

        def count_epochs() -> int:
            workload = replace(
                self._workload,
                epoch_size=len(dataset.epoch_indices),
                validation_count=len(dataset.split_indices["validation"]),
            )
            epoch_count = workload.count_epochs(self._deadline - time.monotonic())
            if not epoch_count:
                logger.warning("the setup has left too little time, so `minutes` will be exceeded")
            return max(epoch_count, 1)

        return self._inputs.context.run_on_primary(count_epochs)

    def _choose_plan(self, plan: ModelPlan, sizes: list[Size]) -> ModelPlan:
        samples = [sample for split in self._inputs.source.splits.values() for sample in split]
        with suppress_logs():  # They are listed again with the dataset.
            unlabeled_samples = self._inputs.list_unlabeled_samples(plan.options)
        samples += unlabeled_samples
        decoding_seconds = measure_decoding_seconds(samples, plan.resize_config)

        def count_epochs(workload: _Workload) -> int:
            setup_seconds = decoding_seconds + workload.estimate_setup_seconds()
            return workload.count_epochs(self._deadline - time.monotonic() - setup_seconds)

        # A measurement takes seconds, so the sizes are compared by their areas.
        largest = self._measure_workload(plan, len(unlabeled_samples))
        for size in sizes:
            area_ratio = math.prod(size) / math.prod(sizes[0])
            cost = NetworkCost(*(seconds * area_ratio for seconds in largest.cost))
            epoch_count = count_epochs(replace(largest, cost=cost))
            if epoch_count >= min(_PREFERRED_MIN_EPOCHS, largest.config.epochs):
                break
        self._workload = largest
        if size != sizes[0]:
            plan = plan.resize_input(size)
            self._workload = self._measure_workload(plan, len(unlabeled_samples))

        if not (epoch_count := count_epochs(self._workload)):
            seconds = 60 * self._minutes - (self._deadline - time.monotonic()) + decoding_seconds
            seconds += self._workload.estimate_setup_seconds() + self._workload.estimate_seconds(1)
            raise InvalidArgumentError(
                "minutes",
                f"`minutes={self._minutes:g}` is too short: one epoch of {plan.architecture.name} "
                f"at {plan.options.size} takes about {math.ceil(seconds / 6) / 10:g} minutes on "
                f"this machine, with decoding and evaluation",
            )
        return replace(
            plan, options=plan.options.merge(TrainOptions(epochs=epoch_count, minutes=None))
        )

    def _measure_workload(self, plan: ModelPlan, unlabeled_count: int) -> _Workload:
        source = self._inputs.source
        context = self._inputs.context
        channels = plan.resize_config.channels
        model_config = ModelConfig(
            architecture=plan.architecture.name,
            labels=source.encoding.class_names,
            input=plan.resize_config,
            mean=(128,) * channels,
            std=(64,) * channels,
            activation=plan.options.activation,
            bias=plan.options.bias,
        )
        model = ImageClassifier(model_config)
        validation_count = len(source.splits.get("validation", ()))
        epoch_size = source.train_image_count
        if not validation_count:
            validation_count = int(epoch_size * plan.options.validation)
            epoch_size -= validation_count
        epoch_size = (
            epoch_size * count_labeled_repeats(epoch_size, unlabeled_count) + unlabeled_count
        )
        config = resolve_config(
            plan.options, plan.architecture, model, epoch_size, source.statistics, context
        )
        cost = measure_network_cost(
            model,
            config,
            context.device,
            local_batch_size=epoch_size // config.count_batches(epoch_size) // context.world_size,
            uses_bf16=can_use_bf16(plan.architecture, config, context.device),
        )
        return _Workload(
            config,
            cost,
            plan.resize_config.shape,
            epoch_size,
            validation_count,
            test_count=len(source.splits.get("test", ())) or validation_count,
            process_count=context.world_size,
        )
