"""Label files, which name a model's or a dataset's classes."""

import ast
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from dnnpipe.errors import DatasetError
from dnnpipe.utils.logging import escape_unprintable

MAX_NAMES_BYTES = 16 * 2**20
_INDEX_THEN_NAME = re.compile(r"([0-9]{1,9})(?:\s*[:,;=]\s*|[.)]?\s+(?:- +)?)(\S.*)")
_NAME_THEN_INDEX = re.compile(r"(.*?\S)[\s:,;=]+([0-9]{1,9})")
_QUOTED = re.compile(r"""(['"])(.*)\1,?""")
_LITERAL_START = re.compile(r"""\{|\[\s*['"\[]""")
_CONTAINER_KEYS = ("id2label", "labels", "classes", "names")
# With fewer distinct names than this after the numbers, those are part of the names: "2 stars".
_MIN_DISTINCT_FRACTION = 0.9
# Numbers far above the line count are part of the names too: "0 km", "50 km".
_MAX_INDEX_PER_LINE = 2

_Entry = tuple[int, str]
"""A class's index and name."""


def read_class_names(path: Path) -> list[str]:
    """The names in the order of their indices."""
    return [name for _, name in sorted(read_label_map(path).items())]


def read_label_map(path: Path) -> dict[int, str]:
    """Each index's name: from one name a line, numbered lines, or a JSON or Python literal."""
    text = _read_text(path)
    is_literal = path.suffix.lower() == ".json" or _LITERAL_START.match(text)
    entries = _parse_literal(text, path) if is_literal else _parse_lines(text)
    if not entries:
        raise DatasetError(f"{path} is empty; expected the names of the classes")
    indices = sorted(index for index, _ in entries)
    first_index = min(indices[0], 1)
    for expected_index, index in enumerate(indices, first_index):
        if index != expected_index:
            problem = f"{index} twice" if index < expected_index else f"no {expected_index}"
            raise DatasetError(f"{path} numbers its classes, but it has {problem}")
    validate_class_names([name for _, name in entries], str(path))
    return dict(entries)


def validate_class_names(names: list[str], source: str) -> list[str]:
    for name in names:
        if not name.strip():
            raise DatasetError(f"{source}: the name '{name}' is empty")
        if escape_unprintable(name) != name:
            raise DatasetError(f"{source}: the name '{name}' has a control character in it")
    return names


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_NAMES_BYTES + 1)
        if len(data) > MAX_NAMES_BYTES:
            raise DatasetError(f"{path} is too large for a list of classes")
        return data.decode("utf-8-sig").strip()
    except OSError as error:
        raise DatasetError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise DatasetError(f"{path} is not UTF-8; save it with that encoding") from error


def _parse_lines(text: str) -> list[_Entry]:
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    entries = [(index, _strip_quotes(name)) for index, name in _split_indices(lines)]
    indices = {index for index, _ in entries}
    is_numbered = (
        (0 in indices or indices == set(range(1, len(lines) + 1)))
        and max(indices, default=0) < _MAX_INDEX_PER_LINE * len(lines)
        and len({name for _, name in entries}) >= _MIN_DISTINCT_FRACTION * len(lines)
    )
    return entries if is_numbered else list(enumerate(lines))


def _split_indices(lines: list[str]) -> list[_Entry]:
    """Empty unless every line starts with a number, or every line ends with one."""
    matches = list(filter(None, map(_INDEX_THEN_NAME.fullmatch, lines)))
    if len(matches) == len(lines):
        return [(int(match[1]), match[2]) for match in matches]
    matches = list(filter(None, map(_NAME_THEN_INDEX.fullmatch, lines)))
    entries = [(int(match[2]), match[1]) for match in matches]
    return entries if {index for index, _ in entries} == set(range(len(lines))) else []


def _strip_quotes(name: str) -> str:
    match = _QUOTED.fullmatch(name)
    return match[2] if match else name


def _parse_literal(text: str, path: Path) -> list[_Entry]:
    document: object = None
    for parse in (ast.literal_eval, json.loads):
        with suppress(MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
            document = parse(text)
    # Keras and torchvision give each class a WordNet id and then a name.
    items = [
        (index, name[-1] if isinstance(name, list) and name else name)
        for index, name in _get_items(_unwrap_container(document))
    ]
    is_valid = all(str(index).isdecimal() and isinstance(name, str) for index, name in items)
    if not items or not is_valid:
        raise DatasetError(
            f"expected {path} to be a list of names, or a dictionary from indices to names"
        )
    return [(int(index), name) for index, name in items]


def _unwrap_container(document: object) -> object:
    if isinstance(document, dict):
        for key in _CONTAINER_KEYS:
            if isinstance(document.get(key), (dict, list)):
                return document[key]
    return document


def _get_items(container: object) -> list[tuple[Any, Any]]:
    """The indices and names of a list, or of a dictionary in either direction."""
    if isinstance(container, list):
        return list(enumerate(container))
    if not isinstance(container, dict):
        return []
    has_index_keys = all(str(key).isdecimal() for key in container)
    has_index_values = all(isinstance(value, int) for value in container.values())
    if has_index_keys and not has_index_values:
        return list(container.items())
    return [(index, name) for name, index in container.items()]
