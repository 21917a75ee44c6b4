"""dnnpipe cache info and dnnpipe cache clear"""

import json
from dataclasses import asdict

import typer

from dnnpipe.cli.common import TableOrJson, print_line
from dnnpipe.utils.cache import clear_caches, measure_caches
from dnnpipe.utils.logging import logger

app = typer.Typer(
    help="Show or remove the cached copies of your images and models.", no_args_is_help=True
)


@app.command("info")
def show_caches(format: TableOrJson = "table") -> None:
    """Show each cache's directory, content and size."""
    usages = measure_caches()
    if format == "json":
        print(json.dumps([asdict(usage) for usage in usages], indent=1), flush=True)
        return
    from dnnpipe.reporting.cache import format_cache_table

    print(format_cache_table(usages), flush=True)


@app.command("clear")
def remove_caches() -> None:
    """Remove everything in the caches. Datasets, runs and models are not touched."""
    from rich.filesize import decimal as format_size

    initial_bytes = _count_cached_bytes()
    clear_caches()
    remaining_bytes = _count_cached_bytes()
    print_line(f"removed {format_size(max(initial_bytes - remaining_bytes, 0))}")
    if remaining_bytes:
        logger.warning(
            f"{format_size(remaining_bytes)} remain, which a running command is writing; "
            f"clear again when it has ended"
        )
        raise typer.Exit(1)


def _count_cached_bytes() -> int:
    return sum(usage.byte_count for usage in measure_caches())
