"""Choosing the importer for a source. Only the sources that need torch import it."""

from pathlib import Path

from dnnpipe.errors import InvalidArgumentError
from dnnpipe.export.exported_graph import ExportedGraph
from dnnpipe.export.importers.onnx_file import import_onnx_file
from dnnpipe.export.importers.options import PreprocessingOptions
from dnnpipe.runs.training_images import record_training_images

_TIMM_PREFIX = "timm/"


def import_source(
    source: object, options: PreprocessingOptions, weights_path: Path | None
) -> ExportedGraph:
    """Import a module, or the `Path` of a run directory, an ONNX file or `timm/NAME`."""
    timm_name = _get_timm_name(source)
    if weights_path and timm_name is None:
        raise InvalidArgumentError(
            "weights", "`weights` is for timm/NAME; any other source has weights of its own"
        )
    if not isinstance(source, Path):
        from dnnpipe.export.importers.torch_module import import_torch_module

        return import_torch_module(source, options)
    if not source.is_dir() and (source.is_file() or source.suffix.lower() == ".onnx"):
        return import_onnx_file(source, options)
    if timm_name is None and not source.exists():
        raise InvalidArgumentError(
            "source",
            f"{source} does not exist; expected a run directory, an ONNX file, or a pretrained "
            f"model such as timm/resnet18",
        )
    options.validate_unset(str(source))

    from dnnpipe.export.importers.image_classifier import (
        import_image_classifier,
        load_pretrained_classifier,
    )
    from dnnpipe.train.checkpoint import load_classifier

    if timm_name is None:
        network = load_classifier(source)
        record_training_images(source)
        return import_image_classifier(network)
    return import_image_classifier(load_pretrained_classifier(timm_name, weights_path))


def _get_timm_name(source: object) -> str | None:
    """The NAME of `timm/NAME`, unless that path exists."""
    if not isinstance(source, Path) or not source.as_posix().startswith(_TIMM_PREFIX):
        return None
    return None if source.exists() else source.as_posix().removeprefix(_TIMM_PREFIX)
