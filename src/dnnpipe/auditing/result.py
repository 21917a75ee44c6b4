"""The result of `audit`."""

import json
from collections import Counter
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal

from dnnpipe.data.failure import Failure
from dnnpipe.utils.display import create_dataframe, format_html_table

IssueKind = Literal[
    "collected", "label", "conflict", "leak", "duplicate", "outlier", "blank", "dark", "blurred"
]
DESCRIPTIONS: dict[IssueKind, str] = {
    "collected": "collected and not yet labeled",
    "label": "the label may be wrong",
    "conflict": "an exact copy has another label",
    "leak": "a near-duplicate, or its group, is in another split",
    "duplicate": "a near-duplicate of another image",
    "outlier": "unlike any other image",
    "blank": "blank",
    "dark": "much darker than its class",
    "blurred": "much more blurred than its class",
}
"""In the order in which the kinds are listed."""


@dataclass(frozen=True, slots=True)
class AuditIssue:
    """One finding about one image.

    Attributes:
        source: The image's path, or its name within the dataset.
        kind: "label", "conflict", "leak", "duplicate", "outlier", "blank", "dark" or "blurred";
            or "collected" for an image that `serve` stored.
        score: From 0 to 1, and comparable within a kind. For "label", it is the probability that
            the label is wrong.
        label: Its label in the dataset. None for a collected image.
        suggested_label: The class that the image suggests, for "label", "conflict" and "collected".
            A multi-label model's classes are joined by "; ".
        split: Its split. None for a collected image.
        other_source: The other image, for "conflict", "leak" and "duplicate".
    """

    source: str
    kind: IssueKind
    score: float
    label: str | None
    suggested_label: str | None = None
    split: str | None = None
    other_source: str | None = None


@dataclass(frozen=True)
class AuditResult:
    """What is likely wrong with a dataset.

    Attributes:
        issues: The findings, by kind, and most likely first within each kind.
        count: The number of images that could be read.
        failures: The images that could not be read.
    """

    issues: list[AuditIssue]
    count: int
    failures: list[Failure]

    @property
    def summary(self) -> str:
        """The number of issues of each kind, as one line."""
        counts = Counter(issue.kind for issue in self.issues)
        parts = [f"{count} {kind}" for kind, count in counts.items()] or ["no issues"]
        if self.failures:
            parts.append(f"{len(self.failures)} unreadable")
        return f"{self.count} images: {', '.join(parts)}"

    def to_json(self) -> str:
        """The document that `dnnpipe audit --format json` prints."""
        return json.dumps(asdict(self), indent=1)

    def to_dataframe(self) -> Any:
        """A pandas DataFrame of `issues`."""
        return create_dataframe(map(asdict, self.issues), [f.name for f in fields(AuditIssue)])

    def _repr_html_(self) -> str:
        rows = [(i.kind, i.score, i.label, i.suggested_label, i.source) for i in self.issues]
        headers = ["kind", "score", "label", "suggested label", "source"]
        return format_html_table(self.summary, headers, rows)
