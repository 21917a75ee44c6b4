"""The table of `dnnpipe cache info`."""

from rich.filesize import decimal

from dnnpipe.reporting.tables import Column, format_table
from dnnpipe.utils.cache import CacheUsage

_COLUMNS = (
    Column("size", "right"),
    Column("files", "right"),
    Column("directory"),
    Column("content", wrap=True),
)


def format_cache_table(usages: list[CacheUsage]) -> str:
    rows = [
        (decimal(usage.byte_count), f"{usage.file_count:,}", usage.path, usage.content)
        for usage in usages
    ]
    return format_table(_COLUMNS, rows)
