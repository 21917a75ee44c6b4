"""Splitting a table's cells into labels, and telling which spellings are one class."""

import json
import re
import unicodedata
from collections.abc import Collection
from contextlib import suppress

from dnnpipe.errors import DatasetError
from dnnpipe.utils.logging import escape_unprintable

_MISSING_VALUES = ("#n/a", "#ref!", "#value!", "n/a", "na", "nan", "null", "<na>", "-", "?")
_LIST = re.compile(r"\[.*\]|\{.*\}")
_DEFINITE_SEPARATOR = r"(?<!&amp);|\|"
_NUMBER_WITH_DECIMAL_COMMA = re.compile("[0-9]+(,[0-9]+)?")
_OBJECT_START = re.compile(r"""[\[{\s]*\{\s*(['"]).*?\1\s*:""")
_QUOTED = re.compile(r"""(['"])(.*?)\1""")
_BINARY_DIGIT = re.compile(r"[01](\.0?)?")
# Cells with this many different numbers of parts are lists, in a column called `labels`.
_MIN_LIST_LENGTH_VARIETY = 3
_MAX_QUOTED_LENGTH = 80

LabelsByCell = dict[str, tuple[str, ...]]


def is_missing_value(cell: str) -> bool:
    return cell.casefold() in _MISSING_VALUES


def split_label_cells(cells: Collection[str], *, has_plural_name: bool) -> LabelsByCell:
    """The labels in each of a column's distinct cells.

    A list, a semicolon or a bar always separates. A comma or a space may be part of a name, so it
    does only where the parts are seen to be labels: they also stand alone, or combine freely.

    Args:
        cells: The distinct cells.
        has_plural_name: Whether the column has a name such as `labels` or `tags`.
    """
    if any(_LIST.fullmatch(cell) or re.search(_DEFINITE_SEPARATOR, cell) for cell in cells):
        return {cell: _parse_cell(cell) for cell in cells}
    if has_plural_name or not all(map(_NUMBER_WITH_DECIMAL_COMMA.fullmatch, cells)):
        for separator in (",", " "):
            parts_by_cell = {cell: _split_cell(cell, separator) for cell in cells}
            if _are_parts_labels(parts_by_cell, separator, has_plural_name=has_plural_name):
                return parts_by_cell
    return {cell: (cell,) for cell in cells}


def parse_json_labels(cell: str) -> tuple[str, ...] | None:
    """The names in a JSON list, or in Label Studio's `{"choices": [...]}`; else None."""
    with suppress(ValueError, RecursionError):
        value = json.loads(cell)
        if isinstance(value, dict):
            value = value.get("choices")
        if isinstance(value, list) and all(isinstance(name, str) for name in value):
            return tuple(name.strip() for name in value if name.strip())
    return None


def normalize_value(text: str) -> str:
    """A key that is the same whatever the letter case or spacing, and for `1.0` as for `1`."""
    key = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return re.sub(r"^([0-9]+)[.,]0+$", r"\1", key)


class ClassNameResolver:
    """Gives each class one spelling. `Cat` beside `cat` is an error, but `A` and `a` can differ."""

    def __init__(self) -> None:
        self._first_occurrences: dict[str, tuple[str, str]] = {}

    def resolve_label(self, label: str, location: str) -> str:
        """The first spelling of its class. `location` names the table and line, for errors."""
        if escape_unprintable(label) != label:
            raise DatasetError(f"{location}: the label '{label}' has a control character in it")
        composed_label = unicodedata.normalize("NFC", label)
        key = normalize_value(label) if len(composed_label) > 1 else composed_label
        first_label, first_location = self._first_occurrences.setdefault(key, (label, location))
        if unicodedata.normalize("NFC", first_label) != composed_label:
            raise DatasetError(
                f"{location}: cannot tell whether '{label}' is the class '{first_label}' of "
                f"{first_location}. Spell them alike, or less alike"
            )
        return first_label


def _are_parts_labels(
    parts_by_cell: LabelsByCell, separator: str, *, has_plural_name: bool
) -> bool:
    cells = set(parts_by_cell)
    combinations = [set(parts) for parts in parts_by_cell.values() if len(parts) > 1]
    if has_plural_name and separator == "," and any(parts & cells for parts in combinations):
        return True
    distinct_parts = {part for parts in parts_by_cell.values() for part in parts}
    if len(distinct_parts) >= len(cells):  # They do not recombine.
        return False
    do_parts_stand_alone = any(parts <= cells for parts in combinations)
    lengths = set(map(len, parts_by_cell.values()))
    return do_parts_stand_alone or (has_plural_name and len(lengths) >= _MIN_LIST_LENGTH_VARIETY)


def _split_cell(cell: str, separator: str) -> tuple[str, ...]:
    parts = map(str.strip, re.split(separator, cell))
    return tuple(part for part in parts if part and not is_missing_value(part))


def _parse_cell(cell: str) -> tuple[str, ...]:
    """Separated names; a JSON list; or a list, a set or an array as pandas writes it."""
    if not _LIST.fullmatch(cell):
        return _split_cell(cell, _DEFINITE_SEPARATOR)
    if (names := parse_json_labels(cell)) is not None:
        return names
    if _OBJECT_START.match(cell):
        raise DatasetError(
            f"expected class names as labels, got the object {cell[:_MAX_QUOTED_LENGTH]}"
        )
    if quoted_names := _QUOTED.findall(cell):
        return tuple(name.strip() for _, name in quoted_names if name.strip())
    parts = _split_cell(cell[1:-1], "," if "," in cell else " ")
    is_multi_hot = len(parts) > len(set(parts)) and all(map(_BINARY_DIGIT.fullmatch, parts))
    if is_multi_hot:
        raise DatasetError(f"the labels {cell} name no class; give each class a column of its own")
    return parts
