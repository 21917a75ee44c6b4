"""An `EvaluationResult` as text for the terminal, and its predictions as CSV."""

import csv
import io
from dataclasses import astuple, fields

from dnnpipe.infer.sinks.text import escape_csv_cell
from dnnpipe.metrics.evaluation import EvaluationResult
from dnnpipe.metrics.predictions import ImageResult
from dnnpipe.metrics.statistics import format_interval
from dnnpipe.reporting.headline import format_threshold_advice, list_headline_metrics
from dnnpipe.reporting.robustness import format_robustness_table
from dnnpipe.reporting.tables import Column, format_table
from dnnpipe.utils.logging import escape_unprintable

# With more classes than this, only the largest confusions are listed.
_MAX_MATRIX_CLASSES = 12
_MAX_LISTED_CONFUSIONS = 10


def format_evaluation(result: EvaluationResult) -> str:
    """The per-class table, the confusions, the headline metrics, and a last line of accuracy."""
    if result.multi_label:
        confusions = _format_unsupported_classes(result)
    else:
        confusions = _format_confusions(result)
    sections = [
        _format_class_table(result),
        confusions,
        format_robustness_table(result.robustness) if result.robustness else "",
        _format_headline(result),
        _format_conclusion(result),
    ]
    return "\n\n".join(filter(None, sections))


def render_prediction_table(result: EvaluationResult) -> bytes:
    """A CSV file with a row for each image."""

    def format_cell(value: object) -> str:
        if isinstance(value, str):
            return escape_csv_cell(value)
        if isinstance(value, float):
            return f"{value:.6f}"
        return "" if value is None else str(value).lower()

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(each.name for each in fields(ImageResult))
    writer.writerows(map(format_cell, astuple(image)) for image in result.predictions)
    return text.getvalue().encode()


def _format_class_table(result: EvaluationResult) -> str:
    headers = ["recall", "95% interval", "precision"]
    if result.multi_label:
        headers += ["AP", "threshold"]
    columns = [Column(header, "right") for header in [*headers, "images"]]

    rows = []
    for metrics in result.classes:
        precision = "" if metrics.precision is None else f"{metrics.precision:.1%}"
        cells: list[object] = [
            f"{metrics.recall:.1%}",
            format_interval(metrics.recall_interval),
            precision,
        ]
        if result.multi_label:
            cells += [f"{metrics.average_precision:.3f}", metrics.threshold or ""]
        rows.append([*cells, metrics.count, metrics.label])
    return format_table([*columns, Column("class")], rows)


def _format_unsupported_classes(result: EvaluationResult) -> str:
    """The false positives of classes that have no images, and so no row in the class table."""
    supported_labels = {metrics.label for metrics in result.classes}
    return "\n".join(
        f"{escape_unprintable(cell.label)} has no images, but was predicted {cell.count} time(s)"
        for cell in result.confusion
        if cell.label not in supported_labels
    )


def _format_confusions(result: EvaluationResult) -> str:
    true_labels = [metrics.label for metrics in result.classes]
    predicted_labels = [cell.answer for cell in result.confusion]
    labels = list(dict.fromkeys([*true_labels, *predicted_labels]))
    if len(labels) > _MAX_MATRIX_CLASSES:
        return _format_largest_confusions(result)
    return _format_confusion_matrix(result, labels)


def _format_confusion_matrix(result: EvaluationResult, labels: list[str]) -> str:
    counts = {(cell.label, cell.answer): cell.count for cell in result.confusion}
    columns = [Column(str(number), "right") for number in range(1, len(labels) + 1)]
    rows = []
    for number, true_label in enumerate(labels, 1):
        cells = [counts.get((true_label, predicted_label), ".") for predicted_label in labels]
        rows.append([*cells, f"{number} {true_label}"])
    return format_table([*columns, Column("columns: predicted class; rows: true class")], rows)


def _format_largest_confusions(result: EvaluationResult) -> str:
    errors = [cell for cell in result.confusion if cell.label != cell.answer]
    if not errors:
        return ""
    errors.sort(key=lambda cell: -cell.count)
    return format_table(
        [Column("images", "right"), Column("true class"), Column("predicted class")],
        [(cell.count, cell.label, cell.answer) for cell in errors[:_MAX_LISTED_CONFUSIONS]],
    )


def _format_headline(result: EvaluationResult) -> str:
    metrics = list_headline_metrics(result)
    return "\n".join(f"{metric.value:>8}  {metric.name} ({metric.note})" for metric in metrics)


def _format_conclusion(result: EvaluationResult) -> str:
    accuracy_line = escape_unprintable(
        f"accuracy {result.accuracy:.2%} on {result.count} images (split: {result.split}), "
        f"on {result.runtime}"
    )
    advice = format_threshold_advice(result)
    return f"{advice}\n{accuracy_line}" if advice else accuracy_line
