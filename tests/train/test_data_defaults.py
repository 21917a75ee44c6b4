"""The defaults that training takes from the data."""

import json
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest
import tomllib
from hypothesis import example, given, settings
from hypothesis import strategies as st

import dnnpipe
from dnnpipe.data.duplicates import create_thumbnails, group_near_duplicates
from dnnpipe.errors import DatasetError
from dnnpipe.runs.split_record import open_splits
from dnnpipe.train.architectures import BACKBONE_STRIDE, CNN_STRIDE, DEFAULT_BACKBONE
from dnnpipe.train.config import TrainOptions
from dnnpipe.train.inputs import TrainingInputs
from dnnpipe.train.model_plan import choose_architecture
from dnnpipe.train.resume import ResumeMismatchError
from dnnpipe.train.runner import Runner
from dnnpipe.train.statistics import DatasetStatistics
from tests.helpers import (
    COLORS,
    create_color_image,
    create_scene,
    encode_image,
    write_classes,
    write_file,
)
from tests.programs import assert_same_predictions
from tests.train.helpers import CPU_CONTEXT, run_train, train_until_interrupted


@example(640, 5000, DEFAULT_BACKBONE)
@example(488, 4998, "cnn")
@given(st.integers(65, 5000), st.integers(65, 5000), st.sampled_from([DEFAULT_BACKBONE, "cnn"]))
def test_by_default_the_network_sees_the_whole_image(width, height, model):
    plan = choose_architecture(TrainOptions(model=model), DatasetStatistics(width, height), 2)
    resize_config = plan.resize_config
    assert resize_config.get_visible_window(width, height) == pytest.approx((0, 0, width, height))
    square_side, stride = (64, CNN_STRIDE) if model == "cnn" else (224, BACKBONE_STRIDE)
    area_fraction = resize_config.width * resize_config.height / square_side**2
    # Rounding the short side from 2.5 strides down to 2 scales both sides by about 0.8.
    has_min_short_side = min(resize_config.width, resize_config.height) == 2 * stride
    assert (0.625 if has_min_short_side else 0.7) <= area_fraction < 1.2
    assert (resize_config.width - resize_config.height) * (width - height) >= 0


@pytest.mark.parametrize(
    ("statistics", "options", "expected"),
    [
        ((1920, 1080, False), {}, (288, 160, "stretch")),
        ((2080, 416, False), {}, (480, 96, "stretch")),
        ((500, 500, False, True), {}, (224, 224, "letterbox")),
        ((1920, 1080, False), {"resize": "crop"}, (224, 224, "crop")),
        ((1920, 1080, False), {"model": "vit_tiny_patch16_224"}, (224, 224, "stretch")),
    ],
)
def test_the_input_has_the_shape_of_the_data(statistics, options, expected):
    plan = choose_architecture(TrainOptions(**options), DatasetStatistics(*statistics), 2)
    resize_config = plan.resize_config
    assert (resize_config.width, resize_config.height, resize_config.mode) == expected


def draw_arrow(index, class_index):
    generator = np.random.default_rng([index, class_index])
    image, (x, y) = create_scene(96, 96, index) // 3, generator.integers(30, 66, 2).tolist()
    ends = [(x - 25, y), (x + 25, y)][:: 1 if class_index else -1]
    return cv2.arrowedLine(image, *ends, generator.integers(150, 255, 3).tolist(), 5, tipLength=0.5)


def draw_color(index, class_index):
    return (
        create_scene(96, 96, index) // 2 + np.array([*COLORS.values()][class_index], np.uint8) // 2
    )


@pytest.mark.parametrize("has_backbone", [False, True])
@pytest.mark.parametrize(
    ("draw", "class_names", "expected"),
    [(draw_arrow, ["go", "return"], False), (draw_color, ["left", "right"], True)],
)
def test_the_images_decide_flipping(draw, class_names, expected, has_backbone, backbone, tmp_path):
    for class_index, name in enumerate(class_names):
        for index in range(40):
            write_file(tmp_path / "data" / name / f"{index}.png", draw(index, class_index))
    runner = Runner(TrainingInputs(tmp_path / "data", tmp_path / "run", CPU_CONTEXT))
    options = {"model": backbone["model"], "weights": str(backbone["weights"]), "size": "96x96"}
    options = options if has_backbone else {"model": "cnn"}
    assert runner.prepare(TrainOptions(**options)).config.flip is expected
    assert runner.prepare(TrainOptions(**options, flip=True)).config.flip


@settings(max_examples=10)
@given(st.integers(0, 1000), st.integers(30, 95), st.floats(0.5, 2))
def test_recompressed_and_resized_copies_are_grouped(seed, quality, scale):
    originals = [create_scene(64, 48, seed + index) for index in range(30)]
    resized = [
        cv2.resize(i, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA) for i in originals
    ]
    encoded = [
        np.frombuffer(encode_image(image, "JPEG", quality=quality), np.uint8) for image in originals
    ]
    copies = [cv2.imdecode(data, cv2.IMREAD_COLOR) for data in encoded[:15]] + resized[15:]
    groups = group_near_duplicates(create_thumbnails([*originals, *copies]))
    assert (groups[:30] == groups[30:]).all()
    assert len(set(groups)) == 30


