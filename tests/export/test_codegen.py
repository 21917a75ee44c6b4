import sys

import cv2
import pytest

import dnnpipe
from tests.export.helpers import save_model_file
from tests.helpers import ROOT, create_scene, write_file
from tests.programs import assert_same_predictions, write_models_and_images, write_ood_images
from tests.torch_helpers import create_random_classifier


@pytest.fixture
def run_program(monkeypatch, capsys):
    """Runs Python source as a script with the given arguments, and returns what it prints."""

    def run_source(source, *arguments):
        monkeypatch.setattr(sys, "argv", ["classify.py", *map(str, arguments)])
        exec(source, {"__name__": "__main__"})
        return capsys.readouterr().out

    return run_source


@pytest.fixture
def image_path(tmp_path):
    return write_file(tmp_path / "a.png", create_scene(9, 9))


def test_python_program_matches_the_classifier_for_every_resize(tmp_path, run_program):
    model_paths, image_paths = write_models_and_images(tmp_path)
    for model_path in model_paths:
        program = dnnpipe.inspect_model(model_path).program("python")
        assert "dnnpipe" not in program.replace(str(tmp_path), "")
        assert_same_predictions(run_program(program, *image_paths), model_path, image_paths)


@pytest.mark.parametrize(("min_score", "label"), [(0, "red"), (1, "unsure")])
def test_python_program_predicts_unknown_and_unsure(
    ood_model, tmp_path, run_program, min_score, label
):
    paths = write_ood_images(tmp_path)
    program = dnnpipe.inspect_model(ood_model).program("python")
    stdout = run_program(program, paths[0], "--min-score", min_score, paths[1])
    assert stdout.split()[1::3] == [label, "unknown"]
    assert_same_predictions(stdout, ood_model, paths, min_score=min_score)


def test_program_accepts_new_weights_but_not_new_labels(tmp_path, image_path, run_program, capsys):
    def save_classifier(architecture, class_count):
        network = create_random_classifier(architecture, 4, 4, 3, class_count)
        return save_model_file(network, tmp_path / "m.onnx")

    program = dnnpipe.inspect_model(save_classifier("mlp:48-3", 3)).program("python")
    save_classifier("mlp:48-8-3", 3)
    assert str(image_path) in run_program(program, image_path)
    save_classifier("mlp:48-4", 4)
    with pytest.raises(SystemExit, match="generate the program again"):
        run_program(program, image_path)
    assert capsys.readouterr().out == ""


def test_program_for_a_file_without_a_digest_accepts_only_it(tmp_path, image_path, run_program):
    path = write_file(tmp_path / "m.onnx", (ROOT / "tests/formats/1/cnn.onnx").read_bytes())
    program = dnnpipe.inspect_model(path).program("python")
    assert str(image_path) in run_program(program, image_path)
    write_file(path, (ROOT / "tests/formats/1/mlp.onnx").read_bytes())
    with pytest.raises(SystemExit, match="generate the program again"):
        run_program(program, image_path)


def test_python_program_names_the_required_opencv_version(monkeypatch, run_program):
    program = dnnpipe.inspect_model(ROOT / "tests/formats/1/mlp.onnx").program("python")
    monkeypatch.setattr(cv2, "__version__", "4.6.0")
    with pytest.raises(SystemExit, match=r"4\.10 .* 4\.6\.0"):
        run_program(program)
