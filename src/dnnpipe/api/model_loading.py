"""Opening any ONNX classifier. An external one is converted to a model file in memory."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dnnpipe.infer.backends.targets import BackendTarget
from dnnpipe.models.model_file import MissingMetadataError, ModelFile, read_model_file
from dnnpipe.utils.logging import logger

if TYPE_CHECKING:
    from dnnpipe.export.exported_graph import ExportedGraph


def open_model(
    path: Path, target: BackendTarget, preprocessing: Mapping[str, Any]
) -> tuple[ModelFile, "ExportedGraph | None"]:
    """The model file and, for an external file, the graph that it was converted from."""
    # `export` is imported only where needed: onnx takes longer to import than a model to load.
    try:
        model = read_model_file(path)
    except MissingMetadataError:
        from dnnpipe.export.importers.onnx_file import import_external_onnx
        from dnnpipe.export.importers.options import PreprocessingOptions
        from dnnpipe.export.targets import get_target_constraints

        graph = import_external_onnx(path, PreprocessingOptions.from_keywords(preprocessing))
        logger.info("to start sooner, convert it to a model file once with `dnnpipe export`")
        target_graph = graph.apply_constraints(get_target_constraints(target))
        return target_graph.build_model_file(), graph

    if any(value is not None for value in preprocessing.values()):
        from dnnpipe.export.importers.options import PreprocessingOptions

        PreprocessingOptions.from_keywords(preprocessing).validate_unset(str(path))
    return model, None
