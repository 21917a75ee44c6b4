"""Knowledge distillation: the predictions of the `teacher` run, as soft targets for a student."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from dnnpipe.data.sample import Sample
from dnnpipe.errors import DatasetError, PictureError
from dnnpipe.models.config import ModelConfig
from dnnpipe.models.image_classifier import ImageClassifier
from dnnpipe.train.checkpoint import EarlierRun
from dnnpipe.train.dataset import TrainingDataset
from dnnpipe.train.distributed import DistributedContext
from dnnpipe.train.image_cache import load_cached_images
from dnnpipe.train.losses import SoftTargets
from dnnpipe.train.memory import map_batches
from dnnpipe.train.prediction import get_eval_batch_size, move_to_device
from dnnpipe.utils.logging import logger
from dnnpipe.utils.progress import track_progress

# Both networks' logits are divided by this, so that the unlikely classes carry information too.
_TEMPERATURE = 2
# For a labeled image, the weight of the teacher's prediction. The label has the rest.
_TEACHER_WEIGHT = 0.5


class Teacher:
    """Predicts each image once for all students, unaugmented and at its own input size."""

    def __init__(
        self,
        run: EarlierRun,
        dataset_path: Path,
        scratch_directory: Path,
        context: DistributedContext,
    ):
        self._run = run
        self._dataset_path = dataset_path
        self._scratch_directory = scratch_directory
        self._context = context
        self._cached_names: list[str] = []
        self._cached_logits = torch.empty(0)

    def create_soft_targets(self, dataset: TrainingDataset, student: ModelConfig) -> SoftTargets:
        samples = dataset.get_samples(dataset.fit_indices)
        names = [sample.name for sample in samples]
        if names != self._cached_names:
            self._cached_logits = self._compute_logits(samples)
            self._cached_names = names
        fit_probabilities = self._compute_probabilities(self._cached_logits, student)

        probabilities = fit_probabilities.new_zeros(len(dataset.samples), len(student.labels))
        probabilities[dataset.fit_indices] = fit_probabilities
        soft_weights, label_weights = probabilities.new_zeros(2, len(dataset.samples))
        soft_weights[dataset.unlabeled_indices] = 1
        soft_weights[dataset.split_indices["train"]] = _TEACHER_WEIGHT
        label_weights[dataset.split_indices["train"]] = 1 - _TEACHER_WEIGHT
        return SoftTargets(probabilities, soft_weights, label_weights, _TEMPERATURE)

    def _compute_probabilities(self, logits: Tensor, student: ModelConfig) -> Tensor:
        """Softened probabilities of the student's classes, for the student's head."""
        teacher = self._run.model_config
        index_by_label = {label: index for index, label in enumerate(teacher.labels)}
        logits = logits / (teacher.temperature * _TEMPERATURE)
        logits = logits[:, [index_by_label[label] for label in student.labels]]
        if teacher.head == "softmax":
            return logits.softmax(1)
        if student.head == "sigmoid":
            return logits.sigmoid()
        return functional.logsigmoid(logits).softmax(1)

    @torch.no_grad()
    def _compute_logits(self, samples: list[Sample]) -> Tensor:
        device = self._context.device
        with torch.random.fork_rng([]):
            model = ImageClassifier(self._run.model_config)
        model.body.load_state_dict(self._run.state_dict)
        move_to_device(model.eval(), device)
        logger.info(f"computing the predictions of the teacher, {model.config.architecture}")
        cache, results = load_cached_images(
            samples, model.config.input, self._dataset_path, self._scratch_directory
        )
        for sample, result in zip(samples, results, strict=True):
            if isinstance(result, PictureError):
                raise DatasetError(f"the teacher cannot read {sample.display_name}: {result}")

        def predict_batch(cache_indices: Tensor) -> Tensor:
            pixels = torch.from_numpy(cache[cache_indices.tolist()]).to(device)
            return torch.as_tensor(model(pixels.permute(0, 3, 1, 2).float()))

        def predict_shard(cache_indices: Tensor) -> Tensor:
            batches = cache_indices.split(get_eval_batch_size(model))
            tracked_batches = track_progress(batches, len(batches), "teacher")
            return map_batches(predict_batch, tracked_batches, len(cache_indices))

        return self._context.map_sharded(predict_shard, torch.tensor(results))