def test_images_from_fixed_cameras_are_not_copies():
    noise = np.random.default_rng(0).integers(0, 12, (100, 48, 64, 3), np.uint8)
    images = [create_scene(64, 48, index % 5) // 2 + noise[index] for index in range(100)]
    assert len(set(group_near_duplicates(create_thumbnails(images)))) == 100


def test_a_jpeg_copy_stays_in_the_split_of_its_original(tmp_path):
    for index in range(60):
        directory, image = tmp_path / "data" / "ab"[index % 2], create_scene(32, 32, index)
        write_file(directory / f"{index}.png", image)
        write_file(directory / f"copy_of_{index}.jpg", encode_image(image, "JPEG", quality=80))
    run = run_train(tmp_path / "data", tmp_path / "run", epochs=1)
    for samples in open_splits(run.path).values():
        originals = {sample.source.stem.removeprefix("copy_of_") for sample in samples}
        assert len(samples) == 2 * len(originals) > 0


def test_a_class_that_is_one_video_still_trains(tmp_path, logs):
    for seed, name in enumerate("ab"):
        for index in range(30):
            write_file(
                tmp_path / "data" / name / f"{index}.png", create_scene(32, 32, seed) // 2 + index
            )
    run_train(tmp_path / "data", tmp_path / "run", epochs=1)
    assert "30 images of 'a'" in logs.text


def write_12_bit_classes(root):
    for name in COLORS:
        for index in range(20):
            samples = create_color_image(name, index).astype(np.uint16) << 4
            write_file(root / name / f"{index}.png", cv2.imencode(".png", samples)[1].tobytes())
    return root


def test_the_dataset_s_bit_depth_goes_into_the_model(model, tmp_path):
    data = write_12_bit_classes(tmp_path / "data")
    run = run_train(data, tmp_path / "run", model="mlp:48-3", epochs=30)
    assert tomllib.loads((run.path / "resolved.toml").read_text())["bit-depth"] == 12
    result = dnnpipe.export_model(run.path, tmp_path / "m.onnx")
    assert (
        result.metadata.format_version,
        json.loads(result.resize_path.read_text())["bit_depth"],
    ) == (3, 12)
    assert dnnpipe.evaluate(result.path, data, report=tmp_path / "r.html").accuracy == 1

    paths, classifier = [data / name / "0.png" for name in COLORS], dnnpipe.Classifier(result.path)
    deep_predictions = classifier.classify_many(paths, save=tmp_path / "saved")
    for prediction, name in zip(deep_predictions, COLORS, strict=True):
        assert prediction.score == pytest.approx(
            classifier.classify(create_color_image(name)).score
        )
    program = dnnpipe.inspect_model(result.path).program("python")
    output = subprocess.check_output([sys.executable, "-c", program, *paths], text=True)
    assert_same_predictions(output, result.path, paths)
    with pytest.raises(dnnpipe.PictureError, match=r"0\.png.*bit depth"):
        dnnpipe.Classifier(model).classify(paths[0])
    assert b"bit_depth" not in model.read_bytes()


def test_mixed_bit_depths_raise(tmp_path):
    data = write_12_bit_classes(tmp_path / "data")
    write_file(
        data / "red" / "bright.png",
        cv2.imencode(".png", create_color_image("red") * np.uint16(257))[1].tobytes(),
    )
    with pytest.raises(DatasetError, match=r"bright\.png.*60 of 61"):
        run_train(data, tmp_path / "run")


@pytest.mark.parametrize(("format_version", "is_resumable"), [(3, True), (4, False)])
def test_a_released_run_resumes_although_its_files_decode_differently(
    tmp_path, format_version, is_resumable
):
    data, directory = write_classes(tmp_path / "data", 20), tmp_path / "run"
    train_until_interrupted(3, data, directory, model="mlp:48-3", epochs=2)
    run_settings = json.loads((directory / "settings.json").read_bytes())
    run_settings |= {"format_version": format_version, "pictures": "of other pixels"}
    write_file(directory / "settings.json", json.dumps(run_settings).encode())
    if is_resumable:
        assert run_train(data, directory, resume=True).stopped_by == "epochs"
    else:
        with pytest.raises(ResumeMismatchError):
            run_train(data, directory, resume=True)


def test_weights_behind_a_symlink_and_a_model_name_in_capitals(colors, backbone, tmp_path):
    link = tmp_path / "model.safetensors"
    link.symlink_to(shutil.copy(backbone["weights"], tmp_path / "0123abcd"))
    options = backbone | {"weights": link, "model": backbone["model"].upper(), "freeze": True}
    assert run_train(colors, tmp_path / "a", **options).stopped_by == "epochs"
    assert run_train(colors, tmp_path / "b", model="CNN", epochs=1).stopped_by == "epochs"
