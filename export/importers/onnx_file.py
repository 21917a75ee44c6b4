"""Importing an ONNX file: an external one, or an FP32 model file to quantize or retarget."""

from functools import partial
from pathlib import Path

import onnx
import onnx_ir as ir

from dnnpipe.errors import InvalidArgumentError, ModelFileError, summarize_error
from dnnpipe.export.exported_graph import ExportedGraph
from dnnpipe.export.importers.canonical import canonicalize_model, get_image_shape
from dnnpipe.export.importers.configs import SourceConfig, find_source_config
from dnnpipe.export.importers.external import import_external_model
from dnnpipe.export.importers.options import (
    PREPROCESSING_ADVICE,
    Preprocessing,
    PreprocessingOptions,
)
from dnnpipe.export.ir_utils import (
    deserialize_model,
    get_attribute,
    get_shape,
    list_consumed_values,
)
from dnnpipe.export.passes.base import run_passes
from dnnpipe.export.passes.opencv_workarounds import RemoveDuplicateOutputPass
from dnnpipe.export.passes.simplify import SIMPLIFY_PASSES
from dnnpipe.export.reference_runtime import REFERENCE_RUNTIME_NAME, compute_outputs
from dnnpipe.models.metadata import BaseMetadata
from dnnpipe.models.model_file import (
    MAX_MODEL_BYTES,
    MissingMetadataError,
    ModelFile,
    read_model_file,
)
from dnnpipe.models.self_check import TOLERANCE
from dnnpipe.utils.logging import logger

_SELF_CHECK_BATCH_SIZE = 2


def import_onnx_file(path: Path, options: PreprocessingOptions) -> ExportedGraph:
    try:
        model_file = read_model_file(path)
    except MissingMetadataError:
        return import_external_onnx(path, options)
    options.validate_unset(str(path))
    return _import_model_file(model_file)


def import_external_onnx(path: Path, options: PreprocessingOptions) -> ExportedGraph:
    """Import a file that dnnpipe did not write. `options` take precedence over its config."""
    name = str(path)
    model = _load_external_model(path)
    labels = options.read_labels()
    head = options.head
    config = find_source_config(path, dict(model.metadata_props))
    labels = labels or _get_zip_map_labels(model.graph)
    model = canonicalize_model(model, name)
    preprocessing = _resolve_preprocessing(model.graph, name, options, config)
    if config:
        labels = labels or config.read_labels()
        head = head or config.head
    graph = import_external_model(
        model, name=name, architecture="onnx", preprocessing=preprocessing, labels=labels, head=head
    )

    class_count = len(graph.metadata.labels)
    if config and options.defines_pixel_values:
        logger.info(
            f"the options replace all the preprocessing of {config.name}, but not its classes"
        )
    elif config and config.class_count not in (None, class_count):
        raise ModelFileError(
            f"{config.name} describes a network with {config.class_count} classes, and {name} has "
            f"{class_count}. {PREPROCESSING_ADVICE}"
        )
    logger.info(f"preprocessing {preprocessing}")
    return graph


def _resolve_preprocessing(
    graph: ir.Graph, name: str, options: PreprocessingOptions, config: SourceConfig | None
) -> Preprocessing:
    channels, height, width = get_image_shape(graph, name)
    if options.defines_pixel_values:
        input_shape = get_shape(graph.inputs[0])
        if len(input_shape) == 2:
            channels = 1
            if input_shape[1] != (options.width or 0) * (options.height or 0):
                raise InvalidArgumentError(
                    "width",
                    f"{name} takes a row of {input_shape[1]} numbers. Only a gray image flattens "
                    f"unambiguously; give the `width` and `height` whose product that is",
                )
        return options.resolve_preprocessing(channels or 3, height, width)

    if config is None:
        raise ModelFileError(
            f"{name} does not say how to preprocess its images, and has no timm config.json or "
            f"Hugging Face preprocessor_config.json beside it. {PREPROCESSING_ADVICE}"
        )
    preprocessing = config.read_preprocessing()
    configured_values = {
        "width": preprocessing.resize_config.width,
        "height": preprocessing.resize_config.height,
        "crop": preprocessing.resize_config.mode == "crop",
    }
    for parameter, value in configured_values.items():
        if getattr(options, parameter) not in (None, value):
            raise InvalidArgumentError(
                parameter,
                f"`{parameter}` differs from the preprocessing {preprocessing}. Omit it, or "
                f"replace all of that preprocessing. {PREPROCESSING_ADVICE}",
            )
    return preprocessing


def _get_zip_map_labels(graph: ir.Graph) -> list[str] | None:
    zip_map = next((node for node in graph if node.op_type == "ZipMap"), None)
    if zip_map is None:
        return None
    names = get_attribute(zip_map, "classlabels_strings")
    names = names or get_attribute(zip_map, "classlabels_int64s", ())
    return [str(name) for name in names] or None


def _load_external_model(path: Path) -> ir.Model:
    """Load the graph, with any weights that are in external data files beside it."""
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
        if proto.ByteSize() + _count_external_bytes(proto) > MAX_MODEL_BYTES:
            raise ModelFileError(
                f"{path} has over 2 GiB of weights, which one ONNX file cannot hold"
            )
        onnx.load_external_data_for_model(proto, str(path.parent))
    except ModelFileError:
        raise
    except Exception as error:  # From protobuf, or from onnx's check of the weights' location.
        raise ModelFileError(
            f"cannot read {path} or its weights: {summarize_error(error)} External data files "
            f"must be beside it, and not be links"
        ) from error

    # onnx-ir cannot represent the sequence of maps that a ZipMap outputs.
    for value in [*proto.graph.output, *proto.graph.value_info]:
        if not value.type.HasField("tensor_type"):
            value.ClearField("type")
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ModelFileError(f"{path} has an invalid graph: {summarize_error(cause)}") from error
    if undefined_value := _find_undefined_value(model.graph):
        raise ModelFileError(
            f"{path} has an invalid graph: nothing defines the value '{undefined_value.name}'"
        )
    return model


def _find_undefined_value(graph: ir.Graph) -> ir.Value | None:
    consumed_values = [value for node in graph for value in list_consumed_values(node)]
    for value in [*consumed_values, *graph.outputs]:
        if value.producer() is None and not (value.is_graph_input() or value.is_initializer()):
            return value
    return None


def _count_external_bytes(proto: onnx.ModelProto) -> int:
    entries = (entry for tensor in proto.graph.initializer for entry in tensor.external_data)
    return sum(int(entry.value) for entry in entries if entry.key == "length")


def _import_model_file(model_file: ModelFile) -> ExportedGraph:
    name = model_file.name
    metadata = model_file.metadata
    if metadata.precision != "fp32":
        raise ModelFileError(
            f"{name} is {metadata.precision.upper()} already; export its FP32 file or its run"
        )
    original_model = deserialize_model(model_file.data)
    compute_reference = partial(compute_outputs, original_model)
    images = metadata.self_check.create_images(metadata.input.shape, _SELF_CHECK_BATCH_SIZE)
    error = metadata.self_check.measure_error(compute_reference(images), metadata.head)
    if error > TOLERANCE["fp32"]:
        raise ModelFileError(
            f"{name} is damaged: it fails its self-check in {REFERENCE_RUNTIME_NAME}"
        )
    model = run_passes(original_model.clone(), [RemoveDuplicateOutputPass(), *SIMPLIFY_PASSES])
    base_metadata = BaseMetadata(
        **{field: getattr(metadata, field) for field in BaseMetadata.model_fields}
    )
    return ExportedGraph(name, base_metadata, model, compute_reference, REFERENCE_RUNTIME_NAME)
