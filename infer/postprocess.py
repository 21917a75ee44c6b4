"""From a `BatchOutput` to a `Prediction` for each image."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from numbers import Real
from typing import Any, Literal

import numpy as np

from dnnpipe.errors import InvalidArgumentError
from dnnpipe.infer.prediction import ClassScore, Prediction, create_predictions
from dnnpipe.infer.regions import RegionLayout
from dnnpipe.infer.session import BatchOutput
from dnnpipe.models.metadata import BaseMetadata
from dnnpipe.models.outputs import FEATURE_MAP, FEATURES, LOGITS, OOD_SCORE, FloatArray
from dnnpipe.utils.arguments import validate_positive_integer

MISSING_OOD_SCORE_ADVICE = (
    "the model has no out-of-distribution score. To fit one, export its run or FP32 file with your "
    "images: dnnpipe export SOURCE --data IMAGES --out NEW.onnx"
)

OodThreshold = float | Literal["off"] | None
Explain = Callable[[FloatArray, FloatArray, list[int]], FloatArray]
"""From one image's feature map and logits, and some class indices, to their activation maps."""


@dataclass(frozen=True)
class PredictOptions:
    """What a prediction holds, validated. `Classifier.classify_many` documents the fields."""

    top_k: int = 1
    min_score: float = 0
    features: bool = False
    explain: Explain | None = None
    ood_threshold: OodThreshold = None
    regions: RegionLayout | None = None

    def __post_init__(self) -> None:
        validate_positive_integer(self.top_k, "top_k")
        if not 0 <= self.min_score <= 1:
            raise InvalidArgumentError(
                "min_score",
                f"expected `min_score` from 0 to 1, such as 0.8; got {self.min_score:g}",
            )

    def list_output_names(self, metadata: BaseMetadata) -> list[str]:
        """The outputs that `postprocess` needs besides the probabilities."""
        names = [LOGITS, FEATURE_MAP] if self.explain else []
        if self.features:
            names.append(FEATURES)
        if metadata.ood_threshold is not None:
            names.append(OOD_SCORE)
        return names


def resolve_ood_threshold(metadata: BaseMetadata, ood_threshold: OodThreshold) -> float:
    """The score above which an image is unknown. It is infinite where none is."""
    if ood_threshold is None:
        return math.inf if metadata.ood_threshold is None else metadata.ood_threshold
    if ood_threshold == "off":
        return math.inf
    is_number = isinstance(ood_threshold, Real) and not isinstance(ood_threshold, bool)
    if not is_number or not math.isfinite(ood_threshold):
        raise InvalidArgumentError(
            "ood_threshold",
            f"expected `ood_threshold` to be a number, such as 1.2, or off; got {ood_threshold!r}",
        )
    if metadata.ood_threshold is None:
        raise InvalidArgumentError(
            "ood_threshold",
            f"`ood_threshold` cannot apply: {MISSING_OOD_SCORE_ADVICE}",
        )
    return float(ood_threshold)


def resolve_thresholds(metadata: BaseMetadata, min_score: float) -> FloatArray:
    """The score that each class needs to be selected, or one score for all classes."""
    return np.maximum(np.array(metadata.thresholds or [0], np.float32), min_score)


def postprocess(
    output: BatchOutput, metadata: BaseMetadata, options: PredictOptions, **origins: Iterable[Any]
) -> list[Prediction]:
    """`origins` has a column for `source`, and may have one for `frame` and for `region`."""
    scores = output.probabilities
    top_classes = _select_top_classes(scores, metadata.labels, options.top_k)
    columns: dict[str, Any] = {
        "top": top_classes,
        "probabilities": scores,
        "runtime": output.runtimes,
    }
    if options.min_score:
        columns["unsure"] = [top[0].score < options.min_score for top in top_classes]
    if metadata.thresholds:
        thresholds = resolve_thresholds(metadata, options.min_score)
        columns["matches"] = [_select_matches(row, metadata.labels, thresholds) for row in scores]
    if options.features:
        columns["features"] = output.tensors[FEATURES]
    if OOD_SCORE in output.tensors:
        ood_threshold = resolve_ood_threshold(metadata, options.ood_threshold)
        columns["ood_score"] = output.tensors[OOD_SCORE].ravel().tolist()
        columns["ood"] = [score > ood_threshold for score in columns["ood_score"]]
    if options.explain:
        selections = zip(columns.get("matches", repeat(())), top_classes, strict=False)
        class_indices = [[e.index for e in matches or top[:1]] for matches, top in selections]
        columns["activation_maps"] = map(
            options.explain, output.tensors[FEATURE_MAP], output.tensors[LOGITS], class_indices
        )
    return create_predictions(len(scores), **columns, **origins)


def _select_top_classes(
    scores: FloatArray, labels: Sequence[str], top_k: int
) -> list[tuple[ClassScore, ...]]:
    if top_k == 1:
        indices, top_scores = scores.argmax(1)[None], scores.max(1)[None]
    else:
        indices = np.argsort(-scores.T, 0, kind="stable")[:top_k]
        top_scores = np.take_along_axis(scores.T, indices, 0)
    # No Python runs for each image: that matters where the images are tiny.
    create_entry = partial(tuple.__new__, ClassScore)
    entries_by_rank = [
        map(create_entry, zip(map(labels.__getitem__, classes), classes, values, strict=True))
        for classes, values in zip(indices.tolist(), top_scores.tolist(), strict=True)
    ]
    return list(zip(*entries_by_rank, strict=True))


def _select_matches(
    scores: FloatArray, labels: Sequence[str], thresholds: FloatArray
) -> tuple[ClassScore, ...]:
    indices = sorted(np.flatnonzero(scores >= thresholds).tolist(), key=lambda i: -scores[i])
    return tuple(ClassScore(labels[index], index, float(scores[index])) for index in indices)
