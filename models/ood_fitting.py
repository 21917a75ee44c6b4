"""Fitting an out-of-distribution detector to a network's features. Needs no torch, or outliers."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.models import camera_effects
from dnnpipe.models.metadata import OOD_REJECTION_RATE, OOD_THRESHOLD
from dnnpipe.models.ood import (
    Combiner,
    Gaussian,
    OodDetector,
    OodFeatures,
    SignalModel,
    normalize_rows,
)
from dnnpipe.models.outputs import FloatArray

_MAX_IMAGE_COUNT = 4096
_MAX_IMAGE_BYTES = 2**28
_MIN_IMAGE_LIMIT = 64
_FOLD_COUNT = 8

_SEED = 0
# One dataset often comes from one camera and encoder. The detector must not learn those, so this
# fraction of the training images is augmented.
_AUGMENTED_FRACTION = 1 / 3
# Each camera fault is simulated on this many of the training images.
_FAULT_IMAGE_COUNT = 20

_MAX_EMBEDDING_RANK = 128
_MAX_STAGE_RANK = 256
# The components of each Gaussian are at most this fraction of the network's weights.
_MAX_WEIGHT_FRACTION = 0.04
_MIN_RANK_LIMIT = 16
# With a component for each group of near-duplicates, each group's features could be recovered.
_MIN_GROUPS_PER_COMPONENT = 2
# The fraction of the mean variance that is added to every eigenvalue.
_SHRINKAGE = 0.002
_NORM_OFFSET = 1e-3
_CONTRAST_NORM_OFFSET = 1.0
_MIN_NORM = 1e-2
_MIN_VARIANCE = 1e-10
# No input can give a larger squared distance, so none overflows in FP16.
_MAX_DISTANCE = 16_000
_MIN_SIGNAL_SPREAD = 0.05
_SPREAD_QUANTILES = (0.01, 0.99)
# A spread from n images is multiplied by 1 + this / n, as an underestimate rejects many images.
_SPREAD_UNCERTAINTY = 3


class _Term(NamedTuple):
    """A standardized signal z adds `weight * max(z - start, 0)` to the score."""

    weight: float
    start: float


# The distances always count. A fault counts only past `start`, so that its variance among
# familiar images does not raise the threshold.
_DISTANCE_TERM = _Term(weight=1, start=-6)
_FAULT_TERMS: dict[Callable[[ImageArray, np.random.Generator], ImageArray], _Term] = {
    camera_effects.blank_image: _Term(weight=2, start=3.5),
    camera_effects.defocus_image: _Term(weight=2, start=3.5),
    camera_effects.overexpose_image: _Term(weight=2, start=3.5),
    camera_effects.add_glare: _Term(weight=2, start=3.5),
    # A photo from a sharper camera moves a little in the same direction.
    camera_effects.add_noise: _Term(weight=2, start=5),
}
FAULT_PASS_COUNT = _FAULT_IMAGE_COUNT * len(_FAULT_TERMS)
# One for each column of `SignalModel.compute_signals`.
_TERMS = (_DISTANCE_TERM, _DISTANCE_TERM, *_FAULT_TERMS.values())
# The threshold's distance from the median, in standard deviations of the embedding's signal. The
# maximum applies to each image, so that one blank image among few cannot set the threshold.
_MIN_MARGIN = 2.5
_MAX_MARGIN = 5
_MIN_CLASS_ACCEPTANCE_RATE = 0.75
_MIN_CLASS_IMAGE_COUNT = 5
# So that no engine rounds an image that sets the threshold to above it.
_ROUNDING_ALLOWANCE = 1.001

ExtractFeatures = Callable[[ImageArray], OodFeatures]
"""From preprocessed images, N x H x W x C, to their features."""


class _RankLimit(NamedTuple):
    weight_count: int
    group_count: int

    def get_max_rank(self, feature_count: int) -> int:
        max_rank_for_size = int(_MAX_WEIGHT_FRACTION * self.weight_count / feature_count)
        max_rank_for_privacy = self.group_count // _MIN_GROUPS_PER_COMPONENT
        return min(max(max_rank_for_size, _MIN_RANK_LIMIT), max_rank_for_privacy)


class TrainImages(NamedTuple):
    """The images to fit on, in no order. The network may have been trained on them.

    Attributes:
        pixels: N x H x W x C, with N of at least 2.
        labels: Each one's class, or any one value for all.
        groups: For each, a value that its near-duplicates share.
    """

    pixels: ImageArray
    labels: Sequence[str]
    groups: Sequence[Hashable]


def get_max_image_count(shape: Sequence[int]) -> int:
    """How many images of this shape are worth loading, to fit on or to hold out."""
    return min(max(_MAX_IMAGE_BYTES // math.prod(shape), _MIN_IMAGE_LIMIT), _MAX_IMAGE_COUNT)


def fit_ood_detector(
    stage_names: Sequence[str],
    extract_features: ExtractFeatures,
    train_images: TrainImages,
    held_out_images: ImageArray,
    weight_count: int,
    *,
    has_trained_features: bool = True,
) -> OodDetector:
    """Fit the Gaussians on `train_images`, and set the threshold by `held_out_images`.

    Args:
        stage_names: Recorded in the result.
        extract_features: Runs the network.
        train_images: They give the Gaussians, and the shape of the scores' tail.
        held_out_images: At least one image that the network was not trained on.
        weight_count: The network's size, which limits the detector's.
        has_trained_features: Whether the layers that give the features may have been trained on
            `train_images`. If not, those help a few `held_out_images` to set the threshold.
    """
    generator = np.random.default_rng(_SEED)
    pixels = train_images.pixels.copy()
    augmented_rows = generator.permutation(len(pixels))[: int(_AUGMENTED_FRACTION * len(pixels))]
    for row in augmented_rows:
        pixels[row] = camera_effects.augment_image(pixels[row], generator)
    train = extract_features(pixels)
    originals = train.select_rows(slice(_FAULT_IMAGE_COUNT))
    faults = [
        extract_features(
            np.array([apply_fault(image, generator) for image in pixels[:_FAULT_IMAGE_COUNT]])
        )
        for apply_fault in _FAULT_TERMS
    ]

    rank_limit = _RankLimit(weight_count, len(set(train_images.groups)))

    def fit_signal_model(features: OodFeatures) -> SignalModel:
        return _fit_signal_model(features, originals, faults, rank_limit)

    signal_model = fit_signal_model(train)
    held_out_signals = signal_model.compute_signals(extract_features(held_out_images))
    out_of_fold_signals = _compute_out_of_fold_signals(train, train_images.groups, fit_signal_model)
    combiner = _fit_combiner(
        held_out_signals,
        np.delete(out_of_fold_signals, augmented_rows, 0),
        np.delete(train_images.labels, augmented_rows),
        has_trained_features=has_trained_features,
    )
    return OodDetector(tuple(stage_names), signal_model, combiner)


def estimate_threshold(scores: FloatArray) -> float:
    """The score that `OOD_REJECTION_RATE` of new images exceed, on average over samples."""
    count = len(scores)
    if (count + 1) * OOD_REJECTION_RATE >= 1:
        return float(np.quantile(scores, 1 - OOD_REJECTION_RATE, method="weibull"))
    # That lies beyond the highest score. This is the prediction bound for an exponential tail
    # that is fitted to the upper half.
    tail_count = count // 2
    tail_start, *tail = np.sort(scores)[-tail_count - 1 :]
    tail_probability = (tail_count + 1) / (count + 1)
    factor = (tail_probability / OOD_REJECTION_RATE) ** (1 / tail_count) - 1
    return float(tail_start + factor * np.sum(tail - tail_start))


def _fit_signal_model(
    features: OodFeatures,
    originals: OodFeatures,
    faults: Sequence[OodFeatures],
    rank_limit: _RankLimit,
) -> SignalModel:
    """Each of `faults` has the same images as `originals`."""
    stage_offsets = [_CONTRAST_NORM_OFFSET] + [_NORM_OFFSET] * (len(features.stages) - 1)
    stages = _fit_gaussian(features.stages, stage_offsets, _MAX_STAGE_RANK, rank_limit)
    embedding = _fit_gaussian([features.embedding], [_NORM_OFFSET], _MAX_EMBEDDING_RANK, rank_limit)
    # The shift of the mean in whitened space is Fisher's linear discriminant.
    original_mean = stages.whiten(originals.stages).mean(0)
    shifts = np.array([stages.whiten(fault.stages).mean(0) - original_mean for fault in faults])
    return SignalModel(embedding, stages, normalize_rows(shifts, _MIN_VARIANCE))


def _fit_gaussian(
    blocks: Sequence[FloatArray],
    norm_offsets: Sequence[float],
    max_rank: int,
    rank_limit: _RankLimit,
) -> Gaussian:
    norms = [max(np.linalg.norm(block, axis=1).mean(), _MIN_NORM) for block in blocks]
    scales = 1 / np.array(norms, np.float32)
    normalized_blocks = [
        normalize_rows(block * scale, offset)
        for block, scale, offset in zip(blocks, scales, norm_offsets, strict=True)
    ]
    variances = np.array([block.var(0).mean() for block in normalized_blocks])
    # A block that hardly varies, such as the mean of one channel, must not outweigh the others.
    weights = 1 / np.sqrt(variances + _SHRINKAGE * variances.max() + _MIN_VARIANCE)
    # Two points in the unit ball are at most 2 apart.
    weights *= math.sqrt(_MAX_DISTANCE) / (2 * np.linalg.norm(weights))
    rows = np.hstack([w * block for w, block in zip(weights, normalized_blocks, strict=True)])

    mean = rows.mean(0)
    components = _fit_components(rows - mean, min(max_rank, rank_limit.get_max_rank(len(mean))))
    widths = [block.shape[1] for block in blocks]
    arrays = (widths, scales, norm_offsets, weights, mean, components)
    return Gaussian(*(np.ascontiguousarray(array, np.float32) for array in arrays))


def _fit_components(centered_rows: FloatArray, max_rank: int) -> FloatArray:
    """Probabilistic PCA: past the components, every direction has the same variance."""
    row_count, width = centered_rows.shape
    rank = max(min(max_rank, row_count // _MIN_GROUPS_PER_COMPONENT, width - 1), 1)
    rows = centered_rows.astype(np.float64) / math.sqrt(row_count)
    # The smaller of the covariance and the Gram matrix has the same eigenvalues as the other.
    is_wide = width > row_count
    eigenvalues, eigenvectors = np.linalg.eigh(rows @ rows.T if is_wide else rows.T @ rows)
    eigenvalues = eigenvalues[::-1].clip(0)
    directions = eigenvectors[:, ::-1][:, :rank]
    if is_wide:
        directions = rows.T @ directions / np.sqrt(eigenvalues[:rank] + _MIN_VARIANCE)

    ridge = _SHRINKAGE * eigenvalues.sum() / width + _MIN_VARIANCE
    residual_variance = eigenvalues[rank:].sum() / max(width - rank, 1) + ridge
    gains = np.sqrt(residual_variance / (eigenvalues[:rank] + ridge)).clip(max=1)
    components: FloatArray = directions * np.sqrt(1 - gains)
    return components


def _compute_out_of_fold_signals(
    features: OodFeatures,
    groups: Sequence[Hashable],
    fit_signal_model: Callable[[OodFeatures], SignalModel],
) -> FloatArray:
    """Each image's signals from a model that was fitted without its group."""
    group_numbers = {group: number for number, group in enumerate(dict.fromkeys(groups))}
    numbers = [group_numbers[group] for group in groups]
    folds = np.array(numbers if len(group_numbers) > 1 else range(len(groups))) % _FOLD_COUNT
    signals = np.empty((len(folds), len(_TERMS)), np.float32)
    for fold in np.unique(folds):
        is_in_fold = folds == fold
        signal_model = fit_signal_model(features.select_rows(~is_in_fold))
        signals[is_in_fold] = signal_model.compute_signals(features.select_rows(is_in_fold))
    return signals


