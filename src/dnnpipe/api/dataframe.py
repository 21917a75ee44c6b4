"""`to_dataframe`: predictions as a table."""

from collections.abc import Iterable
from typing import Any

from dnnpipe.data.failure import Failure
from dnnpipe.errors import InvalidArgumentError
from dnnpipe.infer.prediction import Prediction
from dnnpipe.utils.display import create_dataframe

_REQUIRED_COLUMNS = ("source", "label", "score", "error")


def to_dataframe(results: Iterable[Prediction | Failure]) -> Any:
    """Collect the results of `Classifier.classify_many` in a pandas DataFrame.

    Args:
        results: Predictions and failures.

    Returns:
        A row for each, with `source`, `label`, `score` and `error`. Where they apply, it also has
        `frame`, `region`, `labels`, `ood`, `ood_score`, and `label_2`, `score_2` and so on.

    Raises:
        MissingExtraError: pandas is not installed. It is in the `tools` extra.
    """
    rows = list(map(_create_row, results if isinstance(results, Iterable) else [results]))
    columns = dict.fromkeys([*_REQUIRED_COLUMNS, *(name for row in rows for name in row)])
    return create_dataframe(rows, list(columns))


def _create_row(result: object) -> dict[str, object]:
    if isinstance(result, Failure):
        return {"source": result.source, "error": result.error}
    if not isinstance(result, Prediction):
        raise InvalidArgumentError(
            "results", f"expected `results` to hold predictions, got {type(result).__name__}"
        )
    row = {
        "source": result.source,
        "label": result.label,
        "score": result.score,
        "frame": result.frame,
        "region": result.region,
        "labels": None if result.matches is None else list(result.labels),
        "ood": None if result.ood_score is None else result.ood,
        "ood_score": result.ood_score,
    }
    for rank, entry in enumerate(result.top[1:], 2):
        row |= {f"label_{rank}": entry.label, f"score_{rank}": entry.score}
    return {name: value for name, value in row.items() if value is not None}
