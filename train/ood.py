"""Fitting the out-of-distribution detector of a trained network, on its own dataset."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.data.sample import Split
from dnnpipe.models.image_classifier import ImageClassifier
from dnnpipe.models.ood import OodDetector, OodFeatures
from dnnpipe.models.ood_fitting import (
    FAULT_PASS_COUNT,
    TrainImages,
    fit_ood_detector,
    get_max_image_count,
)
from dnnpipe.models.ood_stages import compute_ood_features, find_stage_names
from dnnpipe.train.dataset import TrainingDataset
from dnnpipe.train.prediction import get_eval_batch_size

# The fit reads this fraction of the images that training has read, which bounds its time.
_IMAGES_PER_TRAINED_IMAGE = 0.075
_MIN_SAMPLE_SIZE = 256
_SEED = 0


def fit_model_detector(
    model: ImageClassifier,
    dataset: TrainingDataset,
    pass_count: int,
    *,
    has_trained_features: bool = True,
) -> OodDetector:
    """`model` is on the dataset's device. Training ran it on each image `pass_count` times."""
    stage_names = find_stage_names(model.eval())

    def extract_features(images: ImageArray) -> OodFeatures:
        batches = torch.from_numpy(images).split(get_eval_batch_size(model))
        inputs = (batch.to(dataset.device).permute(0, 3, 1, 2).float() for batch in batches)
        return OodFeatures.concatenate(
            [compute_ood_features(model, stage_names, batch)[1] for batch in inputs]
        )

    count = _get_sample_size(model.config.input.shape, pass_count * len(dataset.epoch_indices))
    indices = _interleave_classes(dataset)[:count]
    samples = dataset.get_samples(indices)
    groups = [
        sample.group or dataset.duplicate_groups[index]
        for index, sample in zip(indices.tolist(), samples, strict=True)
    ]
    pixels = dataset.get_pixels(indices).cpu().numpy()
    return fit_ood_detector(
        stage_names,
        extract_features,
        TrainImages(pixels, [sample.label for sample in samples], groups),
        dataset.get_pixels(_shuffle_split(dataset, "validation")[:count]).cpu().numpy(),
        sum(parameter.numel() for parameter in model.parameters()),
        has_trained_features=has_trained_features,
    )


def count_fitting_passes(
    input_shape: Sequence[int], epoch_size: int, validation_count: int, epoch_count: int
) -> int:
    """About how many images `fit_model_detector` runs the network on."""
    sample_size = _get_sample_size(input_shape, epoch_count * epoch_size)
    return min(sample_size, epoch_size) + min(sample_size, validation_count) + FAULT_PASS_COUNT


def _get_sample_size(input_shape: Sequence[int], trained_image_count: int) -> int:
    budgeted_count = int(_IMAGES_PER_TRAINED_IMAGE * trained_image_count)
    return min(max(budgeted_count, _MIN_SAMPLE_SIZE), get_max_image_count(input_shape))


def _shuffle_split(dataset: TrainingDataset, split: Split) -> Tensor:
    indices = dataset.split_indices[split]
    return indices[np.random.default_rng(_SEED).permutation(len(indices)).tolist()]


def _interleave_classes(dataset: TrainingDataset) -> Tensor:
    """One training image of each class in turn, so that any prefix includes the rare classes."""
    indices = _shuffle_split(dataset, "train")
    counts: Counter[str] = Counter()
    ranks = []
    for sample in dataset.get_samples(indices):
        counts[sample.label] += 1
        ranks.append(counts[sample.label])
    return indices[np.argsort(ranks, kind="stable").tolist()]
