"""Turning a `Student` into a network: an untrained one to time, or a distilled one."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from dnnpipe.models.config import ModelConfig, is_backbone
from dnnpipe.models.image_classifier import ImageClassifier
from dnnpipe.runs.directory import RunDirectory
from dnnpipe.train.config import TrainOptions
from dnnpipe.train.prediction import get_deployed_model
from dnnpipe.train.pruning import prune_channels
from dnnpipe.train.runner import PreparedRun, Runner
from dnnpipe.utils.logging import suppress_logs
from dnnpipe.workflows.shrink.students import Student, create_timing_config

_PRUNING_IMAGE_COUNT = 256
_PRUNING_BATCH_SIZE = 16


@dataclass(frozen=True)
class StudentTrainer:
    """Each student gets a new directory in `scratch_directory`."""

    teacher: ModelConfig
    common_options: TrainOptions
    runner: Runner
    scratch_directory: Path

    def create_untrained_model(self, student: Student) -> ImageClassifier:
        model = ImageClassifier(create_timing_config(self.teacher, student.options))
        if student.pruned_fraction:
            height, width, channels = model.config.input.shape
            prune_channels(
                model, student.pruned_fraction, [torch.zeros(1, channels, height, width)]
            )
        return model

    def train_student(self, student: Student) -> ImageClassifier:
        """The network is not read back from its run: a pruned one does not fit its config."""
        options = self.common_options.merge(student.options)
        if is_backbone(options.model) and not options.init:
            from dnnpipe.models.timm_backbone import resolve_pretrained_weights

            # Here, because a download must be announced, and training's logs are suppressed.
            resolve_pretrained_weights(options.model, None)
        models = []

        def edit_run(run: PreparedRun) -> None:
            models.append(run.model)
            if student.pruned_fraction:
                _prune_model(run, student.pruned_fraction)

        directory = RunDirectory(Path(tempfile.mkdtemp(dir=self.scratch_directory)))
        with suppress_logs():
            self.runner.start(options, directory, evaluate=False, edit_run=edit_run)
        model = get_deployed_model(models[0]).cpu()
        return model.to(memory_format=torch.contiguous_format)


def _prune_model(run: PreparedRun, fraction: float) -> None:
    indices = run.dataset.fit_indices
    sample = indices[torch.randperm(len(indices))[:_PRUNING_IMAGE_COUNT].tolist()]
    batches = map(run.dataset.get_images, sample.split(_PRUNING_BATCH_SIZE))
    prune_channels(run.model.to(run.dataset.device), fraction, batches)
