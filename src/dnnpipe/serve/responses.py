"""JSON responses, and the error that becomes one."""

import json
from collections.abc import Mapping
from http import HTTPStatus

from pydantic import ValidationError
from starlette.responses import Response

from dnnpipe.errors import DnnpipeError, summarize_error

_HEADERS_BY_STATUS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.REQUEST_TIMEOUT: {"Connection": "close"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"Retry-After": "1"},
}
_MAX_CAUSE_COUNT = 2
# Python renamed this member in 3.13.
CONTENT_TOO_LARGE = HTTPStatus(413)


class HttpError(DnnpipeError):
    """A request is refused. The message is sent to the client."""

    def __init__(self, status: HTTPStatus, message: str):
        super().__init__(message)
        self.status = status

    @classmethod
    def from_validation_error(cls, error: ValidationError) -> "HttpError":
        causes = [
            f"{'.'.join(map(str, details['loc'])) or 'request'}: {details['msg']}"
            for details in error.errors(include_url=False, include_input=False)[:_MAX_CAUSE_COUNT]
        ]
        return cls(HTTPStatus.BAD_REQUEST, f"invalid {'; '.join(causes)}")

    def create_response(self) -> Response:
        # A client's text may be quoted in it, at any length.
        document = {"error": summarize_error(self)}
        return create_json_response(document, _HEADERS_BY_STATUS.get(self.status), self.status)


def create_json_response(
    document: object, headers: Mapping[str, str] | None = None, status: int = HTTPStatus.OK
) -> Response:
    """In ASCII, as `classify` prints it, so that even a lone surrogate can be sent."""
    return Response(json.dumps(document), int(status), headers, "application/json")
