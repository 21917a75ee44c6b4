"""The Open Inference Protocol's requests and tensors, in JSON and in binary."""

import base64
import math
import struct
from collections.abc import Sequence
from http import HTTPStatus
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, FiniteFloat

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.serve.limits import Limits
from dnnpipe.serve.responses import CONTENT_TOO_LARGE, HttpError
from dnnpipe.serve.tasks import validate_image_format

INPUT_NAME = "image"
JSON_LENGTH_HEADER = "Inference-Header-Content-Length"

_DTYPES = {"UINT8": "u1", "FP32": "<f4"}
_ELEMENT_LENGTH = struct.Struct("<I")
_MAX_PIXEL_VALUE = 255

_Size = Annotated[int, Field(ge=0, lt=2**31)]
Images = Sequence[bytes | ImageArray]


class InputParameters(BaseModel):
    binary_data_size: _Size | None = None


class InputTensor(BaseModel):
    name: str
    shape: list[Annotated[int, Field(ge=1, lt=2**31)]] = Field(min_length=1, max_length=4)
    datatype: Literal["BYTES", "UINT8", "FP32"]
    parameters: InputParameters = InputParameters()
    data: list[Any] | None = None


class OutputParameters(BaseModel):
    binary_data: bool | None = None
    classification: _Size = 0


class RequestedOutput(BaseModel):
    name: str
    parameters: OutputParameters = OutputParameters()


class RequestParameters(BaseModel, extra="forbid"):
    # Triton's own, which mean nothing here.
    priority: int | None = None
    timeout: int | None = None
    content_type: str | None = None
    binary_data_output: bool = False
    min_score: float = Field(0, ge=0, le=1)
    ood_threshold: FiniteFloat | Literal["off"] | None = None


class InferenceRequest(BaseModel):
    id: str | None = None
    parameters: RequestParameters = RequestParameters()
    inputs: list[InputTensor] = Field(min_length=1, max_length=1)
    outputs: list[RequestedOutput] = Field([], max_length=8)


class ParsedRequest(NamedTuple):
    request: InferenceRequest
    images: Images


def parse_inference_request(
    json_length_text: str | None, input_shape: tuple[int, int, int], limits: Limits, body: bytes
) -> ParsedRequest:
    """`input_shape` is the model's height, width and channel count."""
    json_length = len(body)
    if json_length_text is not None:
        is_number = json_length_text.isdecimal() and len(json_length_text) < 10
        if not is_number or (json_length := int(json_length_text)) > len(body):
            raise _create_error(f"expected {JSON_LENGTH_HEADER} to be at most {len(body)}")
    if json_length > limits.max_json_bytes:
        raise HttpError(
            CONTENT_TOO_LARGE,
            f"the JSON is larger than {limits.max_json_bytes / 2**20:g} MiB; send binary tensors",
        )
    request = InferenceRequest.model_validate_json(body[:json_length])
    [tensor] = request.inputs
    if tensor.name != INPUT_NAME:
        raise _create_error(f"expected the input '{INPUT_NAME}', got '{tensor.name}'")
    if tensor.shape[0] > limits.max_batch_size:
        raise HttpError(
            CONTENT_TOO_LARGE,
            f"the batch has {tensor.shape[0]} images; the limit is {limits.max_batch_size}",
        )
    binary_data = memoryview(body)[json_length:]
    declared_size = tensor.parameters.binary_data_size
    if (declared_size or 0) != len(binary_data):
        raise _create_error(
            f"binary_data_size is {declared_size}, but {len(binary_data)} bytes follow the JSON"
        )
    if (declared_size is None) == (tensor.data is None):
        raise _create_error("expected the input to have either data or binary_data_size")

    images: Images
    if tensor.datatype == "BYTES":
        images = _parse_encoded_images(tensor, binary_data)
    else:
        images = _parse_pixels(tensor, binary_data, input_shape)
    tensor.data = None  # It would stay in memory while the images wait.
    return ParsedRequest(request, images)


def serialize_tensor(
    name: str, values: NDArray[Any], *, is_binary: bool
) -> tuple[dict[str, object], bytes]:
    """The tensor's JSON, and its binary data. `values` are FP32, or strings as objects."""
    is_text = values.dtype == object
    datatype = "BYTES" if is_text else "FP32"
    header: dict[str, object] = {"name": name, "datatype": datatype, "shape": values.shape}
    if not is_binary:
        return header | {"data": values.ravel().tolist()}, b""
    if is_text:
        elements = [text.encode() for text in values.flat]
        data = b"".join(_ELEMENT_LENGTH.pack(len(element)) + element for element in elements)
    else:
        data = values.astype(_DTYPES[datatype]).tobytes()
    return header | {"parameters": {"binary_data_size": len(data)}}, data


def _parse_encoded_images(tensor: InputTensor, binary_data: memoryview) -> list[bytes]:
    count = tensor.shape[0]
    if math.prod(tensor.shape) != count:
        raise _create_error(f"expected BYTES of shape [N] or [N, 1], got {tensor.shape}")
    if tensor.data is None:
        images = _split_elements(binary_data, count)
    else:
        try:
            texts = np.array(tensor.data, object).reshape(count)
            images = [base64.b64decode(text) for text in texts]
        except (TypeError, ValueError):
            raise _create_error(f"expected the data to be {count} base64 string(s)") from None
    for index, image in enumerate(images):
        validate_image_format(image, f"element {index}")
    return images


def _split_elements(data: memoryview, count: int) -> list[bytes]:
    elements: list[bytes] = []
    offset = 0
    while len(elements) < count and offset + _ELEMENT_LENGTH.size <= len(data):
        start = offset + _ELEMENT_LENGTH.size
        offset = start + _ELEMENT_LENGTH.unpack_from(data, offset)[0]
        elements.append(bytes(data[start:offset]))
    if len(elements) < count or offset != len(data):
        raise _create_error(f"expected {count} BYTES element(s), each after its 4-byte length")
    return elements


def _parse_pixels(
    tensor: InputTensor, binary_data: memoryview, input_shape: tuple[int, int, int]
) -> list[ImageArray]:
    height, width, channels = input_shape
    is_planar = tensor.shape[1:] == [channels, height, width]
    if not is_planar and (len(tensor.shape) != 4 or tensor.shape[3] not in (1, 3)):
        raise _create_error(
            f"expected pixels of shape [N, H, W, 3] (BGR), [N, H, W, 1] or "
            f"[N, {channels}, {height}, {width}]; got {tensor.shape}"
        )
    try:
        if tensor.data is None:
            values = np.frombuffer(binary_data, _DTYPES[tensor.datatype])
        else:
            values = np.array(tensor.data, np.float64)
        values = values.reshape(tensor.shape)
    except (OverflowError, TypeError, ValueError):
        raise _create_error(
            f"expected {math.prod(tensor.shape)} {tensor.datatype} values for {tensor.shape}"
        ) from None
    if values.dtype != np.uint8 and (values.clip(0, _MAX_PIXEL_VALUE).round() != values).any():
        raise _create_error(
            "expected BGR pixels that are whole numbers from 0 to 255. Do not scale or normalize "
            "them: the model does that"
        )
    return list(np.ascontiguousarray(values.transpose(0, 2, 3, 1) if is_planar else values, "u1"))


def _create_error(message: str) -> HttpError:
    return HttpError(HTTPStatus.BAD_REQUEST, message)
