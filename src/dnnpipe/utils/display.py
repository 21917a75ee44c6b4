"""Results as pandas DataFrames, and as HTML for notebooks."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

from dnnpipe.errors import explain_missing_extra

_MAX_ROW_COUNT = 30


def create_dataframe(rows: Iterable[Mapping[str, object]], columns: Sequence[str]) -> Any:
    """It has `columns` even if there are no rows."""
    with explain_missing_extra():
        import pandas

    return pandas.DataFrame(list(rows), columns=list(columns))


def format_html_table(
    caption: str, headers: Sequence[str], rows: Sequence[Sequence[object]]
) -> str:
    """Every cell is escaped. A float is shown as a percentage."""

    def format_row(tag: str, cells: Sequence[object]) -> str:
        texts = (f"{c:.1%}" if isinstance(c, float) else "" if c is None else str(c) for c in cells)
        return f"<tr>{''.join(f'<{tag}>{escape(text)}</{tag}>' for text in texts)}</tr>"

    body = "".join(format_row("td", row) for row in rows[:_MAX_ROW_COUNT])
    footer = f"<p>and {len(rows) - _MAX_ROW_COUNT} more</p>" if len(rows) > _MAX_ROW_COUNT else ""
    return (
        f"<p><b>{escape(caption)}</b></p>"
        f"<table><thead>{format_row('th', headers)}</thead><tbody>{body}</tbody></table>{footer}"
    )
