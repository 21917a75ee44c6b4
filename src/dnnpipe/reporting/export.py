"""The terminal summary of an export."""

from dnnpipe.export.accuracy import AccuracyDrop
from dnnpipe.export.result import MIN_SIGNIFICANT_SPEEDUP, ExportResult, Throughput
from dnnpipe.models.metadata import OOD_REJECTION_RATE

_BYTES_PER_MEGABYTE = 1e6


def format_export_lines(result: ExportResult) -> list[str]:
    """The files that were written, the validation, any accuracy drop, and the throughputs."""
    lines = [_format_model_file(result), _format_side_files(result), _format_validation(result)]
    if result.metadata.ood_threshold is not None:
        lines.append(
            f"it answers unknown for unfamiliar images, and for about {OOD_REJECTION_RATE:.0%} of "
            f"familiar ones"
        )
    if result.fp32_size is not None:
        lines += _format_drop(result.drop, result.metadata.precision.upper(), result.max_drop)
    return lines + [_format_throughput(throughput, result) for throughput in result.speeds]


def _format_model_file(result: ExportResult) -> str:
    metadata = result.metadata
    sizes = _format_megabytes(result.size)
    if result.fp32_size is not None:
        sizes += f"; FP32 takes {_format_megabytes(result.fp32_size)}"
    return (
        f"wrote {result.path} ({metadata.precision.upper()}, {sizes}): "
        f"{len(metadata.labels)} classes; input {metadata.input}"
    )


def _format_side_files(result: ExportResult) -> str:
    paths = str(result.labels_path)
    if result.thresholds_path:
        paths += f", {result.thresholds_path}"
    return f"wrote {paths} and {result.resize_path}, for programs that use only OpenCV"


def _format_validation(result: ExportResult) -> str:
    images = "synthetic images"
    if result.real_pictures:
        images = f"{result.real_pictures} real images and synthetic ones"
    line = f"cv2.dnn agrees with {result.reference_name} to {result.error:.0e}, on {images}"
    if result.fp32_size is not None:
        line = f"in FP32, {line}"
    if result.matching_label_count is not None:
        line += f"; {result.matching_label_count} keep their label"
    return line


def _format_drop(drop: AccuracyDrop | None, precision: str, max_drop: float) -> list[str]:
    if drop is None:
        return [f"in {precision} it was checked on synthetic images only; give --data for more"]
    lines = [f"in {precision}, {drop}"]
    if drop.float_layers:
        lines.append(f"{len(drop.float_layers)} sensitive layer(s) stay in float")
    if drop.upper_bound > max_drop:
        lines.append(
            f"{drop.count} images are too few to be sure of --max-drop {max_drop:g}: "
            f"the drop could be as much as {drop.upper_bound:.1f} points. Give more as --data"
        )
    return lines


def _format_throughput(throughput: Throughput, result: ExportResult) -> str:
    rate = throughput.images_per_second
    line = f"on {throughput.backend}, the network classifies {rate:,.0f} images a second"
    if result.fp32_size is None:
        return line

    baseline = "FP32"
    if throughput.fp32_compute_precision != "fp32":
        baseline += f" (run in {throughput.fp32_compute_precision.upper()})"
    fp32_rate = throughput.fp32_images_per_second
    speedup = rate / fp32_rate
    if speedup >= MIN_SIGNIFICANT_SPEEDUP:
        comparison = f"{speedup:.1f} times as fast"
    elif speedup <= 1 / MIN_SIGNIFICANT_SPEEDUP:
        comparison = f"slower, at {speedup:.1f} times the speed"
    elif result.size < result.fp32_size:
        comparison = "smaller, but not faster"
    else:
        comparison = "not faster, nor smaller"
    precision = result.metadata.precision.upper()
    return f"{line}, and {baseline} {fp32_rate:,.0f}: {precision} is {comparison}"


def _format_megabytes(byte_count: int) -> str:
    decimals = 1 if byte_count >= _BYTES_PER_MEGABYTE else 3
    return f"{byte_count / _BYTES_PER_MEGABYTE:.{decimals}f} MB"
