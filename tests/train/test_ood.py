import shutil

import numpy as np
import pytest
import safetensors.numpy

import dnnpipe
from dnnpipe.train.checkpoint import load_classifier
from tests.helpers import COLORS, create_color_image, create_scene, write_file
from tests.train.helpers import run_train


def test_a_default_run_accepts_its_own_kind_of_image_and_rejects_others(run, model):
    classifier = dnnpipe.Classifier(model)
    own_images = [create_color_image(name, seed) for name in COLORS for seed in range(200, 260)]
    assert np.mean([each.ood for each in classifier.classify_many(own_images)]) < 0.05
    outliers = [create_scene(40, 32, seed) for seed in range(10)]
    outliers += [np.full((32, 40, 3), color, np.uint8) for color in COLORS.values()]
    assert {each.label for each in classifier.classify_many(outliers)} == {"unknown"}
    assert "Out-of-distribution scores" in (run.path / "report.html").read_text("utf-8")


def test_the_smallest_dataset_gets_a_score(tmp_path):
    for seed in range(4):
        write_file(
            tmp_path / "data" / "train" / str(seed % 2) / f"{seed}.png", create_scene(9, 9, seed)
        )
    run = run_train(tmp_path / "data", tmp_path / "run", epochs=1)
    assert load_classifier(run.path).ood_detector


def test_a_rare_class_is_not_unknown(tmp_path):
    for name, count in [("red", 900), ("green", 900), ("blue", 12)]:
        for seed in range(count):
            write_file(
                tmp_path / "data" / name / f"{seed}.png", create_color_image(name, seed, (8, 8))
            )
    run = run_train(tmp_path / "data", tmp_path / "run", model="mlp:192-32-3", size=8, epochs=1)
    classifier = dnnpipe.Classifier(dnnpipe.export_model(run.path, tmp_path / "m.onnx").path)
    images = [create_color_image("blue", seed, (8, 8)) for seed in range(100, 140)]
    assert np.mean([each.ood for each in classifier.classify_many(images)]) < 0.5


def test_a_run_whose_detector_is_incomplete_is_damaged(run, tmp_path):
    path = shutil.copytree(run.path, tmp_path / "run") / "weights.safetensors"
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
    tensors = safetensors.numpy.load_file(path)
    del tensors["ood/stages/mean"]
    safetensors.numpy.save_file(tensors, path, metadata)
    with pytest.raises(dnnpipe.RunDirectoryError, match="damaged"):
        load_classifier(path.parent)
