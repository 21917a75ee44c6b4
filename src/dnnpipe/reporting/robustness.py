"""The table of accuracy under corruptions, which the terminal and the HTML report both show."""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

from dnnpipe.metrics.robustness import CorruptionMetrics
from dnnpipe.reporting.tables import Column, format_table

SEVERITY_NAMES = ("mild", "medium", "severe")


def group_by_corruption(
    metrics: Sequence[CorruptionMetrics],
) -> dict[str, list[CorruptionMetrics]]:
    """The severities of each corruption, with the corruption that harms accuracy most first."""
    groups = [
        (name, list(severities)) for name, severities in groupby(metrics, attrgetter("corruption"))
    ]
    return dict(sorted(groups, key=lambda group: sum(severity.accuracy for severity in group[1])))


def format_robustness_table(metrics: Sequence[CorruptionMetrics]) -> str:
    columns = [Column(f"accuracy\n{name}", "right") for name in SEVERITY_NAMES]
    if metrics[0].rejection_rate is not None:
        columns += [Column(f"unknown\n{name}", "right") for name in SEVERITY_NAMES]
    rows = []
    for name, severities in group_by_corruption(metrics).items():
        fractions = [
            *(severity.accuracy for severity in severities),
            *(severity.rejection_rate for severity in severities),
        ]
        rows.append([*(f"{each:.1%}" for each in fractions if each is not None), name])
    return format_table([*columns, Column("corruption")], rows)
