import shutil

import cv2
import numpy as np
import pytest
from typer.testing import CliRunner

import dnnpipe
from dnnpipe.cli import app
from dnnpipe.data.duplicates import create_thumbnails, find_near_duplicates
from dnnpipe.errors import InvalidArgumentError
from dnnpipe.runs.split_record import SplitRecord
from dnnpipe.train.resume import ResumeMismatchError
from dnnpipe.train.trainer import Callback
from tests.helpers import (
    create_color_image,
    create_scene,
    encode_image,
    read_weights,
    write_classes,
    write_file,
)
from tests.train.helpers import run_train, train_until_interrupted


@pytest.mark.parametrize("options", [{}, {"freeze": True}, {"head": "sigmoid", "loss": "mse"}])
def test_a_run_records_its_unlabeled_images_and_exports(
    colors, unlabeled_directory, backbone, tmp_path, options, logs
):
    options = options | (backbone if "freeze" in options else {"size": 12, "epochs": 8})
    result = run_train(colors, tmp_path / "run", unlabeled=unlabeled_directory, **options)
    assert "unlabeled: 60 image(s)" in logs.text
    record = SplitRecord.read(result.path)
    assert len(record.learnt) == len(record.splits["train"]) + 60
    model = dnnpipe.export_model(result.path, tmp_path / "m.onnx").path
    assert dnnpipe.evaluate(model, result.path).accuracy == result.test_accuracy
    assert result.test_accuracy == 1 or "freeze" in options  # Whose backbone is random.


def test_no_copy_of_a_held_out_image_is_trained_on(tmp_path, logs):
    images = {f"{'ab'[i % 2]}/{i}.jpg": create_scene(160, 120, i) for i in range(24)}
    for name, image in images.items():
        write_file(tmp_path / "data" / name, encode_image(image, "JPEG", quality=95))
        write_file(
            tmp_path / "unlabeled/png" / f"{name}.png", cv2.imread(str(tmp_path / "data" / name))
        )
        half = cv2.resize(image, (80, 60), interpolation=cv2.INTER_AREA)
        write_file(tmp_path / "unlabeled/half" / name, encode_image(half, "JPEG", quality=60))
    shutil.copytree(tmp_path / "data", tmp_path / "unlabeled/same")
    for i in range(100, 110):
        write_file(tmp_path / f"unlabeled/new/{i}.png", create_scene(160, 120, i))
    write_file(tmp_path / "unlabeled/broken.jpg", b"")

    trained_names = set()

    class SampleRecorder(Callback):
        def on_fit_start(self, trainer):
            task = trainer.task
            run_training_step = task.run_training_step

            def record_and_run(indices, progress):
                trained_names.update(sample.name for sample in task.dataset.get_samples(indices))
                return run_training_step(indices, progress)

            task.run_training_step = record_and_run

    options = {"model": "cnn", "size": 16, "epochs": 1, "unlabeled": tmp_path / "unlabeled"}
    result = run_train(tmp_path / "data", tmp_path / "run", callbacks=[SampleRecorder()], **options)
    splits = SplitRecord.read(result.path).splits
    held_out = splits["validation"] + splits["test"]
    assert len(held_out) == 4
    assert not [
        name for name in trained_names for held_out_name in held_out if held_out_name in name
    ]
    assert sum("/new/" in name for name in trained_names) == 10
    assert "left out 12 copies of validation or test images" in logs.text
    assert [failure.source for failure in result.skipped] == [
        str(tmp_path / "unlabeled/broken.jpg")
    ]


