"""Who may send requests: the Host and Origin checks, and the API key."""

import hmac
import ipaddress
import re
from dataclasses import dataclass, field
from http import HTTPStatus

from starlette.datastructures import Headers

from dnnpipe.errors import InvalidArgumentError
from dnnpipe.serve.responses import HttpError

API_KEY_VARIABLE = "DNNPIPE_API_KEY"
_MIN_KEY_LENGTH = 16
_KEY_PATTERN = re.compile(rf"[!-~]{{{_MIN_KEY_LENGTH},}}")
_HOST_PATTERN = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:]+))(?::[0-9]*)?")


@dataclass(frozen=True)
class AccessPolicy:
    api_key: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.api_key is not None and not _KEY_PATTERN.fullmatch(self.api_key):
            raise InvalidArgumentError(
                "api_key",
                f"expected {API_KEY_VARIABLE} to have {_MIN_KEY_LENGTH} or more ASCII "
                f"characters, and no spaces",
            )

    def validate_address(self, address: str) -> None:
        """Raise if the server may not listen on the IP address `address`."""
        if not (self.api_key or _is_loopback(address)):
            raise InvalidArgumentError(
                "host",
                f"other machines can reach `host` {address}, so it needs an API key. Set "
                f"{API_KEY_VARIABLE} to a secret of {_MIN_KEY_LENGTH} or more characters",
            )

    def validate_request(self, headers: Headers, *, is_public: bool) -> None:
        """A public resource tells nothing about the models, so it needs no key."""
        host = headers.get("host", "localhost").lower()
        # A page can make its own name resolve to loopback (DNS rebinding), but it has no key.
        if not self.api_key:
            match = _HOST_PATTERN.fullmatch(host)
            if not (match and _is_loopback(match[1] or match[2])):
                raise HttpError(
                    HTTPStatus.FORBIDDEN,
                    f"without an API key, the Host header must be localhost or a loopback "
                    f"address; got {host}",
                )
        origin = headers.get("origin")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            raise HttpError(
                HTTPStatus.FORBIDDEN, f"requests from pages of another Origin are refused: {origin}"
            )
        if self.api_key and not is_public:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_valid = hmac.compare_digest(key.strip().encode(), self.api_key.encode())
            if not (is_valid and scheme.lower() == "bearer"):
                raise HttpError(
                    HTTPStatus.UNAUTHORIZED,
                    "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'",
                )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
