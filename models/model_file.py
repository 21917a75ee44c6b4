"""Reading a model file: its bytes and its metadata."""

import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from dnnpipe.data.formats import HEADER_BYTES, detect_image_format, has_video_signature
from dnnpipe.errors import ModelFileError
from dnnpipe.models.metadata import FORMAT_VERSION, METADATA_KEY, ModelMetadata
from dnnpipe.models.protobuf import iterate_fields
from dnnpipe.utils.documents import parse_versioned_document
from dnnpipe.utils.files import get_file_signature

MAX_MODEL_BYTES = 2**31 - 1  # Protocol Buffers' own limit.

# Field numbers of ModelProto and StringStringEntryProto, in onnx.proto.
GRAPH_FIELD = 7
_METADATA_FIELD = 14
_KEY_FIELD = 1
_VALUE_FIELD = 2

T = TypeVar("T")


@dataclass(frozen=True)
class ModelFile:
    name: str
    metadata: ModelMetadata
    data: bytes = field(repr=False)
    """Every engine is created from these bytes, even if the file is replaced meanwhile."""
    file_signature: str | None = None
    """The signature of the file called `name`, if these bytes were read from it."""

    def parse_with(self, parse: Callable[[str | bytes], T], error_type: type[Exception]) -> T:
        """Call `parse` on the path while the file is unchanged, and otherwise on the bytes.

        Parsing from a path takes a library a quarter less time.
        """
        # OpenVINO chooses its reader by the suffix.
        is_usable_path = self.name.isascii() and self.name.endswith(".onnx")
        if is_usable_path and get_file_signature(self.name) == self.file_signature:
            with suppress(error_type):
                result = parse(self.name)
                if get_file_signature(self.name) == self.file_signature:
                    return result
        return parse(self.data)


class MissingMetadataError(ModelFileError):
    """The file is valid ONNX, but dnnpipe did not write it."""


def read_model_file(path: Path) -> ModelFile:
    try:
        if path.is_dir():
            raise ModelFileError(
                f"the model {path} is a directory; expected an ONNX file, before any images or "
                f"data. If it is a run, export it first: dnnpipe export RUN --out MODEL.onnx"
            )
        if path.stat().st_size > MAX_MODEL_BYTES:
            raise ModelFileError(f"{path} is not an ONNX file: it is larger than 2 GiB")
        file_signature = get_file_signature(path)
        data = path.read_bytes()
    except OSError as error:
        raise ModelFileError(f"cannot read the model {path}: {error.strerror}") from error

    try:
        document = _parse_metadata_properties(data).get(METADATA_KEY.encode())
    except ValueError:
        raise ModelFileError(f"{path} {_describe_invalid_file(path, data)}") from None
    if document is None:
        raise MissingMetadataError(
            f"{path} has no dnnpipe metadata. Convert it to a model file first: "
            f"dnnpipe export {shlex.quote(str(path))} --out MODEL.onnx"
        )
    metadata = parse_versioned_document(
        ModelMetadata, document, FORMAT_VERSION, str(path), ModelFileError
    )
    return ModelFile(str(path), metadata, data, file_signature)


def _describe_invalid_file(path: Path, data: bytes) -> str:
    header = data[:HEADER_BYTES]
    if path.suffix == ".safetensors":
        return "is not an ONNX file, but weights. If they are a run's, export its directory"
    if detect_image_format(header) or has_video_signature(header):
        return "is not an ONNX file, but an image or a video; name the model first"
    return "is not an ONNX file, or is truncated or damaged; copy or export it again"


def _parse_metadata_properties(data: bytes) -> dict[bytes, bytes]:
    """ONNX's `metadata_props`, read by field number. Raises ValueError if `data` is not ONNX."""
    fields = list(iterate_fields(memoryview(data)))
    if not any(field.number == GRAPH_FIELD and field.body for field in fields):
        raise ValueError("no graph")
    entries = (
        {part.number: bytes(part.body) for part in iterate_fields(field.body)}
        for field in fields
        if field.number == _METADATA_FIELD
    )
    return {entry.get(_KEY_FIELD, b""): entry.get(_VALUE_FIELD, b"") for entry in entries}
