"""Labels and sources as names that any file system accepts, and that cannot traverse a path."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from dnnpipe.infer.stdin import STDIN
from dnnpipe.utils.manifest import hash_bytes
from dnnpipe.utils.urls import is_url

DIGEST_LENGTH = 8
_MAX_NAME_BYTES = 200
_FORBIDDEN_CHARACTER = re.compile(r'[\x00-\x1f\x7f-\x9f<>:"/\\|?*\u2028-\u202e\u2066-\u2069]')
_WINDOWS_DEVICE_NAME = re.compile(r"(con|prn|aux|nul|com[0-9]|lpt[0-9])(\.|$)", re.I)


def sanitize_file_name(text: str) -> str:
    name = _FORBIDDEN_CHARACTER.sub("_", text)[:_MAX_NAME_BYTES]
    while len(os.fsencode(name)) > _MAX_NAME_BYTES:
        name = name[:-1]
    name = re.sub(r"^[. ]|[. ]$", "_", name)
    return f"_{name}" if not name or _WINDOWS_DEVICE_NAME.match(name) else name


def create_directory_names(labels: Sequence[str]) -> list[str]:
    """One for each label, distinct even on a case-insensitive file system."""
    names = [sanitize_file_name(label) for label in labels]
    keys = [unicodedata.normalize("NFC", name).casefold() for name in names]
    key_counts = Counter(keys)
    return [
        name if key_counts[key] == 1 else f"{name}-{hash_bytes(os.fsencode(label))[:DIGEST_LENGTH]}"
        for label, name, key in zip(labels, names, keys, strict=True)
    ]


def get_output_stem(source_name: str) -> str:
    if source_name == STDIN:
        return "stdin"
    if is_url(source_name):  # It is redacted to its host, whose dots start no suffix.
        return sanitize_file_name(source_name.partition("://")[2])
    file_name = re.split(r"[/\\]", source_name.rstrip("/"))[-1]
    return sanitize_file_name(os.path.splitext(file_name)[0])  # noqa: PTH122
