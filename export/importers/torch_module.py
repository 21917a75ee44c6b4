"""Importing any PyTorch module."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.errors import ExportError, InvalidArgumentError, summarize_error
from dnnpipe.export.exported_graph import ExportedGraph
from dnnpipe.export.importers.canonical import canonicalize_model
from dnnpipe.export.importers.external import import_external_model
from dnnpipe.export.importers.options import PreprocessingOptions
from dnnpipe.export.importers.tracing import trace_module
from dnnpipe.export.reference_runtime import ReferenceSession
from dnnpipe.models.outputs import NetworkOutputs
from dnnpipe.models.self_check import TOLERANCE

_OUTPUT_NAME = "scores"
_PROBE_BATCH_SIZE = 2


class ScoresWrapper(nn.Module):
    """Returns only a module's first output, or the one that it calls its logits."""

    def __init__(self, module: nn.Module):
        super().__init__()
        self.module = module

    def forward(self, images: Tensor) -> tuple[Tensor]:
        output = self.module(images)
        if isinstance(output, Mapping):
            keys = [key for key in output if "aux" not in str(key)]
            if "logits" not in output and len(keys) != 1:
                raise ValueError(f"it returns {list(output)}, and none is called 'logits'.")
            output = output["logits" if "logits" in output else keys[0]]
        if isinstance(output, (tuple, list)):
            output = output[0]
        return (output,)


def import_torch_module(module: object, options: PreprocessingOptions) -> ExportedGraph:
    """It works on a copy, so `module` keeps its device, dtype and training mode."""
    module = getattr(module, "_orig_mod", module)  # The module inside torch.compile.
    name = getattr(module, "original_name", type(module).__name__)
    if not isinstance(module, nn.Module):
        raise InvalidArgumentError(
            "source",
            f"expected a run directory, timm/NAME, an ONNX file or a torch.nn.Module, got {name}",
        )
    if not (options.defines_pixel_values and options.width and options.height):
        missing_size = "height" if options.width else "width"
        raise InvalidArgumentError(
            missing_size if options.defines_pixel_values else "scale",
            f"specify the preprocessing of {name}: `width`, `height`, and any of `mean`, `std`, "
            f"`scale`, `rgb` and `crop`. torchvision's ToTensor alone is `scale=1 / 255`, "
            f"`rgb=True`",
        )
    try:
        wrapper = ScoresWrapper(_copy_module(module)).cpu().float().eval()
    except Exception as error:  # Whatever the module holds that cannot be copied.
        raise ExportError(f"cannot copy {name}: {summarize_error(error)}") from error
    channels = _detect_channel_count(wrapper, options.height, options.width)
    preprocessing = options.resolve_preprocessing(channels, height=None, width=None)

    # A TorchScript module cannot be traced from inside another module.
    is_script = isinstance(wrapper.module, torch.jit.ScriptModule)
    traced_module = wrapper.module if is_script else wrapper
    model = trace_module(traced_module, name, preprocessing.resize_config, [_OUTPUT_NAME])
    traced_session = ReferenceSession(model, [_OUTPUT_NAME])
    graph = import_external_model(
        canonicalize_model(model, name),
        name=name,
        architecture=name,
        preprocessing=preprocessing,
        labels=options.read_labels(),
        head=options.head,
    )

    @torch.no_grad()
    def compute_reference(images: ImageArray) -> NetworkOutputs:
        """The graph's outputs, after checking that its scores are the module's."""
        for blob in preprocessing.create_network_input(images)[:, None]:
            expected = wrapper(torch.from_numpy(blob.copy()))[0].numpy()
            error = abs(traced_session.run(blob)[0] - expected).max()
            if error > TOLERANCE["fp32"] * max(abs(expected).max(), 1):
                raise ExportError(
                    f"the ONNX graph of {name} differs from PyTorch. A network that branches on "
                    f"its input, or draws random numbers, cannot be exported"
                )
        return graph.compute_reference(images)

    return replace(graph, compute_reference=compute_reference, reference_name="PyTorch")


def _copy_module(module: nn.Module) -> nn.Module:
    """deepcopy rejects a non-leaf tensor, such as weight_norm keeps, so those are copied first."""
    attributes = (value for submodule in module.modules() for value in vars(submodule).values())
    copies_by_id = {
        id(value): value.detach().clone()
        for value in attributes
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(module, copies_by_id)


@torch.no_grad()
def _detect_channel_count(wrapper: ScoresWrapper, height: int, width: int) -> int:
    """Three, unless the module takes only gray images."""
    for channels in (3, 1):
        with suppress(Exception):  # If neither count works, tracing reports why.
            images = torch.zeros(_PROBE_BATCH_SIZE, channels, height, width, dtype=torch.float32)
            if len(wrapper(images)[0]) == len(images):
                return channels
    return 3
