"""The table, JSON Lines and CSV formats. Each row is flushed as soon as it is written."""

import csv
import json
import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TextIO

from rich.cells import cell_len

from dnnpipe.data.failure import Failure
from dnnpipe.infer.prediction import NO_LABEL, UNKNOWN_LABEL, Prediction
from dnnpipe.infer.regions import Region
from dnnpipe.infer.sinks.base import Sink
from dnnpipe.utils.logging import escape_unprintable

if TYPE_CHECKING:
    from dnnpipe.infer.sinks.canvas import Canvas

_SCORE_DIGITS = 6
_RUNTIME_FIELDS = ("backend", "target", "precision")
_MAX_LABEL_WIDTH = 32


@dataclass(frozen=True)
class RowLayout:
    """Which fields the rows can have. A header needs that before the first row."""

    labels: Sequence[str]
    top_k: int = 1
    has_min_score: bool = False
    is_multi_label: bool = False
    has_frames: bool = False
    has_ood_score: bool = False
    has_regions: bool = False


class TextSink(Sink[Sequence[Prediction]]):
    """Rows need no pixels, so a caller can pass each prediction straight to `write_prediction`."""

    def __init__(self, stream: TextIO, layout: RowLayout):
        self._stream = stream
        self._layout = layout

    def prepare(self, canvas: "Canvas") -> Sequence[Prediction]:
        return canvas.predictions

    def write(self, prepared: Sequence[Prediction]) -> None:
        for prediction in prepared:
            self.write_prediction(prediction)

    @abstractmethod
    def write_prediction(self, prediction: Prediction) -> None: ...


class TableSink(TextSink):
    """Aligned by hand, because a `rich.table` needs every row before it prints the first."""

    def __init__(self, stream: TextIO, layout: RowLayout):
        super().__init__(stream, layout)
        texts = ["label", *layout.labels]
        if layout.has_ood_score:
            texts += [_format_rejected_label(UNKNOWN_LABEL, label) for label in layout.labels]
        label_widths = (cell_len(escape_unprintable(text)) for text in texts)
        self._label_width = min(max(label_widths), _MAX_LABEL_WIDTH)
        self._write_line("score", "label", "source")

    def write_prediction(self, prediction: Prediction) -> None:
        source = prediction.source
        if prediction.frame is not None:
            source += f", frame {prediction.frame}"
        if prediction.region:
            source += f", region {prediction.region}"
        if prediction.ood:
            source += f", ood_score {prediction.ood_score:.2f}"
        for rank, (label, score) in enumerate(describe_prediction(prediction)):
            self._write_line(f"{score:.1%}", label, "" if rank else source)
        self._stream.flush()

    def write_failure(self, failure: Failure) -> None:
        self._write_line("error", "", f"{failure.source}: {failure.error}")
        self._stream.flush()

    def _write_line(self, score: str, label: str, source: str) -> None:
        label = escape_unprintable(label)
        padding = " " * (self._label_width - cell_len(label))
        line = f"{score:>6}  {label}{padding}  {escape_unprintable(source)}"
        self._stream.write(line.rstrip() + "\n")


class JsonLinesSink(TextSink):
    def write_prediction(self, prediction: Prediction) -> None:
        self._write_row(create_json_row(prediction, has_min_score=self._layout.has_min_score))

    def write_failure(self, failure: Failure) -> None:
        self._write_row({"source": failure.source, "error": failure.error})

    def _write_row(self, row: dict[str, object]) -> None:
        self._stream.write(json.dumps(row) + "\n")
        self._stream.flush()


