"""Finding a label table's split and group columns, by their values as well as their names."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from dnnpipe.data.readers.roles import NO_COLUMN
from dnnpipe.data.readers.tables.labels import is_missing_value
from dnnpipe.data.sample import Split
from dnnpipe.data.split_names import parse_split
from dnnpipe.errors import DatasetError

BOOLEAN_VALUES = dict.fromkeys(["1", "1.0", "true", "yes", "y", "x"], True)
BOOLEAN_VALUES |= dict.fromkeys(["0", "0.0", "false", "no", "n", "-1", ""], False)

_SPLIT_NAMES = ("subset", "set", "partition", "fold", "dataset", "usage", "phase")
_FLAG_NAME = re.compile(
    r"(?:is|in|for|use)?(train|training|val|valid|validation|test|testing|holdout)"
    r"(?:set|image|data|split)?"
)
_GROUP_NAMES = ("group", "groupid", "groups")
_SUBJECT_NAME = re.compile(
    r"(patient|subject|person|participant|lesion|case|study|specimen|individual|slide|video|clip"
    r"|sequence|track|burst|scene|session)(id|uid|no|nr|num|number)?"
)
_IDENTIFIER_NAME = re.compile(r"(?i:(^|[\W_])u?id)$|[a-z]I[Dd]$")
_IDENTIFIER_VALUE = re.compile(r"([^\W\d]+[-_ ]?)\d+")
# Who labeled an image, and the tool's own numbers, do not make images a group.
_BOOKKEEPING_NAME = re.compile(
    r"annotat|labeler|rater|reviewer|worker|task|job|project|class|label"
)
# With fewer, a column of unknown meaning is an attribute such as the camera.
_MIN_GROUP_COUNT = 10
# In a smaller table, most of the rows may well be for validation.
_MAX_PLAUSIBLE_VALIDATION_COUNT = 10
# Two or three numbers may be codes for the splits. More are folds.
_SPLIT_CODES = ({"0", "1"}, {"0", "1", "2"}, {"1", "2"}, {"1", "2", "3"})


class Column(NamedTuple):
    name: str
    values: Sequence[str]

    @property
    def key(self) -> str:
        return normalize_column_name(self.name)


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def is_split_column(column: Column) -> bool:
    values = list(filter(None, column.values))
    splits = list(filter(None, map(parse_split, values)))
    if "split" in column.key:
        return column.key == "split" or bool(splits) or set(values) in _SPLIT_CODES
    if column.key in _SPLIT_NAMES:
        return bool(splits)
    return len(set(splits)) > 1 and len(splits) > len(values) / 2


def is_flag_column(column: Column) -> bool:
    """Such as `is_test`, with 1 or 0 in each row."""
    if not _FLAG_NAME.fullmatch(column.key):
        return False
    return count_booleans(column) > len(column.values) / 2


def count_booleans(column: Column) -> int:
    return sum(value.casefold() in BOOLEAN_VALUES for value in column.values)


def is_group_name(name: str) -> bool:
    key = normalize_column_name(name)
    return key in _GROUP_NAMES or bool(_SUBJECT_NAME.fullmatch(key))


def find_split_columns(
    columns: Sequence[Column], requested_name: str | None, table: Path
) -> tuple[list[Column], Sequence[str]]:
    """The columns that give the split, if any, and each row's split as it is written."""
    if requested_name is not None:
        columns = _select_column(columns, requested_name, table)
    flag_columns = list(filter(is_flag_column, columns))
    candidates = [
        column
        for column in columns
        if column not in flag_columns and (requested_name or is_split_column(column))
    ]
    candidates = [column for column in candidates if column.key == "split"] or candidates
    if len({tuple(map(parse_split, column.values)) for column in candidates}) > 1:
        raise _create_ambiguity_error("split", candidates, table)
    if candidates:
        return candidates[:1], candidates[0].values
    if not flag_columns:
        return [], []
    flagged_splits = [_get_flagged_split(column) for column in flag_columns]
    rows = zip(*(column.values for column in flag_columns), strict=True)
    splits = [_resolve_flags(dict(zip(flagged_splits, row, strict=True))) for row in rows]
    max_validation_count = max(len(splits) / 2, _MAX_PLAUSIBLE_VALIDATION_COUNT)
    if not requested_name and splits.count("validation") > max_validation_count:
        name = flag_columns[0].name
        raise DatasetError(
            f"{table}: cannot tell whether the column '{name}' marks the validation split, since "
            f"most rows have it. Set `columns` to split={name}, or to split={NO_COLUMN}"
        )
    return flag_columns, splits


