"""The section of the HTML report on out-of-distribution scores."""

import base64
from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from dnnpipe.metrics.ood import OodRecords, ScoredSample, get_ood_scores
from dnnpipe.reporting.plots import plot_ood_histogram
from dnnpipe.reporting.thumbnails import decode_preview, load_thumbnail, redact_sample_name

_MAX_CARDS_PER_GALLERY = 8


class OodCard(NamedTuple):
    name: str
    ood_score: float
    is_rejected: bool
    thumbnail: str


class OodSection(NamedTuple):
    histogram: str
    """A PNG, in Base64."""
    galleries: dict[str, list[OodCard]]
    """By heading."""


def create_ood_section(records: OodRecords, bit_depth: int | None) -> OodSection:
    def create_cards(scored_samples: Sequence[ScoredSample]) -> list[OodCard]:
        return [
            OodCard(
                redact_sample_name(sample.name),
                ood_score,
                ood_score > records.threshold,
                load_thumbnail(partial(decode_preview, sample.source, bit_depth)),
            )
            for sample, ood_score in scored_samples[:_MAX_CARDS_PER_GALLERY]
        ]

    inliers = sorted(records.inliers, key=attrgetter("ood_score"))
    outliers = sorted(records.outliers, key=attrgetter("ood_score"))
    galleries = {"Images of known classes with the highest scores": create_cards(inliers[::-1])}
    if outliers:
        galleries["Outliers with the lowest scores"] = create_cards(outliers)
    png = plot_ood_histogram(get_ood_scores(inliers), get_ood_scores(outliers), records.threshold)
    return OodSection(base64.b64encode(png).decode(), galleries)