class CsvSink(TextSink):
    def __init__(self, stream: TextIO, layout: RowLayout):
        super().__init__(stream, layout)
        columns = ["source", "label", "score"]
        for rank in range(2, min(layout.top_k, len(layout.labels)) + 1):
            columns += [f"label_{rank}", f"score_{rank}"]
        columns += [*_RUNTIME_FIELDS, "error"]
        optional_columns = {
            "unsure": layout.has_min_score,
            "labels": layout.is_multi_label,
            "frame": layout.has_frames,
        }
        columns += [name for name, is_present in optional_columns.items() if is_present]
        if layout.has_ood_score:
            columns += ["ood", "ood_score", "label_1"]
        if layout.has_regions:
            columns += [f"region_{name}" for name in Region._fields]
        self._columns = columns
        self._writer = csv.writer(stream, lineterminator="\n")
        self._writer.writerow(columns)

    def write_prediction(self, prediction: Prediction) -> None:
        cells = prediction.runtime._asdict()
        for rank, entry in enumerate(prediction.top, 1):
            cells[f"label_{rank}"] = entry.label
            cells[f"score_{rank}"] = f"{entry.score:.{_SCORE_DIGITS}f}"
        cells["source"] = prediction.source
        cells["label"] = prediction.label
        cells["score"] = cells["score_1"]
        cells["labels"] = "; ".join(prediction.labels)
        if prediction.unsure:
            cells["unsure"] = prediction.top[0].label
        if prediction.frame is not None:
            cells["frame"] = str(prediction.frame)
        if prediction.ood_score is not None:
            cells["ood"] = str(prediction.ood).lower()
            cells["ood_score"] = f"{prediction.ood_score:.{_SCORE_DIGITS}f}"
        if prediction.region:
            cells.update((f"region_{k}", str(v)) for k, v in prediction.region._asdict().items())
        self._write_row(cells)

    def write_failure(self, failure: Failure) -> None:
        self._write_row({"source": failure.source, "error": failure.error})

    def _write_row(self, cells: dict[str, str]) -> None:
        self._writer.writerow(escape_csv_cell(cells.get(column, "")) for column in self._columns)
        self._stream.flush()


TEXT_SINKS: dict[str, type[TextSink]] = {"table": TableSink, "jsonl": JsonLinesSink, "csv": CsvSink}


def create_json_row(prediction: Prediction, *, has_min_score: bool) -> dict[str, object]:
    top = [e._asdict() | {"score": round(e.score, _SCORE_DIGITS)} for e in prediction.top]
    row: dict[str, object] = {"source": prediction.source}
    if prediction.frame is not None:
        row["frame"] = prediction.frame
    if prediction.region:
        row["region"] = prediction.region
    row.update(label=prediction.label, score=top[0]["score"], top=top)
    if prediction.ood_score is not None:
        row.update(ood=prediction.ood, ood_score=round(prediction.ood_score, _SCORE_DIGITS))
    if has_min_score:
        row["unsure"] = prediction.unsure
    if prediction.matches is not None:
        row["labels"] = prediction.labels
    row.update((name, getattr(prediction.runtime, name)) for name in _RUNTIME_FIELDS)
    return row


def describe_prediction(prediction: Prediction) -> list[tuple[str, float]]:
    """The text and score of each line that shows a prediction in a table or a caption."""
    lines = [(entry.label, entry.score) for entry in prediction.top]
    if prediction.ood or prediction.unsure:
        lines[0] = (
            _format_rejected_label(prediction.label, prediction.top[0].label),
            prediction.score,
        )
    elif prediction.matches is not None:
        lines = [(entry.label, entry.score) for entry in prediction.matches]
        if not lines:
            lines.append((f"({NO_LABEL})", prediction.score))
        if len(prediction.top) > 1:
            rejected = [entry for entry in prediction.top if entry not in prediction.matches]
            lines += [(f"(not {entry.label})", entry.score) for entry in rejected]
    return lines


def _format_rejected_label(label: str, likeliest_class: str) -> str:
    return f"{label} ({likeliest_class}?)"


def escape_csv_cell(cell: str) -> str:
    """A cell that neither a terminal nor a spreadsheet acts on. A number stays a number."""
    # Where the decimal mark is a comma, a spreadsheet starts a new cell at a semicolon.
    cell = re.sub(r";(?=[\s\"]*[=+\-@])", ";'", escape_unprintable(cell))
    is_formula = re.match(r"\s*[=+\-@]", cell) and not re.fullmatch(r"[+-][0-9.]+", cell)
    return f"'{cell}" if is_formula else cell
