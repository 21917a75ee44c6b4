"""Few-shot training. A tiny timm network replaces the default one, so nothing is downloaded."""

import shutil

import pytest

import dnnpipe
from dnnpipe import DatasetError, InvalidArgumentError, ModelFileError
from dnnpipe.export.samples import find_samples
from dnnpipe.reporting.training import format_training_summary
from dnnpipe.runs.split_record import SplitRecord
from dnnpipe.train.checkpoint import EarlierRun, load_classifier
from dnnpipe.train.config import TrainOptions
from dnnpipe.train.few_shot_options import FOUNDATION_BACKBONE, remove_few_shot_init
from dnnpipe.train.inputs import TrainingInputs
from dnnpipe.train.model_plan import resolve_model_plan
from tests.helpers import create_scene, read_weights, write_classes, write_file
from tests.train.helpers import CPU_CONTEXT, run_train

RESOLVE_WEIGHTS = "dnnpipe.models.timm_backbone.resolve_pretrained_weights"


@pytest.fixture(scope="module")
def few_shot(backbone):
    return backbone | {"few_shot": True}


@pytest.fixture(scope="module")
def few_shot_run(colors, few_shot, tmp_path_factory):
    return dnnpipe.train_model(colors, tmp_path_factory.mktemp("few-shot") / "run", **few_shot)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("photos"), 4, size=(80, 80))


def count_learned_images(run):
    record = SplitRecord.read(run.path)
    return len(record.learnt) + len(record.trained_validation_digests)


def resolve_plan(data, **options):
    inputs = TrainingInputs(data, data / "run", CPU_CONTEXT)
    return resolve_model_plan(TrainOptions(**options), inputs)


def test_a_run_is_fitted_to_every_image_and_exports(few_shot_run, colors, tmp_path):
    assert few_shot_run.best.validation_accuracy == few_shot_run.test_accuracy == 1
    assert "cross-validation 100.0%" in format_training_summary(few_shot_run)
    assert count_learned_images(few_shot_run) == 60
    model_path = dnnpipe.export_model(few_shot_run.path, tmp_path / "model.onnx").path
    evaluation = dnnpipe.evaluate(model_path, few_shot_run.path)
    assert (evaluation.split, evaluation.accuracy) == ("test", 1)
    assert evaluation.calibration_error < 0.1


def test_the_resolved_recipe_trains_the_same_model(few_shot_run, colors, tmp_path):
    repeated = run_train(colors, tmp_path, recipe=few_shot_run.path / "resolved.toml")
    assert read_weights(repeated) == read_weights(few_shot_run)


def test_resuming_gives_the_same_calibrated_model(few_shot_run, few_shot, colors, tmp_path):
    class InterruptAtEnd(dnnpipe.Callback):
        def on_fit_end(self, trainer):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_train(colors, tmp_path, callbacks=[InterruptAtEnd()], **few_shot)
    assert read_weights(run_train(colors, tmp_path, resume=True)) == read_weights(few_shot_run)


def test_random_labels_get_a_low_estimate_and_low_confidence(few_shot, tmp_path):
    """Each image has copies, which would inflate the estimate if they were in other folds."""
    for index in range(90):
        scene_index = index // 3
        path = tmp_path / "data" / str(scene_index % 3) / f"{index}.png"
        write_file(path, create_scene(64, 64, scene_index))
    run = run_train(tmp_path / "data", tmp_path / "run", **few_shot)
    assert run.best.train_accuracy > 0.6 > run.best.validation_accuracy
    assert load_classifier(run.path).config.temperature > 2


@pytest.mark.parametrize("has_validation_split", [False, True])
def test_the_only_held_out_split_or_the_users_own_is_not_fitted(
    colors, few_shot, tmp_path, has_validation_split
):
    data = tmp_path / "data"
    shutil.copytree(colors / "train", data / "train")
    if has_validation_split:
        shutil.copytree(colors / "test", data / "test")
        write_classes(data / "validation", 2, first=200)
    run = run_train(data, tmp_path / "run", **few_shot)
    assert run.is_cross_validated != has_validation_split
    assert count_learned_images(run) == (60 if has_validation_split else 54)


