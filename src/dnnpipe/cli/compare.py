"""dnnpipe compare"""

import math
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from dnnpipe.cli.common import (
    Backend,
    Columns,
    Precision,
    TableOrJson,
    Target,
    Threads,
    parse_columns,
)
from dnnpipe.cli.evaluate import Dataset, SplitName
from dnnpipe.errors import InvalidArgumentError
from dnnpipe.utils.logging import logger

_POINT_DECIMALS = 9


def compare(
    old: Annotated[Path, Argument(metavar="OLD.onnx", help="The model file that is in use.")],
    new: Annotated[Path, Argument(metavar="NEW.onnx", help="The one that may replace it.")],
    data: Dataset,
    max_drop: Annotated[
        float | None,
        Option(
            metavar="POINTS",
            help="Fail on a regression: exit with 1 if the accuracy drops by more than this many "
            "percentage points. 0 fails on any drop.",
        ),
    ] = None,
    split: SplitName = None,
    backend: Backend = None,
    target: Target = None,
    precision: Precision = "auto",
    threads: Threads = None,
    format: TableOrJson = "table",
    report: Annotated[
        Path | None,
        Option(
            metavar="FILE.html", help="Write a page with the images that were fixed and broken."
        ),
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace the report if it exists.")] = False,
    columns: Columns = None,
) -> None:
    """Compare two models on the same images: accuracy, changed images, speed and size.

    The exit code is 1 if some images could not be read, or if the drop exceeds --max-drop.
    """
    from dnnpipe.reporting.comparison import format_comparison
    from dnnpipe.workflows.comparison import compare

    if max_drop is not None and not 0 <= max_drop < math.inf:
        raise InvalidArgumentError(
            "max_drop", f"expected `max_drop` to be 0 or more percentage points, got {max_drop:g}"
        )
    result = compare(
        old,
        new,
        data,
        backend,
        target,
        precision=precision,
        threads=threads,
        split=split,
        report=report,
        force=force,
        columns=parse_columns(columns),
    )
    print(result.to_json() if format == "json" else format_comparison(result), flush=True)
    if report:
        logger.info(f"wrote {report}")
    drop = round(-100 * result.difference, _POINT_DECIMALS)
    if max_drop is not None and drop > max_drop:
        logger.error(
            f"the accuracy dropped by {drop:.3g} points, which exceeds --max-drop {max_drop:g} "
            f"whether or not that is chance"
        )
        raise Exit(1)
    if result.failures:
        raise Exit(1)
