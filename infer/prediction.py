"""A model's prediction for one image."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from itertools import repeat
from typing import Any, NamedTuple

from dnnpipe.infer.regions import Region
from dnnpipe.models.outputs import FloatArray
from dnnpipe.models.runtime import Runtime

UNKNOWN_LABEL = "unknown"
UNSURE_LABEL = "unsure"
NO_LABEL = "none"


class ClassScore(NamedTuple):
    """One class of a prediction.

    Attributes:
        label: The class name.
        index: Its index in the model's labels.
        score: Its probability, from 0 to 1.
    """

    label: str
    index: int  # type: ignore[assignment]  # The name is fixed by the JSON format.
    score: float


@dataclass(frozen=True, slots=True)
class Prediction:
    """A model's prediction for one image, video frame or region.

    Attributes:
        source: The path as given, or `#N` for the input at index N if it is not a path.
        label: The likeliest class; or "unknown" if `ood` is true, or "unsure".
        score: The confidence: the probability of the likeliest class.
        top: The `top_k` likeliest classes, best first.
        probabilities: A score for every class, in the order of the model's labels.
        runtime: Where it was computed.
        frame: Its index in a video, or None for a still image.
        unsure: Whether its score is below `min_score`.
        matches: For a multi-label model, the classes that reach their thresholds, best first.
        activation_maps: With `explain`, a class activation map for each selected class, or for
            the likeliest if none is selected, at the resolution of the feature map.
        features: With `features=True`, the embedding that the classifier layer takes.
        ood: Whether it is out of distribution: unlike the images that the model was trained on.
        ood_score: How unlike them it is. Typical images score 0, and the default threshold is 1.
            None for a model without that score.
        region: With `roi` or `tile`, the part of the image that was classified.
    """

    source: str
    # Fields and not properties, so that `pandas.DataFrame(predictions)` has them.
    label: str = field(init=False)
    score: float = field(init=False)
    top: tuple[ClassScore, ...]
    probabilities: FloatArray = field(repr=False, compare=False)
    runtime: Runtime = field(repr=False)
    frame: int | None = None
    unsure: bool = False
    matches: tuple[ClassScore, ...] | None = None
    activation_maps: FloatArray | None = field(default=None, repr=False, compare=False)
    features: FloatArray | None = field(default=None, repr=False, compare=False)
    ood: bool = False
    ood_score: float | None = field(default=None, compare=False)
    region: Region | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "label", _resolve_label(self.top, self.ood, self.unsure))
        object.__setattr__(self, "score", self.top[0].score)

    @property
    def labels(self) -> tuple[str, ...]:
        """The name of every selected class."""
        return tuple(entry.label for entry in self.selected)

    @property
    def selected(self) -> tuple[ClassScore, ...]:
        """The classes that the image is assigned: none if it is unknown or unsure."""
        if self.ood:
            return ()
        if self.matches is not None:
            return self.matches
        return () if self.unsure else self.top[:1]


def _resolve_label(top: tuple[ClassScore, ...], is_unknown: bool, is_unsure: bool) -> str:
    return UNKNOWN_LABEL if is_unknown else UNSURE_LABEL if is_unsure else top[0].label


_FIELD_DEFAULTS = {each.name: repeat(each.default) for each in fields(Prediction)}


def create_predictions(count: int, **columns: Iterable[object]) -> list[Prediction]:
    """`count` predictions, from a column of values for each field that is not at its default.

    Filling the slots by column avoids the frozen dataclass's constructor, which runs Python for
    each field of each prediction.
    """
    predictions: list[Prediction] = list(map(object.__new__, repeat(Prediction, count)))
    all_columns: dict[str, Any] = _FIELD_DEFAULTS | columns
    top = all_columns["top"]
    all_columns["label"] = map(_resolve_label, top, all_columns["ood"], all_columns["unsure"])
    all_columns["score"] = [entries[0].score for entries in top]
    for name, values in all_columns.items():
        deque(map(getattr(Prediction, name).__set__, predictions, values), maxlen=0)
    return predictions


def disambiguate_label(label: str, class_names: Iterable[str]) -> str:
    """A reserved label such as "unknown", with underscores added until no class has that name."""
    folded_names = set(map(str.casefold, class_names))
    while label in folded_names:
        label += "_"
    return label
