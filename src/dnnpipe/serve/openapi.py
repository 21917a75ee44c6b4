"""The OpenAPI description. Requests are described by the models that validate them."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel, Field
from pydantic.json_schema import models_json_schema

from dnnpipe.serve.classify_api import ClassifyParameters
from dnnpipe.serve.form import MULTIPART_TYPE
from dnnpipe.serve.inference_protocol import MODEL_VERSION
from dnnpipe.serve.tensors import InferenceRequest
from dnnpipe.version import __version__

Operation = dict[str, Any]

_REFERENCE_TEMPLATE = "#/components/schemas/{model}"
_BINARY = {"type": "string", "format": "binary"}
_OBJECT = {"type": "object"}
_ERROR_DESCRIPTIONS = {
    "400": "A parameter or a tensor is invalid, or the image is damaged.",
    "401": "The API key is missing or wrong.",
    "403": "The Host or the Origin is not allowed.",
    "404": "There is no such model.",
    "408": "The request arrived too slowly.",
    "413": "The body, the batch or the image is too large.",
    "415": "It is not an image.",
    "503": "The server is at a limit. Try again.",
}


class RoutedOperation(NamedTuple):
    method: str
    path: str
    operation: Operation
    is_public: bool


class ClassScore(BaseModel, extra="forbid"):
    label: str
    index: int
    score: float


class Row(BaseModel, extra="forbid"):
    """A row of `dnnpipe classify --format jsonl`."""

    source: str = Field(description="The name of the form's file, or `-`.")
    region: list[int] = Field([], description="With `roi` or `tile`: x, y, width and height.")
    label: str = Field(description="The likeliest class, `unknown` or `unsure`.")
    score: float = Field(description="The probability of the likeliest class.")
    top: list[ClassScore]
    ood: bool = Field(False, description="Whether the image is unlike the training images.")
    ood_score: float = 0
    unsure: bool = Field(False, description="Whether `score` is below `min_score`.")
    labels: list[str] = Field([], description="The classes that a multi-label model selects.")
    backend: str
    target: str
    precision: str
    heatmap: str = Field("", description="With `explain`: a JPEG, as a data URL.")


class Error(BaseModel):
    error: str


def _create_reference(model: type[BaseModel]) -> dict[str, str]:
    return {"$ref": _REFERENCE_TEMPLATE.format(model=model.__name__)}


def _create_operation(
    summary: str, response_schemas: dict[str, Any], request_schemas: dict[str, Any] | None = None
) -> Operation:
    """The schemas are by media type."""

    def create_content(schemas: dict[str, Any]) -> dict[str, Any]:
        return {"content": {name: {"schema": schema} for name, schema in schemas.items()}}

    error_content = create_content({"application/json": _create_reference(Error)})
    responses = {"200": {"description": "Success.", **create_content(response_schemas)}}
    for status, description in _ERROR_DESCRIPTIONS.items():
        responses[status] = {"description": description, **error_content}
    operation: Operation = {"summary": summary, "responses": responses}
    if request_schemas:
        operation["requestBody"] = {"required": True, **create_content(request_schemas)}
    return operation


def _list_query_parameters() -> list[dict[str, Any]]:
    parameters = []
    for name, schema in ClassifyParameters.model_json_schema()["properties"].items():
        description = schema.pop("description")
        if "anyOf" in schema:  # A query has no null: the parameter is left out.
            schema = {"anyOf": [each for each in schema["anyOf"] if each["type"] != "null"]}
        parameters.append(
            {"name": name, "in": "query", "description": description, "schema": schema}
        )
    return parameters


_ROW = _create_reference(Row)
_FORM = {"type": "object", "properties": {"image": _BINARY}, "required": ["image"]}
CLASSIFY = _create_operation(
    "Classify one image. With `roi` or `tile`, the result is an array of rows.",
    {"application/json": {"oneOf": [_ROW, {"type": "array", "items": _ROW}]}},
    {"application/octet-stream": _BINARY, MULTIPART_TYPE: _FORM},
) | {"parameters": _list_query_parameters()}
INFER = _create_operation(
    "Open Inference Protocol: classify a batch of encoded images, or of pixels.",
    {"application/json": _OBJECT, "application/octet-stream": _BINARY},
    {"application/json": _create_reference(InferenceRequest), "application/octet-stream": _BINARY},
)
MODELS = _create_operation(
    "List the models and their classes.", {"application/json": {"type": "array", "items": _OBJECT}}
)
METRICS = _create_operation("Get the Prometheus metrics.", {"text/plain": {"type": "string"}})
HEALTH, SERVER_METADATA, MODEL_METADATA, CONFIG = (
    _create_operation(f"Open Inference Protocol: {subject}.", {"application/json": _OBJECT})
    for subject in ("health", "server metadata", "model metadata", "model configuration")
)


def create_description(
    operations: Sequence[RoutedOperation], model_names: Iterable[str]
) -> dict[str, Any]:
    values_by_parameter = {"name": list(model_names), "version": [MODEL_VERSION]}
    paths = {}
    for method, path, operation, is_public in operations:
        parameters = [
            {"name": name, "in": "path", "required": True, "schema": {"enum": values}}
            for name, values in values_by_parameter.items()
            if f"{{{name}}}" in path
        ]
        security: list[dict[str, Any]] = [] if is_public else [{}, {"api_key": []}]
        paths[path] = {"parameters": parameters, method.lower(): operation | {"security": security}}
    _, schemas = models_json_schema(
        [(model, "validation") for model in (Row, Error, InferenceRequest)],
        ref_template=_REFERENCE_TEMPLATE,
    )
    return {
        "openapi": "3.1.0",
        "info": {"title": "dnnpipe", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {"api_key": {"type": "http", "scheme": "bearer"}},
        },
    }