def test_later_commands_do_not_evaluate_on_fitted_images(few_shot_run, colors, tmp_path):
    held_out_samples = find_samples(None, few_shot_run.path)["validation"]
    assert {sample.name.split("/")[0] for sample in held_out_samples} == {"test"}
    for data in (colors, few_shot_run.path):
        with pytest.raises(DatasetError, match="earlier run was not trained on"):
            run_train(data, tmp_path, init=few_shot_run.path)


def test_a_student_has_the_splits_of_its_few_shot_teacher(few_shot_run, colors, tmp_path):
    student = run_train(colors, tmp_path, teacher=few_shot_run.path, model="mlp:48-3", epochs=1)
    assert SplitRecord.read(student.path).splits == SplitRecord.read(few_shot_run.path).splits


def test_shrink_refuses_a_run_without_validation_images(few_shot_run, tmp_path):
    with pytest.raises(DatasetError, match="--unlabeled"):
        dnnpipe.shrink_model(few_shot_run.path, tmp_path / "small.onnx")


@pytest.mark.parametrize(
    ("options", "is_few_shot"),
    [
        ({}, True),
        ({"seed": 1, "resize": "crop"}, True),
        ({"few_shot": False}, False),
        ({"epochs": 3}, False),
        ({"size": "96x96"}, False),
        ({"freeze": True}, False),
    ],
)
def test_few_shot_is_the_default_without_training_options(
    photos, monkeypatch, logs, options, is_few_shot
):
    monkeypatch.setattr(RESOLVE_WEIGHTS, lambda name, weights: None)
    plan = resolve_plan(photos, **options)
    assert plan.options.few_shot == (plan.architecture.name == FOUNDATION_BACKBONE) == is_few_shot
    assert ("more slowly" in logs.text) == is_few_shot


def test_few_shot_is_not_the_default_for_more_labels_or_small_images(colors, tmp_path):
    assert not resolve_plan(colors).options.few_shot
    assert not resolve_plan(write_classes(tmp_path, 31, size=(80, 80))).options.few_shot


def test_offline_mobilenet_is_trained(photos, monkeypatch, logs):
    def raise_offline_error(name, weights):
        raise ModelFileError("offline")

    monkeypatch.setattr(RESOLVE_WEIGHTS, raise_offline_error)
    assert resolve_plan(photos).architecture.name.startswith("mobilenetv3_large")
    assert f"cannot download {FOUNDATION_BACKBONE}" in logs.text


@pytest.mark.parametrize(
    ("name", "value", "expected_parameter"),
    [
        ("epochs", 5, "epochs"),
        ("freeze", False, "freeze"),
        ("unlabeled", "images", "unlabeled"),
        ("model", "cnn", "few_shot"),
    ],
)
def test_an_incompatible_option_is_rejected(photos, name, value, expected_parameter):
    with pytest.raises(InvalidArgumentError) as raised:
        resolve_plan(photos, few_shot=True, **{name: value})
    assert raised.value.parameter == expected_parameter


def test_a_default_few_shot_run_is_not_fine_tuned_unasked(
    few_shot_run, colors, tmp_path, monkeypatch
):
    architecture = load_classifier(few_shot_run.path).config.architecture
    monkeypatch.setattr("dnnpipe.train.few_shot_options.FOUNDATION_BACKBONE", architecture)
    init_run = EarlierRun.read(few_shot_run.path, "init")
    options = TrainOptions(init=str(few_shot_run.path), seed=3)
    assert remove_few_shot_init(options, init_run).get_set_values() == {"seed": 3}
    options = options.merge(TrainOptions(epochs=2))
    assert remove_few_shot_init(options, init_run) == options

    run = dnnpipe.train_model(colors, tmp_path / "run", init=few_shot_run.path)
    assert load_classifier(run.path).config.architecture == "cnn"