def find_group_column(
    columns: Sequence[Column], labels: Sequence[object], requested_name: str | None, table: Path
) -> Column | None:
    """The column whose equal values mark images of one subject, such as `patient_id`."""
    if requested_name is not None:
        return next(iter(_select_column(columns, requested_name, table)), None)
    for column in columns:
        if column.key in _GROUP_NAMES:
            return column
    repeating_columns = [column for column in columns if _groups_rows_within_class(column, labels)]
    candidates = [column for column in repeating_columns if is_group_name(column.name)]
    candidates = candidates or list(filter(_holds_identifiers, repeating_columns))
    # The coarsest grouping serves for all: a patient's images include those of each lesion.
    for column in candidates:
        if all(_is_determined_by_key(other.values, column.values) for other in candidates):
            return column
    if candidates:
        raise _create_ambiguity_error("group", candidates, table)
    return None


def _select_column(columns: Sequence[Column], name: str, table: Path) -> list[Column]:
    matches = [column for column in columns if column.key == normalize_column_name(name)]
    if not matches and name.casefold() != NO_COLUMN:
        names = ", ".join(column.name for column in columns) or "none"
        raise DatasetError(f"{table} has no unused column '{name}'; its unused ones are: {names}")
    return matches[:1]


def _get_flagged_split(column: Column) -> Split:
    return parse_split(_FLAG_NAME.findall(column.key)[0]) or "test"


def _resolve_flags(flags: Mapping[Split, str]) -> str:
    """A row's split; or, if its flags are unclear, their text, for the error to quote."""
    booleans = {split: BOOLEAN_VALUES.get(value.casefold()) for split, value in flags.items()}
    flagged_splits = [split for split, is_set in booleans.items() if is_set]
    if None in booleans.values() or len(flagged_splits) > 1:
        return ", ".join(flags.values())
    # A row with no flag is in the first split that has no column.
    unflagged_splits = [split for split in ("train", "test", "validation") if split not in flags]
    return next(iter(flagged_splits or unflagged_splits), "")


def _groups_rows_within_class(column: Column, labels: Sequence[object]) -> bool:
    """Its values repeat, and are not just the labels under other names."""
    counts = Counter(value for value in column.values if _is_present(value))
    return 1 < len(counts) < counts.total() and not _is_determined_by_key(labels, column.values)


def _holds_identifiers(column: Column) -> bool:
    values = set(filter(_is_present, column.values))
    if len(values) < _MIN_GROUP_COUNT or _BOOKKEEPING_NAME.search(column.key):
        return False
    prefixes = {match and match[1] for match in map(_IDENTIFIER_VALUE.fullmatch, values)}
    is_named = column.key != "id" and _IDENTIFIER_NAME.search(column.name)
    return bool(is_named) or (len(prefixes) == 1 and None not in prefixes)


def _is_determined_by_key(keys: Sequence[object], values: Sequence[str]) -> bool:
    """Whether rows with the same key always have the same value."""
    pairs = {(key, value) for key, value in zip(keys, values, strict=True) if key != "" and value}
    return len(pairs) == len({key for key, _ in pairs})


def _is_present(value: str) -> bool:
    return bool(value) and not is_missing_value(value)


def _create_ambiguity_error(role: str, candidates: Sequence[Column], table: Path) -> DatasetError:
    first, second, *_ = (column.name for column in candidates)
    return DatasetError(
        f"{table}: cannot tell whether the {role} is in the column '{first}' or '{second}'. "
        f"Set `columns` to {role}=NAME, or to {role}={NO_COLUMN}"
    )
