"""The headline metrics and threshold advice, which the terminal and the HTML report both show."""

from statistics import fmean
from typing import NamedTuple

from dnnpipe.metrics.evaluation import EvaluationResult
from dnnpipe.metrics.statistics import Interval

# With no more classes than this, the top-5 accuracy says nothing.
_TOP_K = 5


class HeadlineMetric(NamedTuple):
    name: str
    value: str
    note: str


def list_headline_metrics(result: EvaluationResult) -> list[HeadlineMetric]:
    metrics = []

    def add_metric(name: str, value: str, note: str) -> None:
        metrics.append(HeadlineMetric(name, value, note))

    if result.mean_average_precision is not None:
        add_metric(
            "mean average precision",
            f"{result.mean_average_precision:.3f}",
            "over the classes; 1 is perfect",
        )
    add_metric(
        "exact match accuracy" if result.multi_label else "top-1 accuracy",
        f"{result.accuracy:.1%}",
        _format_interval(result.accuracy_interval),
    )
    if result.top5_interval and len(result.classes) > _TOP_K:
        add_metric(
            "top-5 accuracy", f"{result.top5_accuracy:.1%}", _format_interval(result.top5_interval)
        )
    add_metric("balanced accuracy", f"{result.balanced_accuracy:.1%}", "classes weighted equally")
    add_metric(
        "calibration error", f"{result.calibration_error:.3f}", "mean gap of score and accuracy"
    )
    if result.robustness:
        add_metric(
            "corrupted accuracy",
            f"{fmean(each.accuracy for each in result.robustness):.1%}",
            "mean over corruptions and severities",
        )
    if ood := result.ood:
        add_metric(
            "rejected as unknown",
            f"{ood.rejection_rate:.1%}",
            _format_interval(ood.rejection_interval),
        )
        if ood.detection_interval:
            add_metric(
                "outliers rejected",
                f"{ood.detection_rate:.1%}",
                f"of {ood.outlier_count:,}; {_format_interval(ood.detection_interval)}",
            )
            add_metric("outlier AUROC", f"{ood.auroc:.3f}", "1 is perfect, and 0.5 is chance")
    if result.pictures_per_second:
        add_metric(
            "images per second", f"{result.pictures_per_second:,.0f}", "from files to labels"
        )
    return metrics


def format_threshold_advice(result: EvaluationResult) -> str | None:
    """Which confidence threshold to use. None for a multi-label model, which has its own."""
    if result.multi_label:
        return None
    suggestion = result.suggestion
    min_precision = f"{100 * result.min_precision:g}%"
    if suggestion is None:
        return f"No confidence threshold makes {min_precision} of these predictions correct."
    if suggestion.coverage == 1:
        return (
            f"At least {min_precision} of the predictions are correct with no confidence threshold."
        )
    if suggestion.coverage * result.count * (1 - result.min_precision) < 1:
        return f"Too few images to choose a confidence threshold for {min_precision} precision."
    return (
        f"For {min_precision} of the predictions to be correct, set a confidence threshold: "
        f"dnnpipe classify MODEL IMAGES --min-score {suggestion.min_score:g}. "
        f"It accepts {suggestion.coverage:.1%} of these images, and {suggestion.precision:.1%} of "
        f"those are correct ({_format_interval(suggestion.precision_interval)})."
    )


def _format_interval(interval: Interval) -> str:
    lower, upper = interval
    return f"95% interval: {lower:.1%} to {upper:.1%}"
