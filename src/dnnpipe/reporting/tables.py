"""Plain-text tables for the terminal."""

import io
import textwrap
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text

from dnnpipe.utils.logging import escape_unprintable

_WRAP_WIDTH = 70
# Wider than any table, so that rich never shrinks a column and truncates its cells.
_CONSOLE_WIDTH = 1_000_000


class Column(NamedTuple):
    """A column of a table.

    Attributes:
        header: The heading. It may have several lines.
        align: The alignment of the heading and the cells.
        wrap: Whether long cells are wrapped at spaces. Set it for prose, not for paths or labels.
    """

    header: str
    align: Literal["left", "right"] = "left"
    wrap: bool = False


def format_table(columns: Sequence[Column], rows: Iterable[Sequence[object]]) -> str:
    """Render `rows` with no color, borders, trailing spaces or final newline.

    A cell is shown as `str(cell)` with its control characters escaped, and is never truncated or
    parsed as markup. The result does not depend on the terminal.
    """
    table = Table(box=None, pad_edge=False)
    for column in columns:
        header = "\n".join(map(escape_unprintable, column.header.split("\n")))
        table.add_column(Text(header), justify=column.align, no_wrap=True)
    for row in rows:
        cells = zip(row, columns, strict=True)
        table.add_row(*(_format_cell(cell, wrap=column.wrap) for cell, column in cells))

    output = io.StringIO()
    console = Console(
        file=output,
        width=_CONSOLE_WIDTH,
        color_system=None,
        force_terminal=False,
        force_jupyter=False,
        legacy_windows=False,
    )
    console.print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def _format_cell(cell: object, *, wrap: bool) -> Text:
    text = escape_unprintable(str(cell))
    if wrap:
        text = textwrap.fill(text, _WRAP_WIDTH, break_long_words=False, break_on_hyphens=False)
    return Text(text)
