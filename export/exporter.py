"""`export_model`: import a source, validate it, quantize it and write the model file."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from dnnpipe.data.sample import Splits
from dnnpipe.errors import (
    DatasetError,
    InvalidArgumentError,
    MissingExtraError,
    explain_missing_extra,
)
from dnnpipe.export.exported_graph import ExportedGraph
from dnnpipe.export.importers.factory import import_source
from dnnpipe.export.importers.options import PreprocessingOptions
from dnnpipe.export.ood import add_ood_score
from dnnpipe.export.quantization.selection import count_matching_labels, quantize_within_budget
from dnnpipe.export.reference_runtime import HAS_ONNX_RUNTIME
from dnnpipe.export.result import ExportResult
from dnnpipe.export.samples import ExportImages, find_samples, load_export_images
from dnnpipe.export.targets import get_target_constraints
from dnnpipe.export.throughput import compare_throughputs
from dnnpipe.export.writer import (
    get_side_paths,
    reserve_model_path,
    validate_side_files,
    write_model,
)
from dnnpipe.infer.backends.targets import (
    INT8_REQUIREMENT,
    BackendName,
    BackendTarget,
    resolve_backend_targets,
)
from dnnpipe.models.metadata import FilePrecision
from dnnpipe.utils.arguments import parse_path
from dnnpipe.utils.files import PathLike

if TYPE_CHECKING:
    from torch import nn


@explain_missing_extra()
def export_model(
    source: "PathLike | nn.Module",
    out: PathLike,
    *,
    precision: FilePrecision = "fp32",
    max_drop: float = 1,
    data: PathLike | None = None,
    target: BackendName = None,
    weights: PathLike | None = None,
    force: bool = False,
    **preprocessing: Any,
) -> ExportResult:
    """Export a classifier to an ONNX model file, and validate that file in `cv2.dnn`.

    Args:
        source: A run directory, a pretrained `timm/NAME`, an ONNX file or a `torch.nn.Module`.
        out: The model file to write. It must end in `.onnx`. Its side files go beside it.
        precision: "fp32", or "fp16" or "int8" for post-training quantization.
        max_drop: The percentage points of accuracy that quantization may lose.
        data: The images to compare, calibrate and evaluate on. The default is the run's dataset.
            A source without an out-of-distribution score gets one that is fitted to them.
        target: The device that will run the file. Only the MYRIAD targets, such as "ncs2_vpu",
            change the file.
        weights: For `timm/NAME`, a file of pretrained weights to use in place of the download.
        force: Whether to replace an existing model file.
        **preprocessing: For an external ONNX file or a module: `mean`, `std`, `scale`, `width`,
            `height`, `rgb` and `crop`, as in OpenCV's classification sample, `labels` and `head`.

    Returns:
        The paths that were written, the validation error, the accuracy drop and the throughput.

    Raises:
        InvalidArgumentError: An argument is invalid, or does not suit `source`.
        RunDirectoryError: `source` is a directory, but not an intact run.
        ModelFileError: `source` is a file that is damaged or is not an image classifier.
        DatasetError: `data` has too few readable images.
        ExportError: `cv2.dnn` or `target` cannot compute the network correctly, or quantization
            loses more than `max_drop`. Nothing is written.
        OutputError: `out` exists and `force` is false, or it cannot be written.
        MissingExtraError: `source` needs PyTorch, or INT8 needs ONNX Runtime.
    """
    output_path = parse_path(out, "out")
    source_path = Path(source) if isinstance(source, (str, os.PathLike)) else None
    weights_path = parse_path(weights, "weights") if weights else None
    data = None if data is None else parse_path(data, "data")
    options = PreprocessingOptions.from_keywords(preprocessing)
    backend_target = resolve_backend_targets(None, target)[0]
    _validate_quantization_arguments(precision, max_drop, backend_target)

    with reserve_model_path(output_path, source_path, force=force):
        splits = find_samples(data, source_path)
        graph = import_source(source_path or source, options, weights_path)
        validate_side_files(output_path, graph.metadata)
        target_precision = _resolve_precision(graph, precision)
        images = _load_images(graph, splits, data, target_precision)
        if data is not None and graph.metadata.ood_threshold is None:
            graph = add_ood_score(graph, splits)
        graph = graph.apply_constraints(get_target_constraints(backend_target))
        return _export_graph(graph, images, output_path, target_precision, max_drop)


def _validate_quantization_arguments(
    precision: FilePrecision, max_drop: float, target: BackendTarget
) -> None:
    if precision not in get_args(FilePrecision):
        raise InvalidArgumentError(
            "precision", f"expected `precision` to be fp32, fp16 or int8, got {precision}"
        )
    if not 0 <= max_drop <= 100:
        raise InvalidArgumentError(
            "max_drop", f"expected `max_drop` to be 0 to 100 points, got {max_drop}"
        )
    if precision == "int8" and not target.supports_int8:
        raise InvalidArgumentError(
            "precision", f'{INT8_REQUIREMENT}, not on {target}; use `precision="fp16"`'
        )
    if precision == "int8" and not HAS_ONNX_RUNTIME:
        raise MissingExtraError("onnxruntime")


def _resolve_precision(graph: ExportedGraph, precision: FilePrecision) -> FilePrecision:
    """The precision to quantize `graph` to, or "fp32" to leave its weights as they are."""
    if precision in ("fp32", graph.metadata.precision):
        return "fp32"
    if graph.metadata.precision != "fp32":
        raise InvalidArgumentError("precision", f"{graph.name} is INT8 already; omit `precision`")
    if graph.metadata.needs_fp32:
        raise InvalidArgumentError(
            "precision",
            f"any rounding changes a step network's outputs, so `precision` cannot be {precision}",
        )
    return precision


def _load_images(
    graph: ExportedGraph, splits: Splits, data: PathLike | None, precision: FilePrecision
) -> ExportImages:
    if precision == "int8" and not splits:
        raise InvalidArgumentError(
            "data",
            "INT8 needs representative images to calibrate and evaluate on: give a directory of "
            "them as `data`. They need no labels",
        )
    images = load_export_images(splits, graph.metadata, precision)
    if data is not None and not images.comparison:
        raise DatasetError(f"`data` {data} has no image that can be read")
    if precision == "int8" and not (images.calibration and images.evaluation):
        raise DatasetError(
            "INT8 needs some images to calibrate on and different ones to evaluate on; "
            "give a few hundred as `data`"
        )
    return images


def _export_graph(
    graph: ExportedGraph,
    images: ExportImages,
    output_path: Path,
    precision: FilePrecision,
    max_drop: float,
) -> ExportResult:
    fp32_file, error = graph.validate(images.comparison)
    model_file = fp32_file
    drop = None
    matching_label_count = None
    if precision != "fp32":
        model_file, drop = quantize_within_budget(graph, fp32_file, images, precision, max_drop)
    elif graph.metadata.precision == "int8" and images.comparison:
        matching_label_count = count_matching_labels(graph, model_file, images.comparison)

    side_paths = get_side_paths(output_path)
    result = ExportResult(
        path=output_path,
        labels_path=side_paths.labels,
        resize_path=side_paths.resize,
        thresholds_path=side_paths.thresholds if model_file.metadata.thresholds else None,
        metadata=model_file.metadata,
        reference_name=graph.reference_name,
        real_pictures=len(images.comparison),
        error=error,
        matching_label_count=matching_label_count,
        size=len(model_file.data),
        fp32_size=None if model_file is fp32_file else len(fp32_file.data),
        speeds=compare_throughputs(model_file, fp32_file),
        drop=drop,
        max_drop=max_drop,
    )
    write_model(output_path, model_file)
    return result
