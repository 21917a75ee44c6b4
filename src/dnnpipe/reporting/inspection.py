"""The table and the JSON document of `inspect`."""

import json

from dnnpipe.data.image.resize import ResizeConfig
from dnnpipe.export.inspection import InspectionResult, Shapes
from dnnpipe.models.metadata import ModelMetadata
from dnnpipe.reporting.tables import Column, format_table

_MAX_SHOWN_LABELS = 30


def format_inspection_json(result: InspectionResult) -> str:
    metadata = result.metadata.model_dump(exclude={"self_check"}) if result.metadata else {}
    document = {
        "path": str(result.path),
        **metadata,
        "size": result.size,
        "opset": result.opset,
        "inputs": result.inputs,
        "outputs": result.outputs,
        "operators": result.operators,
    }
    return json.dumps(document, indent=1)


def format_inspection_table(result: InspectionResult) -> str:
    rows = {"size": f"{result.size / 1e6:.2f} MB, opset {result.opset}"}
    inputs = _format_shapes(result.inputs)
    if metadata := result.metadata:
        rows["architecture"] = metadata.architecture
        rows["precision"] = metadata.precision
        rows["labels"] = _format_labels(metadata)
        rows["resize"] = _format_resize_config(metadata.input)
        if metadata.thresholds:
            rows["thresholds"] = " | ".join(map(str, metadata.thresholds[:_MAX_SHOWN_LABELS]))
        if metadata.ood_threshold is not None:
            rows["unknown"] = f"where ood_score is above {metadata.ood_threshold:g}"
        color = "BGR" if metadata.input.channels == 3 else "gray"
        inputs += f", {color}, 0 to 255"
    rows["input"] = inputs
    rows["outputs"] = _format_shapes(result.outputs)
    rows["operators"] = ", ".join(f"{name} {count}" for name, count in result.operators.items())
    table = format_table([Column(""), Column("", wrap=True)], rows.items())
    return table.lstrip("\n")  # Without the blank line of the headers.


def _format_labels(metadata: ModelMetadata) -> str:
    items = list(metadata.labels[:_MAX_SHOWN_LABELS])
    if omitted_count := len(metadata.labels) - len(items):
        items.append(f"and {omitted_count} more, which --format json lists")
    return f"{len(metadata.labels)}, by {metadata.head}: {' | '.join(items)}"


def _format_resize_config(resize_config: ResizeConfig) -> str:
    text = f"{resize_config}, with the {resize_config.filter} filter"
    if resize_config.frame:
        frame_width, frame_height = resize_config.frame
        text += f", scaled to {frame_width}x{frame_height} first"
    return text


def _format_shapes(shapes: Shapes) -> str:
    return ", ".join(f"{name} {_format_shape(shape)}" for name, shape in shapes.items())


def _format_shape(shape: list[int | None]) -> str:
    """A dynamic dimension is N on the batch axis, and ? on any other."""
    batch_sizes = [size or "N" for size in shape[:1]]
    other_sizes = [size or "?" for size in shape[1:]]
    return "x".join(map(str, batch_sizes + other_sizes))
