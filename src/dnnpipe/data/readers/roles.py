"""The `columns` parameter, which assigns a table's columns to roles."""

from collections.abc import Mapping

from dnnpipe.errors import InvalidArgumentError

ROLES = ("path", "label", "split", "group")
NO_COLUMN = "none"
ColumnNames = Mapping[str, str]
"""The column that the user has named for each of some ROLES."""


def validate_column_names(columns: ColumnNames) -> None:
    if not isinstance(columns, Mapping):
        raise InvalidArgumentError(
            "columns", f"expected `columns` to map roles to column names, got {columns!r}"
        )
    for role, name in columns.items():
        if role not in ROLES or not name or not isinstance(name, str):
            raise InvalidArgumentError(
                "columns",
                f"expected `columns` to assign a column's name to one of the roles "
                f"{', '.join(ROLES)}; got {role}={name}",
            )