def _fit_combiner(
    held_out_signals: FloatArray,
    out_of_fold_signals: FloatArray,
    labels: NDArray[np.str_],
    *,
    has_trained_features: bool,
) -> Combiner:
    """The training images supply the shape of the tail, which a small held-out set does not show.

    They cannot supply its position if the features were trained on them.
    """
    if has_trained_features:
        medians = np.median(held_out_signals, 0)
        shifted_signals = out_of_fold_signals - np.median(out_of_fold_signals, 0) + medians
        signals = np.concatenate([held_out_signals, shifted_signals])
    else:
        signals = np.concatenate([held_out_signals, out_of_fold_signals])
        medians = np.median(signals, 0)
    spreads = signals.clip(*np.quantile(signals, _SPREAD_QUANTILES, 0)).std(0)
    spreads *= 1 + _SPREAD_UNCERTAINTY / len(signals)
    combiner = _create_combiner(medians, np.maximum(spreads, _MIN_SIGNAL_SPREAD))

    scores = combiner.compute_scores(signals).ravel()
    median_score = float(np.median(scores))
    margins = scores - median_score
    held_out_count = len(held_out_signals)
    margin = max(estimate_threshold(margins.clip(max=_MAX_MARGIN)), _MIN_MARGIN)
    margin *= 1 + 1 / held_out_count  # The fewer images show the position, the less certain it is.
    # One held-out image may be an outlier itself, however few there are.
    rejected_count = max(int(OOD_REJECTION_RATE * held_out_count), 1)
    accepted_margins = np.sort(margins[:held_out_count])[:-rejected_count]
    held_out_margin = _ROUNDING_ALLOWANCE * float(accepted_margins.max(initial=0))
    class_margin = _compute_class_margin(margins[held_out_count:], labels)
    scale = OOD_THRESHOLD / max(margin, held_out_margin, class_margin)
    return combiner._replace(
        output_weights=np.float32(scale) * combiner.output_weights,
        output_bias=np.array([-scale * median_score], np.float32),
    )


def _compute_class_margin(margins: FloatArray, labels: NDArray[np.str_]) -> float:
    """The margin that accepts most of every class. A rare class could be all of the 2%."""
    names, counts = np.unique(labels, return_counts=True)
    quantiles = (
        float(np.quantile(margins[labels == name], _MIN_CLASS_ACCEPTANCE_RATE))
        for name in names[counts >= _MIN_CLASS_IMAGE_COUNT]
    )
    return max(quantiles, default=0)


def _create_combiner(centers: FloatArray, spreads: FloatArray) -> Combiner:
    weights, starts = np.array(_TERMS).T
    arrays = (np.diag(1 / spreads), -centers / spreads - starts, [weights], [0])
    return Combiner(*(np.array(array, np.float32) for array in arrays))
