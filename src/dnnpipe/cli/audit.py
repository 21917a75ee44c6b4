"""dnnpipe audit"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from dnnpipe.cli.common import Columns, TableOrJson, Weights, parse_columns
from dnnpipe.utils.logging import logger


def audit(
    data: Annotated[
        Path,
        Argument(
            metavar="DATA",
            help="A dataset, a run directory for its splits, or a directory that serve --collect "
            "filled.",
        ),
    ],
    report: Annotated[
        Path | None,
        Option(
            metavar="FILE.html",
            help="Write a page on which to keep, relabel or drop each image, and download a label "
            "table.",
        ),
    ] = None,
    collected: Annotated[
        Path | None,
        Option(
            metavar="DIR", help="Also list what serve --collect stored here, to add it to DATA."
        ),
    ] = None,
    format: TableOrJson = "table",
    force: Annotated[bool, Option("--force", help="Replace the report if it exists.")] = False,
    columns: Columns = None,
    weights: Weights = None,
    device: Annotated[
        str | None,
        Option(metavar="NAME", help="Run on cpu, cuda, cuda:N or mps. Default: the fastest."),
    ] = None,
) -> None:
    """Find likely wrong labels, duplicates, leaks and bad images. It changes no file.

    The exit code is 1 if some images could not be read.
    """
    from dnnpipe.reporting.audit import format_audit
    from dnnpipe.workflows.audit import audit

    result = audit(
        data,
        collected=collected,
        report=report,
        force=force,
        columns=parse_columns(columns),
        weights=weights,
        device=device,
    )
    print(result.to_json() if format == "json" else format_audit(result), flush=True)
    if report:
        logger.info(f"wrote {report}; open it in a browser to review the images")
    elif result.issues:
        logger.info("to see these images and correct them, add `report=review.html`")
    if result.failures:
        raise Exit(1)
