import csv
import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dnnpipe.data.failure import Failure
from dnnpipe.infer.prediction import ClassScore, Prediction
from dnnpipe.infer.sinks.text import TEXT_SINKS, RowLayout
from dnnpipe.models.runtime import Runtime

RUNTIME = Runtime("openvino", "cpu", "bf16", "openvino 2026")
RUNTIME_FIELDS = {"backend": "openvino", "target": "cpu", "precision": "bf16"}


def format_rows(format, source="a.jpg", label="cat"):
    stream = io.StringIO()
    top = ClassScore(label, 0, 0.75), ClassScore("dog", 1, 0.25)
    with TEXT_SINKS[format](stream, RowLayout([label, "dog"], top_k=5)) as sink:
        sink.write_prediction(Prediction(source, top, np.zeros(2), RUNTIME))
        sink.write_failure(Failure("b.jpg", "empty"))
    return stream.getvalue()


def test_table():
    assert format_rows("table").splitlines() == [
        " score  label  source",
        " 75.0%  cat    a.jpg",
        " 25.0%  dog",
        " error         b.jpg: empty",
    ]


def test_csv():
    assert format_rows("csv", 'é, "猫".jpg').splitlines() == [
        "source,label,score,label_2,score_2,backend,target,precision,error",
        '"é, ""猫"".jpg",cat,0.750000,dog,0.250000,openvino,cpu,bf16,',
        "b.jpg,,,,,,,,empty",
    ]


@given(st.text(), st.text())
def test_jsonl_returns_any_text_unchanged(source, label):
    top = [{"label": label, "index": 0, "score": 0.75}, {"label": "dog", "index": 1, "score": 0.25}]
    assert [json.loads(line) for line in format_rows("jsonl", source, label).splitlines()] == [
        {"source": source, "label": label, "score": 0.75, "top": top, **RUNTIME_FIELDS},
        {"source": "b.jpg", "error": "empty"},
    ]


@pytest.mark.parametrize(("label", "cell"), [("=1+1", "'=1+1"), ("@x", "'@x"), ("-1", "-1")])
def test_no_cell_is_a_formula(label, cell):
    assert list(csv.reader(io.StringIO(format_rows("csv", label=label))))[1][1] == cell


@pytest.mark.parametrize("format", TEXT_SINKS)
def test_no_name_controls_the_terminal(format):
    text = format_rows(format, "\x1b[2J\r\x9b\udcff.jpg")
    assert text.replace("\n", "").isprintable()
