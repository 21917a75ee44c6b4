"""Deciding from the training images whether a horizontal flip keeps their labels.

A linear probe is cross-validated on features of the images. If it gets a class right, but gets
the mirror images of that class wrong, then left and right matter. They may also matter if it
cannot tell two classes apart at all.
"""

import math
from contextlib import ExitStack
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from dnnpipe.models.image_classifier import ImageClassifier
from dnnpipe.train.dataset import TrainingDataset
from dnnpipe.train.prediction import get_eval_batch_size
from dnnpipe.train.targets import TargetEncoding

_TARGET_IMAGE_COUNT = 240
_PREFERRED_IMAGES_PER_CLASS = 12
_MIN_IMAGES_PER_CLASS = 2
_MAX_IMAGE_COUNT = 1200
# Of several probes on each of many classes, one often loses a class by chance. So a finding is
# tested again on this many times as many images.
_CONFIRMATION_SAMPLE_FACTOR = 3
_LAYER_COUNT = 6
_THUMBNAIL_SIDE = 8
_FOLD_COUNT = 6
_RIDGE_PENALTY = 0.1
# A class depends on orientation if flipping costs it this fraction of its images, and that is this
# many standard deviations from chance.
_MIN_LOST_FRACTION = 0.3
_MIN_Z_SCORE = 2
# Below this accuracy on a pair of classes, a probe shows nothing about them. With fewer images in
# each than this, that accuracy is mostly chance.
_MIN_PAIR_ACCURACY = 0.68
_MIN_PAIR_IMAGE_COUNT = 20


class _ProbeScores(NamedTuple):
    """The out-of-fold scores of one linear probe, each N x classes."""

    original: Tensor
    flipped: Tensor


@torch.no_grad()
def find_orientation_dependent_class(
    model: ImageClassifier, dataset: TrainingDataset
) -> str | None:
    """A class whose mirror images may look like another class, to the untrained `model`."""
    indicators = dataset.encoding.to_indicators(dataset.targets.cpu())
    train_indices = dataset.split_indices["train"].cpu()
    indices = _select_indices(train_indices, indicators, sample_factor=1)
    name = _probe_images(model, dataset, indices, indicators[indices])
    more_indices = _select_indices(train_indices, indicators, _CONFIRMATION_SAMPLE_FACTOR)
    if name is None or len(more_indices) <= len(indices):
        return name
    return _probe_images(model, dataset, more_indices, indicators[more_indices])


def _probe_images(
    model: ImageClassifier, dataset: TrainingDataset, indices: Tensor, indicators: Tensor
) -> str | None:
    encoding = dataset.encoding
    model.to(dataset.device).eval()
    original_batches = []
    flipped_batches = []
    for batch in indices.to(dataset.device).split(get_eval_batch_size(model)):
        images = dataset.get_images(batch)
        original_batches.append(_extract_features(model, images))
        flipped_batches.append(_extract_features(model, images.flip(3)))
    probes = []
    for depth in range(len(original_batches[0])):
        original = torch.cat([features[depth] for features in original_batches])
        flipped = torch.cat([features[depth] for features in flipped_batches])
        probes.append(_cross_validate(original, flipped, indicators.double()))

    class_index = _find_class_lost_by_flipping(probes, indicators, encoding)
    if class_index is None and not encoding.is_multi_label:
        class_index = _find_inseparable_class(probes, indicators)
    return None if class_index is None else encoding.class_names[class_index]


def _find_class_lost_by_flipping(
    probes: list[_ProbeScores], indicators: Tensor, encoding: TargetEncoding
) -> int | None:
    for probe in probes:
        original_hits = encoding.predict_indicators(probe.original) & indicators
        flipped_hits = encoding.predict_indicators(probe.flipped) & indicators
        lost_counts = (original_hits & ~flipped_hits).sum(0)
        gained_counts = (flipped_hits & ~original_hits).sum(0)
        net_losses = lost_counts - gained_counts
        is_dependent = net_losses >= _MIN_LOST_FRACTION * indicators.sum(0)
        is_dependent &= net_losses >= _MIN_Z_SCORE * (lost_counts + gained_counts).clamp(1).sqrt()
        if is_dependent.any():
            return int((net_losses * is_dependent).argmax())
    return None


