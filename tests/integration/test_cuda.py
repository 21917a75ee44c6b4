import cv2
import numpy as np
import pytest

from dnnpipe import Classifier
from tests.helpers import create_scene, write_file
from tests.torch_helpers import add_ood_detector, build_model, create_random_classifier

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        cv2.cuda.getCudaEnabledDeviceCount() < 1, reason="needs a GPU and OpenCV built with CUDA"
    ),
]
NETWORKS = [
    "cnn",
    "resnet18",
    "mobilenetv3_large_100",
    "efficientnet_b0",
    "test_convnext",
    "test_vit",
]


@pytest.mark.parametrize(("target", "tolerance"), [("cuda", 0.02), ("cuda_fp16", 0.05)])
@pytest.mark.parametrize("architecture", NETWORKS)
def test_it_stays_on_the_gpu_and_agrees_with_the_cpu(architecture, target, tolerance, tmp_path):
    network = add_ood_detector(create_random_classifier(architecture, 128, 128))
    path = write_file(tmp_path / "m.onnx", build_model(network)[0].data)
    images = [create_scene(128, 128, seed) for seed in range(150)]
    expected = [result.probabilities for result in Classifier(path).classify_many(images)]
    classifier = Classifier(path, "cuda", target)
    for _ in range(2):  # One image, then batches, then one again.
        single_scores = classifier.classify(images[0]).probabilities
        np.testing.assert_allclose(single_scores, expected[0], atol=tolerance)
        scores = [result.probabilities for result in classifier.classify_many(images)]
        np.testing.assert_allclose(scores, expected, atol=tolerance)
