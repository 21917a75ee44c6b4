"""The self-contained HTML report of an evaluation or of a training run."""

import base64
from collections.abc import Callable
from typing import NamedTuple

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.metrics.evaluation import EvaluationResult
from dnnpipe.metrics.evaluator import index_class_names
from dnnpipe.metrics.records import PredictionRecords
from dnnpipe.reporting.gallery import Gallery
from dnnpipe.reporting.headline import format_threshold_advice, list_headline_metrics
from dnnpipe.reporting.ood_section import create_ood_section
from dnnpipe.reporting.plots import plot_coverage_curve, plot_reliability_diagram
from dnnpipe.reporting.rendering import render_html
from dnnpipe.reporting.robustness import SEVERITY_NAMES, group_by_corruption
from dnnpipe.reporting.thumbnails import redact_sample_name
from dnnpipe.runs.history import TrainingResult
from dnnpipe.utils.logging import escape_unprintable

_MAX_TABLE_CLASSES = 5000
_SCORE_DECIMALS = 3
_CURVE_DECIMALS = 4


class _Card(NamedTuple):
    """A record as report.js receives it. A JSON array is much smaller than an object."""

    sample_index: int
    name: str
    row: int
    column: int
    score: float


def render_report(
    title: str,
    result: EvaluationResult,
    records: PredictionRecords,
    load_image: Callable[[int], ImageArray],
    training: tuple[TrainingResult, bytes] | None = None,
    bit_depth: int | None = None,
) -> bytes:
    """Render the report as one UTF-8 HTML file.

    Args:
        title: The page's heading.
        result: The metrics.
        records: The records that `result` was computed from.
        load_image: From an index into `records.samples` to that image's pixels. Threads call it.
        training: For a training run, its history and the PNG of its curves.
        bit_depth: The model's, with which the images that have the extreme scores are decoded.
    """
    gallery = Gallery.from_records(records)
    coverage_curve = records.compute_coverage_curve()
    plots = {
        "reliability": plot_reliability_diagram(records.compute_reliability()),
        "coverage": plot_coverage_curve(coverage_curve, multi_label=result.multi_label),
    }
    run = None
    if training:
        run, plots["training"] = training

    row_names = list(map(escape_unprintable, records.class_names))
    column_names = list(map(escape_unprintable, records.column_names))
    class_to_row = index_class_names(records.class_names)
    worst_classes = sorted(result.classes, key=lambda metrics: metrics.recall)[:_MAX_TABLE_CLASSES]
    script_data = {
        "isMultiLabel": result.multi_label,
        "rowNames": row_names,
        "columnNames": None if column_names == row_names else column_names,
        "topErrors": _create_cards(records, gallery.top_errors),
        "cells": {
            f"{row},{column}": _create_cards(records, indices)
            for (row, column), indices in gallery.cell_records.items()
        },
        "thumbnails": gallery.encode_thumbnails(records, load_image),
        "curve": {
            name: values.round(_CURVE_DECIMALS).tolist()
            for name, values in coverage_curve._asdict().items()
        },
    }
    return render_html(
        "report.html",
        title=escape_unprintable(title),
        result=result,
        headline_metrics=list_headline_metrics(result),
        threshold_advice=format_threshold_advice(result),
        gallery=gallery,
        row_names=row_names,
        column_names=column_names,
        row_totals={class_to_row[metrics.label]: metrics.count for metrics in result.classes},
        class_rows=[(class_to_row[metrics.label], metrics) for metrics in worst_classes],
        plots={name: base64.b64encode(png).decode() for name, png in plots.items()},
        ood=create_ood_section(records.ood, bit_depth) if records.ood else None,
        robustness=group_by_corruption(result.robustness or []),
        severity_names=SEVERITY_NAMES,
        run=run,
        script_data=script_data,
    )


def _create_cards(records: PredictionRecords, record_indices: list[int]) -> list[_Card]:
    cards = []
    for index in record_indices:
        sample_index = int(records.sample_indices[index])
        name = redact_sample_name(records.samples[sample_index].name)
        score = round(float(records.scores[index]), _SCORE_DECIMALS)
        row = int(records.rows[index])
        cards.append(_Card(sample_index, name, row, int(records.columns[index]), score))
    return cards
