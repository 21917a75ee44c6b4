"""dnnpipe eval"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from dnnpipe.cli.common import (
    Backend,
    Columns,
    Model,
    Precision,
    TableOrJson,
    Target,
    Threads,
    parse_columns,
    parse_ood_threshold,
    suggest_command,
)
from dnnpipe.utils.logging import logger

Dataset = Annotated[
    Path,
    Argument(
        metavar="DATA",
        help="A dataset, whose test split is used, or a run directory, whose held-out images are.",
    ),
]
SplitName = Annotated[
    str | None,
    Option(metavar="NAME", help="Use this split: test, validation or train."),
]
Predictions = Annotated[
    Path | None, Option(metavar="FILE.csv", help="Write a row for each image to this file.")
]
MinPrecision = Annotated[
    float,
    Option(
        metavar="P",
        help="Suggest the confidence threshold (--min-score) at which this fraction of the "
        "accepted predictions is correct.",
    ),
]
Outliers = Annotated[
    str | None,
    Option(
        metavar="DIR",
        help="Images that the model should reject as unknown. Reports how many it does, and the "
        "AUROC.",
    ),
]
OodThreshold = Annotated[
    str | None,
    Option(
        metavar="X",
        help="Count an image as rejected above this out-of-distribution score. The default is 1.",
    ),
]
Robustness = Annotated[
    bool,
    Option(
        "--robustness",
        help="Also measure the accuracy under wrong exposure, blur, noise and other corruptions.",
    ),
]
Report = Annotated[
    Path | None,
    Option(
        metavar="FILE.html",
        help="Write an HTML report with the confusion matrix, the misclassified images and "
        "calibration plots.",
    ),
]


def evaluate(
    model: Model,
    data: Dataset,
    backend: Backend = None,
    target: Target = None,
    precision: Precision = "auto",
    threads: Threads = None,
    format: TableOrJson = "table",
    split: SplitName = None,
    predictions: Predictions = None,
    min_precision: MinPrecision = 0.95,
    outliers: Outliers = None,
    ood_threshold: OodThreshold = None,
    robustness: Robustness = False,
    report: Report = None,
    force: Annotated[
        bool, Option("--force", help="Replace the files to write, if they exist.")
    ] = False,
    columns: Columns = None,
) -> None:
    """Measure a model's accuracy, precision, recall and calibration.

    The exit code is 1 if some images could not be read.
    """
    from dnnpipe.reporting.evaluation import format_evaluation
    from dnnpipe.workflows.evaluation import evaluate

    result = evaluate(
        model,
        data,
        backend,
        target,
        precision=precision,
        threads=threads,
        split=split,
        predictions=predictions,
        min_precision=min_precision,
        outliers=outliers,
        ood_threshold=parse_ood_threshold(ood_threshold),  # type: ignore[arg-type]  # It refuses off.
        robustness=robustness,
        report=report,
        columns=parse_columns(columns),
        force=force,
    )
    print(result.to_json() if format == "json" else format_evaluation(result), flush=True)
    for path in filter(None, (report, predictions)):
        logger.info(f"wrote {path}")
    suggest_command("classify", model, "IMAGES")
    if result.failures:
        raise Exit(1)
