"""The ASGI application: access checks, error responses and timing, around Starlette's router."""

import asyncio
import time
from contextlib import suppress
from http import HTTPStatus

from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import Receive, Scope, Send

from dnnpipe.errors import InvalidArgumentError, PictureError, summarize_error
from dnnpipe.serve.access import AccessPolicy
from dnnpipe.serve.body import HAS_READ_BODY
from dnnpipe.serve.responses import HttpError
from dnnpipe.serve.routes import ENDPOINTS, Endpoint
from dnnpipe.serve.service import InferenceService
from dnnpipe.utils.logging import logger

_SECURITY_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        b"img-src blob: data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-store"),
]
# As nginx records a client that left before its response.
_CLIENT_CLOSED_STATUS = 499
_MAX_LINGER_SECONDS = 5


class Application:
    def __init__(self, service: InferenceService, access_policy: AccessPolicy):
        self._service = service
        self._access_policy = access_policy
        self._routes = [
            (Route(endpoint.path, endpoint.handler, methods=[endpoint.method]), endpoint)
            for endpoint in ENDPOINTS
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = time.perf_counter()
        endpoint, match = self._match_endpoint(scope)
        response = await self._create_response(Request(scope, receive), endpoint, match)
        status = response.status_code
        route = endpoint.path if endpoint else "other"
        seconds = time.perf_counter() - start_time
        self._service.metrics.request_seconds.labels(route, status).observe(seconds)
        if status == _CLIENT_CLOSED_STATUS:
            return

        headers = response.raw_headers + _SECURITY_HEADERS
        has_unread_body = not scope.get(HAS_READ_BODY) and status != HTTPStatus.REQUEST_TIMEOUT
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send(
            {"type": "http.response.body", "body": response.body, "more_body": has_unread_body}
        )
        if has_unread_body:
            # Closing now would reset the connection before a client that is still sending has
            # read the error.
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(_discard_body(receive), _MAX_LINGER_SECONDS)
            await send({"type": "http.response.body"})

    def _match_endpoint(self, scope: Scope) -> tuple[Endpoint | None, Match]:
        for route, endpoint in self._routes:
            match, child_scope = route.matches(scope)
            if match != Match.NONE:
                scope["path_params"] = child_scope["path_params"]
                return endpoint, match
        return None, Match.NONE

    async def _create_response(
        self, request: Request, endpoint: Endpoint | None, match: Match
    ) -> Response:
        try:
            is_public = bool(endpoint and endpoint.is_public)
            self._access_policy.validate_request(request.headers, is_public=is_public)
            if endpoint is None:
                raise HttpError(HTTPStatus.NOT_FOUND, "no such path; /openapi.json lists them")
            if match == Match.PARTIAL:
                error = HttpError(HTTPStatus.METHOD_NOT_ALLOWED, f"expected {endpoint.method}")
                response = error.create_response()
                response.headers["allow"] = endpoint.method
                return response
            return await endpoint.handler(self._service, request)
        except ClientDisconnect:
            return Response(status_code=_CLIENT_CLOSED_STATUS)
        except Exception as error:
            return _translate_error(error).create_response()


def _translate_error(error: Exception) -> HttpError:
    # A future holds the error, whose frames hold the future. That cycle would keep the image.
    error.__traceback__ = error.__context__ = None
    if isinstance(error, HttpError):
        return error
    if isinstance(error, ValidationError):
        return HttpError.from_validation_error(error)
    if isinstance(error, (InvalidArgumentError, PictureError)):
        return HttpError(HTTPStatus.BAD_REQUEST, str(error))
    logger.error(f"a request failed: {type(error).__name__}: {summarize_error(error)}")
    return HttpError(HTTPStatus.INTERNAL_SERVER_ERROR, "the server failed; its log has the cause")


async def _discard_body(receive: Receive) -> None:
    while (await receive()).get("more_body"):
        pass
