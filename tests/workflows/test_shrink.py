"""Real training, export and evaluation. A formula stands in for throughput, so nothing is timed."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dnnpipe
from dnnpipe import (
    BackendError,
    DatasetError,
    InvalidArgumentError,
    ModelFileError,
    NothingFasterError,
)
from dnnpipe.data.image.resize import ResizeConfig, parse_size
from dnnpipe.export import throughput
from dnnpipe.export.accuracy import measure_accuracy_drop
from dnnpipe.models.metadata import BaseMetadata
from dnnpipe.reporting.shrink import format_candidate_table, format_shrink_summary
from dnnpipe.runs.directory import RunDirectory
from dnnpipe.train.checkpoint import load_classifier
from dnnpipe.train.config_io import TrainSettings
from dnnpipe.utils.manifest import UserFileError
from dnnpipe.workflows.shrink import evaluator, search, shrinker, students
from dnnpipe.workflows.shrink.deadline import Deadline, DeadlineExceededError
from dnnpipe.workflows.shrink.evaluator import CandidateEvaluator
from tests.helpers import run_cli, write_classes, write_file
from tests.torch_helpers import create_random_classifier


def estimate_cnn_throughput(metadata):
    if metadata.architecture != "cnn":
        return 1
    int8_speedup = 2 if metadata.precision == "int8" else 1
    return 1e6 * int8_speedup / (metadata.input.width * metadata.input.height)


@pytest.fixture(autouse=True)
def set_throughput(monkeypatch):
    def set_formula(formula):
        monkeypatch.setattr(
            throughput, "measure_throughput", lambda session, seconds: formula(session.metadata)
        )

    set_formula(estimate_cnn_throughput)
    monkeypatch.setattr(evaluator, "measure_preprocessing_seconds", lambda config, sources: 0)
    return set_formula


@pytest.fixture(scope="module")
def checkerboard_run(tmp_path_factory):
    """A run on a one-pixel checkerboard against plain gray, which are the same at half size."""
    root = tmp_path_factory.mktemp("checkerboard")
    checkerboard = (np.indices((16, 16)).sum(0) % 2 * 160 - 80)[..., None]
    for index in range(120):
        label = index % 2
        image = np.random.default_rng(index).integers(100, 110, (16, 16, 3)) + label * checkerboard
        write_file(root / "data" / str(label) / f"{index}.png", image.astype(np.uint8))
    return dnnpipe.train_model(root / "data", root / "run", flip=False, epochs=15, seed=3).path


def test_it_chooses_the_fastest_model_within_the_budget(checkerboard_run, tmp_path, monkeypatch):
    tested_models = []

    class CountingEvaluator(CandidateEvaluator):
        def evaluate_on_test_split(self, model_file, samples):
            tested_models.append(model_file)
            return super().evaluate_on_test_split(model_file, samples)

    def read_mtimes():
        return {path: path.stat().st_mtime_ns for path in checkerboard_run.iterdir()}

    monkeypatch.setattr(shrinker, "CandidateEvaluator", CountingEvaluator)
    initial_mtimes = read_mtimes()
    result = dnnpipe.shrink_model(checkerboard_run, tmp_path / "small.onnx", max_drop=5, seed=3)

    assert [(c.size, c.precision, c.is_within_budget) for c in result.tried] == [
        ("16x16", "fp32", True),
        ("12x12", "fp32", True),
        ("8x8", "fp32", False),
        ("12x12", "int8", True),
    ]
    assert result.chosen == result.tried[-1]
    assert result.chosen.speed_up == pytest.approx(2 * 16**2 / 12**2)
    assert len(tested_models) == 1
    assert dnnpipe.Classifier(result.path).classify(np.full((16, 16), 128, np.uint8)).ood
    assert dnnpipe.evaluate(result.path, checkerboard_run).accuracy == result.test.accuracy == 1
    assert result.plot.read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "small.labels.txt").read_text() == "0\n1\n"
    assert "cnn at 8x8 in FP32" in format_candidate_table(result.tried, result.baseline_per_second)
    assert result.chosen.name in format_shrink_summary(result)[0]
    assert read_mtimes() == initial_mtimes


def test_if_nothing_is_faster_no_model_is_written(checkerboard_run, tmp_path, set_throughput):
    set_throughput(lambda metadata: 100)
    path = write_file(tmp_path / "small.onnx", b"old")
    with pytest.raises(NothingFasterError) as raised:
        dnnpipe.shrink_model(checkerboard_run, path, force=True)
    assert len(raised.value.tried) == 1
    assert path.read_bytes() == b"old"


def test_a_faster_network_is_no_gain_where_decoding_dominates(
    checkerboard_run, tmp_path, monkeypatch
):
    monkeypatch.setattr(evaluator, "measure_preprocessing_seconds", lambda config, sources: 1)
    with pytest.raises(NothingFasterError):
        dnnpipe.shrink_model(checkerboard_run, tmp_path / "small.onnx", max_drop=100)


def test_after_the_time_limit_nothing_is_trained(checkerboard_run, tmp_path):
    result = run_cli("shrink", checkerboard_run, "--out", tmp_path / "m.onnx", "--minutes", 0.0001)
    assert result.returncode == 2
    assert "cnn at 16x16 in FP32" in result.stdout
    assert "--minutes" in result.stderr
    assert "training" not in result.stderr


def test_a_run_that_cannot_finish_in_time_is_stopped_early():
    clock = SimpleNamespace(now=0)
    deadline = Deadline(100, lambda: clock.now)

    def train_one_step_per_second(step_count):
        for step in range(step_count):
            deadline.on_step_start(SimpleNamespace(progress=step / step_count))
            clock.now += 1

    train_one_step_per_second(50)
    with pytest.raises(DeadlineExceededError):
        train_one_step_per_second(60)
    assert clock.now < 60


def test_a_backbone_is_fine_tuned_at_a_lower_size(
    colors, backbone, tmp_path, monkeypatch, set_throughput, logs
):
    def resolve_weights_offline(name, weights):
        if not weights:
            raise ModelFileError(f"cannot download {name}")
        return weights

    monkeypatch.setattr(
        "dnnpipe.models.timm_backbone.resolve_pretrained_weights", resolve_weights_offline
    )
    monkeypatch.setattr(students, "BACKBONES", ("test_resnet.r160_in1k",))
    monkeypatch.setattr(search, "MAX_INT8_SPEEDUP", 0)
    set_throughput(lambda metadata: 1e4 / metadata.input.width)
    run = dnnpipe.train_model(colors, tmp_path / "run", **backbone | {"size": 96, "epochs": 2})
    result = dnnpipe.shrink_model(run.path, tmp_path / "m.onnx", max_drop=100, backend="openvino")
    assert (result.chosen.size, result.runtime.backend) == ("64x64", "openvino")
    assert result.chosen.architecture.startswith("test_efficientnet")
    assert "cannot download test_resnet.r160_in1k" in logs.text


def test_students_inherit_the_options_that_describe_the_data(checkerboard_run):
    model_config = load_classifier(checkerboard_run).config
    settings = RunDirectory(checkerboard_run).read_settings(TrainSettings)
    options = students.create_common_options(model_config, settings, "run")
    expected = {"teacher": "run", "resize": "stretch", "head": "softmax", "flip": False}
    assert options.get_set_values() == expected


@given(st.integers(1, 4096), st.integers(1, 4096), st.sampled_from([(4, 8), (32, 64)]))
def test_input_sizes_decrease_and_keep_their_aspect_ratio(width, height, limits):
    step, min_side = limits
    names = students.list_input_sizes(ResizeConfig(width=width, height=height), step, min_side)
    sizes = np.array([parse_size(name) for name in names])
    assert tuple(sizes[0]) == (width, height)
    assert (np.diff(sizes.min(1)) < 0).all()
    assert (np.diff(sizes.prod(1)) < 0).all()
    assert (sizes[1:] >= min_side).all()
    np.testing.assert_allclose(sizes[:, 0] / sizes[:, 1], width / height, rtol=0.35)


def test_each_network_is_evaluated_with_its_own_thresholds():
    fields = {"architecture": "cnn", "labels": ("a", "b"), "input": {"width": 1, "height": 1}}
    teacher = BaseMetadata(**fields, thresholds=(0.3, 0.3))
    student = BaseMetadata(**fields, thresholds=(0.7, 0.7))
    scores = np.array([[0.5, 0.1]], np.float32)
    drop = measure_accuracy_drop(scores, scores, teacher, [("a",)], student)
    assert (drop.fp32_accuracy, drop.accuracy) == (1, 0)


def test_a_missing_class_is_named(tmp_path):
    data = write_classes(tmp_path / "data", 4)
    run = dnnpipe.train_model(data, tmp_path / "run", size=8, epochs=1)
    (data / "red").rename(data / "crimson")
    with pytest.raises(DatasetError, match="'red'"):
        dnnpipe.shrink_model(run.path, tmp_path / "small.onnx")


def test_the_students_of_an_mlp_are_narrower_mlps():
    model_config = create_random_classifier("mlp:784-100-5", 28, 28, 1).config
    [family] = students.list_student_families(model_config, "run")
    assert [student.options.model for student in family] == [f"mlp:784-{n}-5" for n in (64, 32, 16)]


@pytest.mark.parametrize(
    ("parameter", "value", "error_type"),
    [
        ("minutes", 0, InvalidArgumentError),
        ("max_drop", float("nan"), InvalidArgumentError),
        ("unlabeled", "nowhere", InvalidArgumentError),
        ("backend", "cuda", BackendError),
    ],
)
def test_an_invalid_argument_raises_before_the_search(
    checkerboard_run, tmp_path, logs, parameter, value, error_type
):
    with pytest.raises(error_type) as raised:
        dnnpipe.shrink_model(checkerboard_run, tmp_path / "small.onnx", **{parameter: value})
    assert error_type is BackendError or raised.value.parameter == parameter
    assert "the run: validation" not in logs.text
    assert not list(tmp_path.iterdir())


def test_without_onnx_runtime_only_int8_is_skipped(checkerboard_run, tmp_path, monkeypatch, logs):
    monkeypatch.setattr(shrinker, "HAS_ONNX_RUNTIME", False)
    result = dnnpipe.shrink_model(checkerboard_run, tmp_path / "small.onnx", max_drop=5, seed=3)
    assert (result.chosen.size, result.chosen.precision) == ("12x12", "fp32")
    assert "INT8" in logs.records[0].message


def test_force_keeps_a_plot_that_the_user_wrote(checkerboard_run, tmp_path):
    plot_path = write_file(tmp_path / "small.shrink.png", b"mine")
    with pytest.raises(UserFileError):
        dnnpipe.shrink_model(checkerboard_run, tmp_path / "small.onnx", force=True)
    assert plot_path.read_bytes() == b"mine"
