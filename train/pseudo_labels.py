"""Pseudo-labels for the `unlabeled` images, by label propagation between similar images.

Similarity comes from the features of the network in training and of the `guide`, large pretrained
networks. A small network's own features can only confirm its first predictions.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from dnnpipe.train.dataset import TrainingDataset
from dnnpipe.train.distributed import DistributedContext
from dnnpipe.train.guides import get_guide_features
from dnnpipe.train.losses import NonFiniteError, SoftTargets

# The weight of the trained network's features. The guides' together have a weight of 1.
_MODEL_FEATURE_WEIGHT = 0.6


class PseudoLabeler:
    """Its output depends only on the current weights, so a checkpoint needs no state from it."""

    def __init__(self, dataset: TrainingDataset, guide: str, context: DistributedContext):
        self._dataset = dataset
        self._context = context
        self._guide_features = get_guide_features(guide, dataset, context)

    def create_soft_targets(
        self, extract_model_features: Callable[[Tensor], Tensor]
    ) -> SoftTargets:
        """`extract_model_features` maps sample indices to the trained network's features."""
        # scikit-learn takes a second to import.
        from dnnpipe.train.label_propagation import propagate_labels

        dataset = self._dataset
        model_features = self._context.map_sharded(extract_model_features, dataset.fit_indices)
        if not model_features.isfinite().all():
            raise NonFiniteError
        guide_count = len(self._guide_features)
        blocks = [_center_and_normalize(each) / guide_count**0.5 for each in self._guide_features]
        features = torch.cat(
            [*blocks, _MODEL_FEATURE_WEIGHT * _center_and_normalize(model_features)], dim=1
        )
        train_indices = dataset.split_indices["train"]
        class_count = dataset.encoding.class_count
        pseudo_labels = propagate_labels(
            features.cpu().numpy(), dataset.targets[train_indices].cpu().numpy(), class_count
        )

        unlabeled_probabilities = torch.from_numpy(pseudo_labels.probabilities).to(dataset.device)
        unlabeled_weights = torch.from_numpy(pseudo_labels.weights).to(dataset.device)
        probabilities = unlabeled_probabilities.new_zeros(len(dataset.samples), class_count)
        probabilities[dataset.unlabeled_indices] = unlabeled_probabilities
        soft_weights, label_weights = probabilities.new_zeros(2, len(dataset.samples))
        soft_weights[dataset.unlabeled_indices] = unlabeled_weights
        label_weights[train_indices] = 1
        return SoftTargets(probabilities, soft_weights, label_weights, temperature=1)


def _center_and_normalize(features: Tensor) -> Tensor:
    """Unit vectors around the mean, so that two networks' features have the same scale."""
    unit_vectors = functional.normalize(features.flatten(1))
    return functional.normalize(unit_vectors - unit_vectors.mean(0))
