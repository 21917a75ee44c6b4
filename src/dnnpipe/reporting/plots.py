"""PNG plots of training runs, of a model's calibration, and of the candidates of `shrink`."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, PercentFormatter
from matplotlib.transforms import offset_copy

from dnnpipe.export.shrink_result import CandidateResult
from dnnpipe.metrics.statistics import CoverageCurve, ReliabilityBins
from dnnpipe.models.outputs import FloatArray
from dnnpipe.runs.history import EpochMetrics, Trial, get_best_epoch

_SOFTWARE_TAG = "dnnpipe, with Matplotlib"
_CURVES_DPI = 90
_SHRINK_DPI = 120
_REPORT_DPI = 170
_GRID_ALPHA = 0.3
_REFERENCE_LINE_STYLE: dict[str, Any] = {"color": "gray", "linestyle": ":"}
# From an axes' edge to its x label, past one line of tick labels.
_X_LABEL_OFFSET_POINTS = 20.6

_HISTOGRAM_BIN_COUNT = 60
_HISTOGRAM_RANGE_PAST_THRESHOLD = 5
_MAX_LEGEND_ENTRIES = 10
# Curves with more points than these are drawn without markers.
_MAX_MARKED_EPOCHS = 40
_MAX_MARKED_COVERAGES = 9
# A logarithmic axis cannot show zero.
_MIN_GRADIENT_NORM = 1e-12
# The end of the color map is a yellow that is hard to see on white.
_MAX_COLOR_FRACTION = 0.9

# Marker areas, in points squared.
_MIN_BIN_MARKER_AREA = 12
_BIN_MARKER_AREA_RANGE = 260
_CANDIDATE_MARKER_AREA = 60
_CHOSEN_MARKER_AREA = 260


def plot_training_curves(epochs: list[EpochMetrics]) -> bytes:
    """The loss, accuracy, learning rate and each layer's gradient norm, by epoch."""
    titles = ("Loss", "Accuracy", "Learning rate", "Gradient norm of each layer")
    figure = Figure(figsize=(11, 7))
    # The space on the right is for the legend of the layers.
    panels = _add_epoch_panels(figure, titles, row_count=2, right_edge=0.84)
    loss_axes, accuracy_axes, learning_rate_axes, gradient_axes = panels

    _plot_metric(loss_axes, epochs, "train_loss", label="train")
    _plot_metric(loss_axes, epochs, "validation_loss", label="validation")
    _plot_metric(accuracy_axes, epochs, "train_accuracy")
    _plot_metric(accuracy_axes, epochs, "validation_accuracy")
    for axes in (loss_axes, accuracy_axes):
        axes.axvline(get_best_epoch(epochs).epoch, label="best epoch", **_REFERENCE_LINE_STYLE)
    loss_axes.legend()
    accuracy_axes.yaxis.set_major_formatter(PercentFormatter(1))
    _plot_metric(learning_rate_axes, epochs, "learning_rate")
    _plot_gradient_norms(gradient_axes, epochs)
    return _encode_png(figure, _CURVES_DPI)


def plot_sweep_curves(trials: list[Trial]) -> bytes:
    """The curves of `trials`, which are sorted best first. Those past the legend are gray."""
    titles = ("Training loss", "Validation loss", "Validation accuracy")
    metric_names = ("train_loss", "validation_loss", "validation_accuracy")
    figure = Figure(figsize=(13, 4))
    panels = _add_epoch_panels(figure, titles, row_count=1, right_edge=0.98)
    for rank, trial in enumerate(trial for trial in trials if trial.epochs):
        style: dict[str, Any] = {"label": trial.name}
        if rank >= _MAX_LEGEND_ENTRIES:
            style = {"color": "lightgray", "zorder": 1}
        for axes, metric_name in zip(panels, metric_names, strict=True):
            _plot_metric(axes, trial.epochs, metric_name, **style)
    accuracy_axes = panels[-1]
    accuracy_axes.yaxis.set_major_formatter(PercentFormatter(1))
    accuracy_axes.legend(fontsize=8, loc="lower right")
    return _encode_png(figure, _CURVES_DPI)


