"""Recognizing URLs, and showing them without their secrets."""

import re
from collections.abc import Iterable
from pathlib import Path

_URL = re.compile(r"([a-z][a-z0-9+.-]+)://", re.I)
# Also with a space before it, or with one slash, as `pathlib` leaves it.
_URL_LIKE = re.compile(r"\s*(?:([a-z][a-z0-9+.-]+)://|(rt[sm]p\w*|https?):[/\\]+)", re.I)
_AUTHORITY = re.compile(r"[^/?#]*")
_HOST_AND_PORT = re.compile(r"([\w.-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?", re.I)
_HIDDEN_HOST = "..."


def is_url(name: str) -> bool:
    return bool(_URL.match(name))


def resembles_url(name: str) -> bool:
    """Whether it must be redacted, even if it cannot be opened as a URL."""
    return bool(_URL_LIKE.match(name))


def redact_url(url: str) -> str:
    """Only the scheme, host and port: cameras take passwords and tokens in every other part.

    People leave `@`, `/`, `?` and `#` unescaped in passwords. Where an `@` follows one of the
    others, what looks like the host may be part of a password, so it is hidden too.
    """
    match = _URL_LIKE.match(url)
    assert match
    scheme = match[1] or match[2]
    remainder = url[match.end() :]
    authority = _AUTHORITY.findall(remainder)[0]
    host = authority.rpartition("@")[2]
    if "@" in remainder[len(authority) :] or not _HOST_AND_PORT.fullmatch(host):
        host = _HIDDEN_HOST
    return f"{scheme}://{host}"


def redact_urls(text: str, candidates: Iterable[str]) -> str:
    """`text` with each URL among `candidates` redacted, also where it was taken for a path."""
    matches = filter(None, map(_URL_LIKE.search, candidates))
    urls = {match.string[match.start() :].lstrip() for match in matches}
    for url in sorted(urls, key=len, reverse=True):
        for spelling in (url, repr(url)[1:-1], str(Path(url))):
            text = text.replace(spelling, redact_url(url))
    return text
