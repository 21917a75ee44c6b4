"""The endpoints of the Open Inference Protocol (KServe v2), with two of Triton's extensions."""

import json
from collections.abc import Sequence
from functools import partial
from http import HTTPStatus
from typing import Any

import numpy as np
from numpy.typing import NDArray
from starlette.requests import Request
from starlette.responses import Response

from dnnpipe.infer.postprocess import PredictOptions, resolve_ood_threshold
from dnnpipe.infer.prediction import Prediction
from dnnpipe.models.outputs import OOD_SCORE, PROBABILITIES
from dnnpipe.serve.models import DIGEST_HEADER, ServedModel
from dnnpipe.serve.responses import HttpError, create_json_response
from dnnpipe.serve.service import InferenceService
from dnnpipe.serve.tasks import Task
from dnnpipe.serve.tensors import (
    INPUT_NAME,
    JSON_LENGTH_HEADER,
    InferenceRequest,
    RequestedOutput,
    parse_inference_request,
    serialize_tensor,
)
from dnnpipe.version import __version__

MODEL_VERSION = "1"
_PLATFORM = "onnx_onnxv1"
_LABEL = "label"
_ANY_SIZE = -1
_CONFIG_DATATYPES = {"BYTES": "TYPE_STRING", "FP32": "TYPE_FP32"}

_TensorDescription = dict[str, Any]
_INPUT: _TensorDescription = {"name": INPUT_NAME, "datatype": "BYTES", "shape": [_ANY_SIZE]}


async def get_server_metadata(service: InferenceService, request: Request) -> Response:
    extensions = ["binary_tensor_data", "classification", "model_configuration"]
    return create_json_response(
        {"name": "dnnpipe", "version": __version__, "extensions": extensions}
    )


async def get_liveness(service: InferenceService, request: Request) -> Response:
    return create_json_response({"live": True})


async def get_readiness(service: InferenceService, request: Request) -> Response:
    """The server listens only once every model is loaded."""
    return create_json_response({"ready": True})


async def get_model_readiness(service: InferenceService, request: Request) -> Response:
    return create_json_response({"name": _get_model(service, request).name, "ready": True})


async def get_model_metadata(service: InferenceService, request: Request) -> Response:
    model = _get_model(service, request)
    return create_json_response(
        {
            "name": model.name,
            "versions": [MODEL_VERSION],
            "platform": _PLATFORM,
            "inputs": [_INPUT],
            "outputs": _describe_outputs(model),
        }
    )


async def get_model_config(service: InferenceService, request: Request) -> Response:
    """The metadata again, as Triton spells it."""
    model = _get_model(service, request)

    def convert_tensor(tensor: _TensorDescription) -> _TensorDescription:
        datatype = _CONFIG_DATATYPES[tensor["datatype"]]
        return {"name": tensor["name"], "data_type": datatype, "dims": tensor["shape"]}

    return create_json_response(
        {
            "name": model.name,
            "platform": _PLATFORM,
            "max_batch_size": 0,
            "input": [convert_tensor(_INPUT)],
            "output": list(map(convert_tensor, _describe_outputs(model))),
        }
    )


async def run_inference(service: InferenceService, request: Request) -> Response:
    model = _get_model(service, request)
    if request.query_params:
        raise HttpError(HTTPStatus.BAD_REQUEST, "expected no query; give `parameters` in the JSON")
    service.scheduler.validate_capacity(1)
    json_length = request.headers.get(JSON_LENGTH_HEADER)
    parse = partial(
        parse_inference_request, json_length, model.metadata.input.shape, service.limits
    )
    async with service.body_reader.read_body(request, parse) as (inference_request, images):
        outputs = _resolve_outputs(inference_request, model)
        parameters = inference_request.parameters
        resolve_ood_threshold(model.metadata, parameters.ood_threshold)
        options = PredictOptions(
            top_k=max(1, *(output.parameters.classification for output in outputs)),
            min_score=parameters.min_score,
            ood_threshold=parameters.ood_threshold,
        )
        tasks = [Task(model, options, f"#{index}", image) for index, image in enumerate(images)]
        results = await service.run_tasks(request, tasks)
    predictions = [result.predictions[0] for result in results]
    return _create_response(inference_request, model, outputs, predictions)


def _get_model(service: InferenceService, request: Request) -> ServedModel:
    model = service.registry.get_model(request.path_params["name"])
    if (version := request.path_params.get("version", MODEL_VERSION)) != MODEL_VERSION:
        raise HttpError(
            HTTPStatus.NOT_FOUND, f"'{model.name}' has only version {MODEL_VERSION}, not {version}"
        )
    return model


def _describe_outputs(model: ServedModel) -> list[_TensorDescription]:
    class_count = len(model.metadata.labels)
    outputs = [
        {"name": PROBABILITIES, "datatype": "FP32", "shape": [_ANY_SIZE, class_count]},
        {"name": _LABEL, "datatype": "BYTES", "shape": [_ANY_SIZE]},
    ]
    if model.metadata.ood_threshold is not None:
        outputs.append({"name": OOD_SCORE, "datatype": "FP32", "shape": [_ANY_SIZE, 1]})
    return outputs


def _resolve_outputs(request: InferenceRequest, model: ServedModel) -> list[RequestedOutput]:
    names = [output["name"] for output in _describe_outputs(model)]
    for output in request.outputs:
        if output.name not in names:
            raise HttpError(
                HTTPStatus.BAD_REQUEST,
                f"there is no output '{output.name}'; expected {', '.join(names)}",
            )
        if output.parameters.classification and output.name != PROBABILITIES:
            raise HttpError(
                HTTPStatus.BAD_REQUEST, f"classification applies only to '{PROBABILITIES}'"
            )
    return request.outputs or [RequestedOutput(name=name) for name in names]


def _create_response(
    request: InferenceRequest,
    model: ServedModel,
    outputs: Sequence[RequestedOutput],
    predictions: Sequence[Prediction],
) -> Response:
    tensors = []
    binary_data = b""
    for output in outputs:
        is_binary = output.parameters.binary_data
        if is_binary is None:
            is_binary = request.parameters.binary_data_output
        values = _collect_values(output, predictions)
        tensor, data = serialize_tensor(output.name, values, is_binary=is_binary)
        tensors.append(tensor)
        binary_data += data
    document = {"model_name": model.name, "model_version": MODEL_VERSION, "outputs": tensors}
    if request.id is not None:
        document["id"] = request.id
    headers = {DIGEST_HEADER: model.digest}
    if not binary_data:
        return create_json_response(document, headers)
    text = json.dumps(document).encode()
    headers[JSON_LENGTH_HEADER] = str(len(text))
    return Response(text + binary_data, headers=headers, media_type="application/octet-stream")


def _collect_values(output: RequestedOutput, predictions: Sequence[Prediction]) -> NDArray[Any]:
    if output.name == _LABEL:
        return np.array([prediction.label for prediction in predictions], object)
    if output.name == OOD_SCORE:
        return np.array([[prediction.ood_score] for prediction in predictions], np.float32)
    if class_count := output.parameters.classification:
        rows = [
            [f"{entry.score:f}:{entry.index}:{entry.label}" for entry in p.top[:class_count]]
            for p in predictions
        ]
        return np.array(rows, object)
    return np.array([prediction.probabilities for prediction in predictions])
