"""The parts of `classify --ray` that need no cluster. tests/matrix/test_ray.py starts real ones."""

import os
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from dnnpipe import InvalidArgumentError, OutputError, OutputExistsError
from dnnpipe.infer.loader import create_session
from dnnpipe.infer.postprocess import PredictOptions
from dnnpipe.infer.predictor import Predictor
from dnnpipe.infer.ray.driver import plan_workers
from dnnpipe.infer.ray.results import create_result_table, update_results
from dnnpipe.infer.ray.storage import list_input_files, read_input_file
from dnnpipe.models.model_file import read_model_file
from tests.helpers import create_color_image, edit_model, run_cli, write_classes, write_file


def classify_into(output_directory, model_path, *sources, force=False, **predict_options):
    """As `classify_on_ray`, with the shards classified in this process."""
    model = read_model_file(model_path)
    options = PredictOptions(**predict_options)

    def classify_files(files):
        predictor = Predictor(create_session(model), options)
        results = predictor.predict_stream(map(read_input_file, files))
        return nullcontext([create_result_table(files, results, model.metadata)])

    files = [file for source in sources for file in list_input_files(source)]
    return update_results(
        output_directory, files, classify_files, model=model, options=options, force=force
    )


def read_labels(output_directory):
    rows = parquet.read_table(output_directory).to_pylist()
    return sorted(("/".join(Path(row["source"]).parts[-2:]), row["label"]) for row in rows)


@pytest.fixture
def images(tmp_path):
    return write_classes(tmp_path / "images", 1)


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def test_the_parquet_schema_is_the_released_one(model, images, output_directory):
    classify_into(output_directory, model, images)
    [row, *_] = parquet.read_table(output_directory).to_pylist()
    released_columns = "source label score top labels backend target precision error stamp"
    assert set(released_columns.split()) <= set(row)
    assert list(row["top"][0]) == ["label", "index", "score"]


def test_rows_of_a_model_with_an_ood_score(ood_model, tmp_path, output_directory, logs):
    images = write_classes(tmp_path / "images", 1)
    for index in range(60):
        write_file(images / "blank" / f"{index}.png", np.full((32, 40, 3), index, np.uint8))
    write_file(images / "broken.png", b"half")
    classify_into(output_directory, ood_model, images)
    rows = parquet.read_table(output_directory).to_pylist()
    assert Counter((row["label"] == "unknown", row["ood"]) for row in rows) == {
        (True, True): 60,
        (False, False): 3,
        (False, None): 1,
    }
    assert logs.text.count("drifted") == 1
    assert classify_into(output_directory, ood_model, images, ood_threshold=1).skipped == 63
    with pytest.raises(OutputExistsError):
        classify_into(output_directory, ood_model, images, ood_threshold="off")


def test_a_rerun_classifies_only_new_changed_or_failed_files(
    model, images, output_directory, monkeypatch
):
    write_file(images / "red/1.png", b"half")
    first = classify_into(output_directory, model, images, images / "red")
    assert (first.classified, first.skipped, first.failed) == (3, 0, 1)
    assert classify_into(output_directory, model, images / "red" / ".." / "blue").skipped == 1
    assert len(read_labels(output_directory)) == 4

    write_file(images / "red/1.png", create_color_image("red", 1))
    write_file(images / "blue/0.png", create_color_image("green", 5))
    write_file(images / os.fsdecode(b"blue/\xff.png"), create_color_image("blue", 2))
    monkeypatch.chdir(images)
    second = classify_into(output_directory, model, ".")
    assert (second.classified, second.skipped, second.failed) == (3, 2, 0)
    assert read_labels(output_directory) == [
        ("blue/0.png", "green"),
        ("blue/\\udcff.png", "blue"),
        ("green/0.png", "green"),
        ("red/0.png", "red"),
        ("red/1.png", "red"),
    ]


def test_results_are_never_mixed_or_replaced_without_force(
    model, images, output_directory, tmp_path
):
    classify_into(output_directory, model, f"file://{images}")
    other_model = edit_model(
        model, tmp_path / "m.onnx", lambda _, metadata: metadata.update(labels=list("abc"))
    )
    for path, options in [(other_model, {}), (model, {"top_k": 2}), (model, {"min_score": 0.5})]:
        with pytest.raises(OutputExistsError):
            classify_into(output_directory, path, images, **options)
    classify_into(output_directory, other_model, images, force=True)
    assert [label for _, label in read_labels(output_directory)] == list("abc")

    parquet.write_table(pyarrow.table({"mine": [1]}), output_directory / "mine.parquet")
    with pytest.raises(OutputError, match=r"mine\.parquet"):
        classify_into(output_directory, model, images, force=True)


def test_a_rerun_may_give_a_number_as_another_type(model, images, output_directory):
    classify_into(output_directory, model, images, min_score=0)
    assert classify_into(output_directory, model, images, min_score=np.float32(0)).skipped == 3


def test_a_missing_uri_is_an_invalid_input(tmp_path):
    with pytest.raises(InvalidArgumentError) as raised:
        list(list_input_files(f"file://{tmp_path}/missing"))
    assert raised.value.parameter == "inputs"


@given(st.lists(st.integers(1, 96), min_size=1, max_size=5), st.none() | st.integers(1, 200))
def test_the_workers_fit_the_nodes_and_leave_few_cores_idle(core_counts, max_threads):
    nodes = [{"CPU": count} for count in [0, *core_counts]]
    worker_count, thread_count = plan_workers(nodes, max_threads, uses_gpu=False)
    limit = max_threads or float("inf")
    assert 1 <= worker_count <= sum(count // thread_count for count in core_counts)
    assert 0.75 * min(sum(core_counts), limit) <= worker_count * thread_count <= limit


def test_each_gpu_gets_a_worker_and_a_large_machine_gets_few():
    assert plan_workers([{"CPU": 16, "GPU": 4}, {"CPU": 8}], None, uses_gpu=True) == (4, 4)
    assert plan_workers([{"CPU": 64}], None, uses_gpu=False) == (8, 8)
    assert plan_workers([{"CPU": 64}, {"CPU": 3}], None, uses_gpu=False)[0] < 24


@pytest.mark.parametrize(
    ("arguments", "expected_term"),
    [
        (["--ray"], "--out"),
        (["--ray", "--out", "o", "--sort-into", "s"], "--sort-into"),
        (["--ray", "ray://127.0.0.1:1", "--out", "o"], "Ray Client"),
    ],
)
def test_invalid_options_exit_2_and_write_nothing(
    model, colors, tmp_path, arguments, expected_term
):
    result = run_cli("classify", model, colors, *arguments, cwd=tmp_path)
    assert (result.returncode, expected_term in result.stderr) == (2, True), result.stderr
    assert not list(tmp_path.iterdir())
