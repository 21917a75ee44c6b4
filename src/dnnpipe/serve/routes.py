"""Every endpoint of the server."""

from collections.abc import Awaitable, Callable
from importlib.resources import files
from typing import Literal, NamedTuple

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.requests import Request
from starlette.responses import Response

from dnnpipe.serve import classify_api, inference_protocol, openapi
from dnnpipe.serve.responses import create_json_response
from dnnpipe.serve.service import InferenceService

Handler = Callable[[InferenceService, Request], Awaitable[Response]]


class Endpoint(NamedTuple):
    method: Literal["GET", "POST"]
    path: str
    handler: Handler
    operation: openapi.Operation | None = None
    """None for one that the OpenAPI description leaves out."""
    is_public: bool = False
    """Whether it needs no API key."""


def _create_static_endpoint(path: str, file_name: str, media_type: str) -> Endpoint:
    content = files("dnnpipe.serve").joinpath(f"static/{file_name}").read_bytes()

    async def get_file(service: InferenceService, request: Request) -> Response:
        return Response(content, media_type=media_type)

    return Endpoint("GET", path, get_file, is_public=True)


def _list_model_endpoints(path: str) -> list[Endpoint]:
    return [
        Endpoint("GET", path, inference_protocol.get_model_metadata, openapi.MODEL_METADATA),
        Endpoint("GET", f"{path}/ready", inference_protocol.get_model_readiness, openapi.HEALTH),
        Endpoint("GET", f"{path}/config", inference_protocol.get_model_config, openapi.CONFIG),
        Endpoint("POST", f"{path}/infer", inference_protocol.run_inference, openapi.INFER),
    ]


async def _get_metrics(service: InferenceService, request: Request) -> Response:
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def _get_description(service: InferenceService, request: Request) -> Response:
    operations = [
        openapi.RoutedOperation(each.method, each.path, each.operation, each.is_public)
        for each in ENDPOINTS
        if each.operation
    ]
    return create_json_response(openapi.create_description(operations, service.registry.models))


ENDPOINTS = [
    Endpoint("POST", "/classify", classify_api.classify_image, openapi.CLASSIFY),
    Endpoint("GET", "/models", classify_api.list_models, openapi.MODELS),
    Endpoint("GET", "/v2", inference_protocol.get_server_metadata, openapi.SERVER_METADATA),
    Endpoint(
        "GET", "/v2/health/live", inference_protocol.get_liveness, openapi.HEALTH, is_public=True
    ),
    Endpoint(
        "GET", "/v2/health/ready", inference_protocol.get_readiness, openapi.HEALTH, is_public=True
    ),
    *_list_model_endpoints("/v2/models/{name}"),
    *_list_model_endpoints("/v2/models/{name}/versions/{version}"),
    Endpoint("GET", "/metrics", _get_metrics, openapi.METRICS),
    Endpoint("GET", "/openapi.json", _get_description),
    _create_static_endpoint("/", "index.html", "text/html"),
    _create_static_endpoint("/page.css", "page.css", "text/css"),
    _create_static_endpoint("/page.js", "page.js", "text/javascript"),
]