def plot_reliability_diagram(bins: ReliabilityBins) -> bytes:
    """Accuracy against confidence. A bin with more scores has a larger marker."""
    figure, axes = _create_percent_plot("Confidence", "Accuracy")
    axes.plot([0, 1], [0, 1], **_REFERENCE_LINE_STYLE)
    axes.plot(bins.mean_scores, bins.accuracies, linewidth=1, alpha=0.5)
    relative_sizes = (bins.counts / bins.counts.max()) ** 0.5
    marker_areas = _MIN_BIN_MARKER_AREA + _BIN_MARKER_AREA_RANGE * relative_sizes
    axes.scatter(bins.mean_scores, bins.accuracies, marker_areas)
    axes.set_ylim(-0.04, 1.06)
    return _encode_png(figure, _REPORT_DPI)


def plot_coverage_curve(curve: CoverageCurve, *, multi_label: bool) -> bytes:
    x_label = "Recall (true labels predicted)" if multi_label else "Coverage (images accepted)"
    figure, axes = _create_percent_plot(x_label, "Precision")
    marker = "." if len(set(curve.coverages)) <= _MAX_MARKED_COVERAGES else None
    axes.plot(curve.coverages, curve.precisions, marker=marker)
    axes.set_ylim(min(curve.precisions.min(), 0.9) - 0.02, 1.01)
    return _encode_png(figure, _REPORT_DPI)


def plot_ood_histogram(
    inlier_scores: FloatArray, outlier_scores: FloatArray, threshold: float
) -> bytes:
    """Each distribution sums to 100%, and its last bin has all higher scores."""
    figure = Figure(figsize=(10, 3))
    bounds = (0.08, 0.17, 0.9, 0.8)
    axes = figure.add_axes(bounds, ylabel="Images")
    # A blank frame scores so high that it would squeeze everything else into one bin.
    max_score = threshold + _HISTOGRAM_RANGE_PAST_THRESHOLD
    all_scores = np.concatenate([inlier_scores, outlier_scores, [threshold]]).clip(max=max_score)
    note = f" (the last bar has all from {max_score:g} up)" if all_scores.max() >= max_score else ""
    axes.set_xlabel(f"Out-of-distribution score{note}")
    bin_edges = np.histogram_bin_edges(all_scores, _HISTOGRAM_BIN_COUNT)
    for label, scores in [("known classes", inlier_scores), ("outliers", outlier_scores)]:
        if len(scores):
            fractions = np.histogram(scores.clip(max=bin_edges[-1]), bin_edges)[0] / len(scores)
            axes.stairs(fractions, bin_edges, fill=True, alpha=0.6, label=label)
    axes.axvline(threshold, label="threshold", **_REFERENCE_LINE_STYLE)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend()
    return _encode_png(figure, _REPORT_DPI)


def plot_shrink_candidates(
    candidates: list[CandidateResult],
    chosen: CandidateResult,
    baseline_per_second: float,
    max_drop: float,
    target_name: str,
) -> bytes:
    """Validation accuracy against throughput.

    Args:
        candidates: The candidates. The first is the run's own model.
        chosen: The one of them that was chosen.
        baseline_per_second: The throughput of the first, in images per second.
        max_drop: The allowed loss of accuracy, in percentage points.
        target_name: The backend and target that were timed.
    """
    baseline = candidates[0]
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    x_label = f"Images per second from files to labels, on {target_name}"
    axes = figure.add_subplot(xlabel=x_label, ylabel="Validation accuracy", xscale="log")
    min_accuracy = max(baseline.accuracy - max_drop / 100, 0)
    axes.axhline(min_accuracy, label="minimum allowed accuracy", **_REFERENCE_LINE_STYLE)
    for candidate in sorted(candidates, key=lambda candidate: candidate.speed_up):
        marker = "o" if candidate.is_within_budget else "x"
        area = _CANDIDATE_MARKER_AREA
        if candidate is chosen:
            marker = "*"
            area = _CHOSEN_MARKER_AREA
        verdict = "chosen" if candidate is chosen and chosen is not baseline else candidate.verdict
        label = f"{candidate.name}\n{verdict}"
        axes.scatter(
            [candidate.speed_up * baseline_per_second],
            [candidate.accuracy],
            area,
            marker=marker,
            label=label,
        )
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.margins(0.1)
    axes.grid(alpha=_GRID_ALPHA)
    figure.legend(loc="outside right upper", fontsize=8, frameon=False, markerscale=0.7)
    return _encode_png(figure, _SHRINK_DPI)


