import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import dnnpipe
from dnnpipe.data.image.resize import to_blob
from dnnpipe.train.calibration import calibrate_model_config
from dnnpipe.train.checkpoint import load_classifier
from tests.helpers import create_color_image
from tests.torch_helpers import create_random_classifier
from tests.train.helpers import StubRenderer, run_train

SINGLE_LABEL_CONFIG = create_random_classifier("mlp:12-5", 2, 2).config
MULTI_LABEL_CONFIG = SINGLE_LABEL_CONFIG.model_copy(
    update={"head": "sigmoid", "thresholds": (0.5,) * 5}
)


@given(st.floats(0.2, 5), st.booleans())
def test_a_known_temperature_is_recovered(temperature, multi_label):
    torch.manual_seed(0)
    true_logits = 2 * torch.randn(4000, 5)
    targets = (
        true_logits.sigmoid().bernoulli()
        if multi_label
        else functional.one_hot(true_logits.softmax(1).multinomial(1)[:, 0])
    )
    fitted_temperature = calibrate_model_config(
        MULTI_LABEL_CONFIG if multi_label else SINGLE_LABEL_CONFIG,
        true_logits * temperature,
        targets,
    ).temperature
    assert fitted_temperature == pytest.approx(temperature, rel=0.07)


def test_a_few_images_with_no_error_do_not_give_full_confidence():
    logits = 30 * torch.eye(5)
    temperature = calibrate_model_config(SINGLE_LABEL_CONFIG, logits, torch.eye(5)).temperature
    assert (logits / temperature).softmax(1).max() == pytest.approx(6 / 7, abs=0.01)


def test_a_class_that_scores_low_gets_a_low_threshold():
    targets = torch.rand(400, 5, generator=torch.manual_seed(0)) < 0.3
    logits = torch.where(targets, 4.0, -8.0)
    logits[:, 1] -= 5
    first, second, *_ = calibrate_model_config(MULTI_LABEL_CONFIG, logits, targets).thresholds
    assert (first, second < 0.4) == (0.5, True)


def test_export_folds_the_temperature_into_the_graph(run, model):
    classifier, image = load_classifier(run.path), create_color_image("red")
    assert abs(classifier.config.temperature - 1) > 0.05
    [logits_node] = [node for node in onnx.load(model).graph.node if "logits" in node.output]
    assert logits_node.op_type == "Gemm"
    logits = classifier(torch.from_numpy(to_blob(image[None]))).detach()
    expected = (logits / classifier.config.temperature).softmax(1)[0]
    np.testing.assert_allclose(
        dnnpipe.Classifier(model).classify(image).probabilities, expected, atol=1e-5
    )


def test_an_interrupt_while_finalizing_loses_no_epoch(colors, tmp_path, logs):
    class InterruptingRenderer(StubRenderer):
        def render_report(self, result, evaluation, curves):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_train(colors, tmp_path, model="mlp:48-3", epochs=9, renderer=InterruptingRenderer())
    assert run_train(colors, tmp_path, resume=True).test_accuracy == 1
    assert "after epoch 9" in logs.text


@pytest.mark.parametrize(("logit_scale", "expected"), [(0, 0.05), (1e-3, 0.05), (1e4, 20)])
def test_the_temperature_is_clamped(logit_scale, expected):
    config = calibrate_model_config(SINGLE_LABEL_CONFIG, logit_scale * torch.eye(5), torch.eye(5))
    assert config.temperature == expected
