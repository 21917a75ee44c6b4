from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import dnnpipe
from dnnpipe.export.importers.onnx_file import import_onnx_file
from dnnpipe.export.importers.options import PreprocessingOptions
from dnnpipe.export.ir_utils import deserialize_model
from dnnpipe.export.ood import create_threshold_refit
from dnnpipe.export.passes.ood_head import ScaleOodScorePass
from dnnpipe.export.reference_runtime import compute_outputs
from dnnpipe.models.model_file import read_model_file
from tests.export.helpers import SIZED_OPTIONS, ExternalNet, save_external_onnx
from tests.helpers import create_color_image, create_scene, write_classes, write_file
from tests.torch_helpers import add_ood_detector, build_model, create_random_classifier

SCENES = [create_scene(64, 64, seed) for seed in range(100, 106)]
BLANK_IMAGES = [np.full((64, 64, 3), value, np.uint8) for value in (0, 128, 255)]


def compute_ood_scores(path, images, backend=None):
    predictions = dnnpipe.Classifier(path, backend).classify_many(images)
    return np.array([prediction.ood_score for prediction in predictions])


@pytest.mark.parametrize(
    ("architecture", "stage_count"),
    [("mlp:3072-16-5", 0), ("cnn", 2), ("test_resnet", 3), ("test_efficientnet", 5)],
)
def test_the_graph_scores_as_pytorch_does_within_the_limits_of_myriad(architecture, stage_count):
    network = add_ood_detector(create_random_classifier(architecture))
    assert len(network.ood_detector.stage_names) == stage_count
    images = [network.config.input.preprocess(image) for image in SCENES + BLANK_IMAGES]
    model_file, error = build_model(network, images, for_myriad=True)
    assert error < 2e-4
    outputs = deserialize_model(model_file.data).graph.outputs
    assert [value.name for value in outputs][-2:] == ["ood_score", "probabilities_again"]
    assert model_file.metadata.format_version == 3


def test_data_fits_a_score_on_the_residual_stages_of_an_external_graph(tmp_path):
    network = create_random_classifier("test_resnet", 64, 64).body
    source = save_external_onnx(network, tmp_path / "net.onnx", (1, 3, 64, 64))
    for seed in range(60):
        write_file(tmp_path / "data" / f"{seed}.png", create_scene(64, 64, seed))
    result = dnnpipe.export_model(source, tmp_path / "m.onnx", data=tmp_path / "data", scale=0.01)
    assert dnnpipe.inspect_model(result.path).operators["GlobalAveragePool"] == 4
    assert np.median(compute_ood_scores(result.path, SCENES)) < 1
    assert compute_ood_scores(result.path, BLANK_IMAGES).min() > 1


def test_near_duplicates_in_data_are_held_out_together(tmp_path):
    generator = np.random.default_rng(0)
    for seed in range(30):
        for copy in range(5):
            image = generator.normal(create_scene(64, 64, seed), 1).clip(0, 255).astype(np.uint8)
            write_file(tmp_path / "data" / f"{seed}-{copy}.png", image)
    network = create_random_classifier("test_resnet", 64, 64).body
    options = {"data": tmp_path / "data", "scale": 0.01, "width": 64, "height": 64}
    path = dnnpipe.export_model(network, tmp_path / "m.onnx", **options).path
    new_scenes = [create_scene(64, 64, seed) for seed in range(100, 160)]
    assert (compute_ood_scores(path, new_scenes) > 1).mean() < 0.1


def test_too_few_images_give_a_warning_and_no_score(tmp_path, logs):
    data = write_classes(tmp_path / "data", 3)
    result = dnnpipe.export_model(ExternalNet(), tmp_path / "m.onnx", data=data, **SIZED_OPTIONS)
    assert result.metadata.ood_threshold is None
    assert "at least 16" in logs.text


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_quantized_file_keeps_the_score_and_its_rejection_rate(model, run, tmp_path, precision):
    path = dnnpipe.export_model(run.path, tmp_path / "m.onnx", precision=precision).path
    images = [
        create_color_image(name, seed) for name in ("red", "blue") for seed in range(200, 300)
    ]
    fp32_rate = (compute_ood_scores(model, images) > 1).mean()
    for backend in ("opencv", "openvino"):
        assert (compute_ood_scores(path, images, backend) > 1).mean() <= fp32_rate + 0.05
        assert compute_ood_scores(path, BLANK_IMAGES, backend).min() > 1


def test_the_refit_undoes_a_shift_of_the_scores(ood_model):
    graph = import_onnx_file(ood_model, PreprocessingOptions())
    images = np.array([create_color_image("red", seed) for seed in range(30)])
    ScaleOodScorePass(1, offset=0.7)(graph.model)
    shifted_graph = replace(graph, compute_reference=partial(compute_outputs, graph.model))
    shifted_file = shifted_graph.build_model_file()
    create_threshold_refit(read_model_file(ood_model), shifted_file, images)(graph.model)
    scores = compute_outputs(graph.model, images).ood_score.ravel()
    np.testing.assert_allclose(scores, compute_ood_scores(ood_model, images), atol=1e-3)
