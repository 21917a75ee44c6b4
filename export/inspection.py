"""`inspect_model`: describing an ONNX file. `reporting.inspection` renders the result."""

import shlex
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import onnx

from dnnpipe.errors import InvalidArgumentError, ModelFileError
from dnnpipe.export.codegen import Language, find_signature, generate_program
from dnnpipe.models.metadata import ModelMetadata
from dnnpipe.models.model_file import MissingMetadataError, read_model_file
from dnnpipe.utils.arguments import parse_path
from dnnpipe.utils.files import PathLike

Shapes = dict[str, list[int | None]]


@dataclass(frozen=True)
class InspectionResult:
    """What an ONNX file contains.

    Attributes:
        path: The file.
        metadata: Its labels, input and precision, or None if dnnpipe did not write it.
        size: Its size in bytes.
        opset: Its version of the default ONNX operator set.
        inputs: The shape of each input, by name. A dynamic dimension is None.
        outputs: Likewise for each output.
        operators: The number of nodes of each operator, most frequent first.
        signature: The text by which a generated program recognizes the file.
    """

    path: Path
    metadata: ModelMetadata | None
    size: int
    opset: int | None
    inputs: Shapes
    outputs: Shapes
    operators: dict[str, int]
    signature: str = ""

    def program(self, language: Language) -> str:
        """Generate a program that classifies the images on its command line with only OpenCV.

        Args:
            language: "python" or "cpp".

        Returns:
            The program's source code.

        Raises:
            ModelFileError: dnnpipe did not write the file, so its preprocessing is unknown.
            InvalidArgumentError: `language` is neither of those.
        """
        if self.metadata is None:
            raise ModelFileError(
                f"{self.path} does not hold its preprocessing. Convert it to a model file first: "
                f"dnnpipe export {shlex.quote(str(self.path))} --out MODEL.onnx"
            )
        if language not in get_args(Language):
            raise InvalidArgumentError(
                "language", f"expected `language` to be python or cpp, got {language}"
            )
        return generate_program(language, self.metadata, str(self.path), self.signature)


def inspect_model(model: PathLike) -> InspectionResult:
    """Read a model file, or any other ONNX file, without running it.

    Args:
        model: The path of the file.

    Returns:
        Its metadata, size, opset, inputs, outputs and operators.

    Raises:
        ModelFileError: The file is missing, damaged or from a later release.
    """
    path = parse_path(model, "model")
    try:
        model_file = read_model_file(path)
    except MissingMetadataError:
        model_file = None
    # Read as protobuf: onnx-ir is slow to import, and cannot represent a ZipMap's output.
    proto = onnx.load(path, format="protobuf", load_external_data=False)
    graph = proto.graph
    initializer_names = {tensor.name for tensor in graph.initializer}
    opsets = (opset.version for opset in proto.opset_import if opset.domain in ("", "ai.onnx"))
    return InspectionResult(
        path=path,
        metadata=model_file.metadata if model_file else None,
        size=path.stat().st_size,
        opset=next(opsets, None),
        inputs=_get_shapes(value for value in graph.input if value.name not in initializer_names),
        outputs=_get_shapes(graph.output),
        operators=dict(Counter(node.op_type for node in graph.node).most_common()),
        signature=find_signature(model_file) if model_file else "",
    )


def _get_shapes(values: Iterable[onnx.ValueInfoProto]) -> Shapes:
    return {
        value.name: [dimension.dim_value or None for dimension in value.type.tensor_type.shape.dim]
        for value in values
    }