@pytest.mark.parametrize("kind", ["twins", "white pages"])
def test_copies_are_detected_among_bursts_and_documents(kind):
    def create_image(i):
        if kind == "twins":
            return create_scene(48, 48, i // 3) // 2 + np.uint8(i % 3)
        return np.where(create_scene(48, 48, i)[..., :1] > 190, 200, 255).astype("B").repeat(3, 2)

    labeled = [create_image(i) for i in range(90)]
    copies = [cv2.imdecode(cv2.imencode(".jpg", p)[1], cv2.IMREAD_COLOR) for p in labeled[::3]]
    pairs = zip(*find_near_duplicates(*map(create_thumbnails, (copies, labeled))), strict=True)
    assert {(index, 3 * index) for index in range(30)} <= set(pairs)


def test_images_that_are_all_alike_are_not_taken_for_copies(tmp_path, logs):
    def create_similar_image(seed):
        return create_scene(64, 64) // 2 + np.random.default_rng(seed).integers(
            0, 9, (64, 64, 3), "B"
        )

    for i in range(30):
        write_file(
            tmp_path / ("unlabeled" if i >= 20 else f"data/{i % 2}") / f"{i}.png",
            create_similar_image(i),
        )
    options = {"size": 16, "epochs": 1, "unlabeled": tmp_path / "unlabeled"}
    run_train(tmp_path / "data", tmp_path / "run", **options)
    assert "unlabeled: 10 image(s)\n" in logs.text


@pytest.mark.parametrize("has_teacher", [False, True])
def test_a_run_with_soft_targets_resumes_bit_for_bit(
    run, colors, unlabeled_directory, tmp_path, has_teacher
):
    unlabeled_directory, teacher = (
        shutil.copytree(path, tmp_path / f"a-{path.name}")
        for path in (unlabeled_directory, run.path)
    )
    options = {
        "unlabeled": unlabeled_directory,
        "teacher": teacher if has_teacher else None,
        "epochs": 4,
        "size": 12,
    }
    uninterrupted = run_train(colors, tmp_path / "whole", **options)
    train_until_interrupted(10, colors, tmp_path / "run", **options)
    extra = write_file(unlabeled_directory / "more.png", create_color_image("red", 999))
    with pytest.raises(ResumeMismatchError, match="`unlabeled`"):
        run_train(colors, tmp_path / "run", resume=True)
    extra.unlink()
    if has_teacher:
        shutil.copy(uninterrupted.path / "weights.safetensors", teacher)
        with pytest.raises(ResumeMismatchError, match="`teacher`"):
            run_train(colors, tmp_path / "run", resume=True)
        shutil.copy(run.path / "weights.safetensors", teacher)
    assert read_weights(run_train(colors, tmp_path / "run", resume=True)) == read_weights(
        uninterrupted
    )


def test_an_invalid_teacher_guide_or_unlabeled_directory_raises(run, colors, tmp_path):
    data = write_classes(tmp_path / "data", 4)
    write_file(data / "pink/1.png", create_color_image("red", 70))
    (tmp_path / "empty").mkdir()
    for dataset_path, parameter, value, expected_text in [
        (data, "teacher", run.path, "'pink'"),
        (data, "teacher", tmp_path / "missing", "missing"),
        (data, "unlabeled", data / "pink", "class"),
        (data, "guide", "resnet18", "`unlabeled`"),
        (data, "unlabeled", tmp_path / "missing", "missing"),
        (data, "unlabeled", tmp_path / "empty", "no images"),
        (colors, "unlabeled", colors / "test", "15 copies"),
    ]:
        with pytest.raises(InvalidArgumentError, match=expected_text) as raised:
            run_train(dataset_path, tmp_path / "run", **{parameter: value})
        assert raised.value.parameter == parameter
        assert not (tmp_path / "run").exists()
    with pytest.raises(InvalidArgumentError) as raised:
        run_train(colors, run.path, teacher=run.path, force=True)
    assert raised.value.parameter == "out"


def test_the_teacher_and_unlabeled_flags(run, colors, unlabeled_directory, tmp_path):
    arguments = [
        "--teacher",
        run.path,
        "--unlabeled",
        unlabeled_directory,
        "--epochs",
        1,
        "--size",
        "8x8,12x12",
    ]
    result = CliRunner().invoke(
        app, list(map(str, ["train", colors, "--out", tmp_path / "run", *arguments]))
    )
    assert result.exit_code == 0, result.stderr
    assert result.stderr.count("predictions of the teacher") == 1
    assert str(unlabeled_directory) in (tmp_path / "run/resolved.toml").read_text()