def _find_inseparable_class(probes: list[_ProbeScores], indicators: Tensor) -> int | None:
    """One of a pair of classes that no probe can tell apart."""
    class_indices: list[int] = torch.where(indicators.sum(0) >= _MIN_PAIR_IMAGE_COUNT)[0].tolist()
    for first, second in combinations(class_indices, 2):
        is_member = indicators[:, first] | indicators[:, second]
        is_first = indicators[is_member, first]
        accuracies = []
        for probe in probes:
            margins = probe.original[is_member, first] - probe.original[is_member, second]
            accuracies.append(float(((margins > 0) == is_first).double().mean()))
        if max(accuracies) < _MIN_PAIR_ACCURACY:
            return first
    return None


def _select_indices(train_indices: Tensor, indicators: Tensor, sample_factor: int) -> Tensor:
    """Samples evenly spaced within each class, ordered so that every fold gets some of each."""
    class_count = indicators.shape[1]
    count_per_class = max(_TARGET_IMAGE_COUNT // class_count, _PREFERRED_IMAGES_PER_CLASS)
    count_per_class = min(sample_factor * count_per_class, _MAX_IMAGE_COUNT // class_count)
    count_per_class = max(count_per_class, _MIN_IMAGES_PER_CLASS)
    indices: list[int] = []
    for is_member in indicators[train_indices].T:
        members = train_indices[is_member]
        indices += members[:: max(len(members) // count_per_class, 1)][:count_per_class].tolist()
    return torch.tensor(list(dict.fromkeys(indices))[:_MAX_IMAGE_COUNT])


def _extract_features(model: ImageClassifier, images: Tensor) -> list[Tensor]:
    """A thumbnail, for position; and pooled activations at many depths, for shape.

    A pretrained network has learned to ignore flips, but its early layers cannot.
    """
    features = [functional.adaptive_avg_pool2d(images, _THUMBNAIL_SIDE).flatten(1)]

    def record_output(layer: nn.Module, inputs: object, output: Tensor) -> None:
        if isinstance(layer, nn.Conv2d):
            output = output.movedim(1, -1)
        positions = output.reshape(len(images), -1, output.shape[-1])
        deviations = positions - positions.mean(1, keepdim=True)
        # The third moment tells an edge from its mirror image, where the mean cannot.
        moments = positions.mean(1), deviations.abs().mean(1), deviations.pow(3).mean(1)
        features.append(torch.cat(moments, 1))

    with ExitStack() as hooks:
        for layer in _select_layers(model):
            hooks.enter_context(layer.register_forward_hook(record_output))
        model(images)
    return [feature.cpu().double() for feature in features]


def _select_layers(model: ImageClassifier) -> list[nn.Module]:
    classifier_modules = set(model.get_classifier_modules())
    layers: list[nn.Module] = [
        module
        for module in model.modules()
        if isinstance(module, (nn.Conv2d, nn.Linear)) and module not in classifier_modules
    ]
    # The last one tells similar classes apart, such as cats and dogs.
    return [*layers[: -1 : math.ceil(len(layers) / _LAYER_COUNT)], layers[-1]]


def _cross_validate(original: Tensor, flipped: Tensor, targets: Tensor) -> _ProbeScores:
    """Fit a kernel ridge regression to the `original` features of each set of folds."""
    mean = original.mean(0)
    scale = torch.cat([original, flipped]).std(0).clamp(1e-12) * original.shape[1] ** 0.5
    views = (torch.stack([original, flipped]) - mean) / scale
    kernels = views @ views[0].T
    folds = torch.arange(len(targets)) % _FOLD_COUNT
    scores = torch.empty(2, *targets.shape, dtype=targets.dtype)
    for fold in folds.unique():
        is_test = folds == fold
        is_train = ~is_test
        gram = kernels[0][is_train][:, is_train]
        gram += _RIDGE_PENALTY * torch.eye(len(gram))
        prior = targets.mean(0)
        weights = torch.linalg.solve(gram, targets[is_train] - prior)
        scores[:, is_test] = kernels[:, is_test][:, :, is_train] @ weights + prior
    return _ProbeScores(*scores)