def is_own_plot(png: bytes) -> bool:
    """Whether dnnpipe wrote this PNG. An image editor drops the tag, or writes its own name."""
    return f"Software\0{_SOFTWARE_TAG}".encode() in png


def _plot_gradient_norms(axes: Axes, epochs: list[EpochMetrics]) -> None:
    """The colors follow the layers' depth, and the legend names layers at even intervals."""
    layers = list(epochs[0].gradient_norms)
    if not layers:
        return
    legend_depths = {
        round(entry * (len(layers) - 1) / (_MAX_LEGEND_ENTRIES - 1))
        for entry in range(_MAX_LEGEND_ENTRIES)
    }
    for depth, layer in enumerate(layers):
        norms = [max(epoch.gradient_norms[layer], _MIN_GRADIENT_NORM) for epoch in epochs]
        color = colormaps["viridis"](_MAX_COLOR_FRACTION * depth / len(layers))
        label = layer if depth in legend_depths else None
        _plot_values(axes, epochs, norms, color=color, label=label)
    axes.set_yscale("log")
    axes.legend(fontsize=7, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _plot_metric(axes: Axes, epochs: list[EpochMetrics], metric_name: str, **style: Any) -> None:
    _plot_values(axes, epochs, [getattr(epoch, metric_name) for epoch in epochs], **style)


def _plot_values(axes: Axes, epochs: list[EpochMetrics], values: list[float], **style: Any) -> None:
    marker = "." if len(epochs) <= _MAX_MARKED_EPOCHS else None
    axes.plot([epoch.epoch for epoch in epochs], values, marker=marker, **style)


def _add_epoch_panels(
    figure: Figure, titles: Sequence[str], row_count: int, right_edge: float
) -> list[Axes]:
    # Margins, titles and labels have fixed positions. Automatic ones measure every tick label
    # again, which doubles the time to draw.
    layout = {
        "left": 0.08,
        "right": right_edge,
        "top": 1 - 0.1 / row_count,
        "bottom": 0.14 / row_count,
        "hspace": 0.3,
    }
    panels = list(figure.subplots(row_count, len(titles) // row_count, gridspec_kw=layout).flat)
    for axes, title in zip(panels, titles, strict=True):
        axes.set_title(title, y=1)
        axes.set_xlabel("epoch")
        below_axes = offset_copy(axes.transAxes, figure, y=-_X_LABEL_OFFSET_POINTS, units="points")
        axes.xaxis.set_label_coords(0.5, 0, transform=below_axes)
        axes.yaxis.set_label_coords(0, 0.5)  # Even an empty label is positioned.
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=_GRID_ALPHA)
    return panels


def _create_percent_plot(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5.4, 3.9))
    bounds = (0.15, 0.13, 0.81, 0.84)
    axes = figure.add_axes(bounds, xlabel=x_label, ylabel=y_label, xlim=(-0.03, 1.04))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=_GRID_ALPHA)
    return figure, axes


def _encode_png(figure: Figure, dpi: int) -> bytes:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=dpi, metadata={"Software": _SOFTWARE_TAG})
    return png.getvalue()
