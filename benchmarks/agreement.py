"""Compare a pretrained model's scores with those from timm, decoded arrays and OpenVINO."""

import argparse
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np
import timm
import torch
from common import print_header, print_row
from PIL import Image, ImageOps

import dnnpipe
from dnnpipe.data.discovery import find_images
from dnnpipe.models.timm_backbone import resolve_pretrained_weights

MODEL_NAMES = ("resnet18.a1_in1k", "mobilenetv3_large_100.ra_in1k")
MAX_IMAGE_COUNT = 200
CONFIDENCE_THRESHOLD = 0.5


def sample_image_paths(source: str) -> list[str]:
    """Evenly spaced images from a directory or a glob."""
    paths = list(find_images(source))
    step = max(1, len(paths) // MAX_IMAGE_COUNT)
    return paths[::step][:MAX_IMAGE_COUNT]


@torch.no_grad()
def predict_with_timm(model_name: str, paths: list[str]) -> np.ndarray:
    overlay = {"file": resolve_pretrained_weights(model_name, None)}
    network = timm.create_model(model_name, pretrained=True, pretrained_cfg_overlay=overlay).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    images = (ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in paths)
    logits = torch.cat([network(transform(image)[None]) for image in images])
    return logits.softmax(1).numpy()


def predict_with_dnnpipe(classifier: dnnpipe.Classifier, sources: Iterable) -> np.ndarray:
    return np.array([prediction.probabilities for prediction in classifier.classify_many(sources)])


def format_agreement(scores: np.ndarray, reference_scores: np.ndarray) -> list[str]:
    has_same_label = scores.argmax(1) == reference_scores.argmax(1)
    is_confident = reference_scores.max(1) >= CONFIDENCE_THRESHOLD
    differences = abs(scores - reference_scores).max(1)
    return [
        f"{has_same_label.sum()} of {len(has_same_label)}",
        f"{has_same_label[is_confident].sum()} of {is_confident.sum()}",
        f"{differences.mean():.3f} / {differences.max():.3f}",
    ]


def benchmark_model(model_name: str, sources: list[str]) -> None:
    model_path = Path("build") / f"{model_name}.onnx"
    dnnpipe.export_model(f"timm/{model_name}", model_path, force=True)
    opencv_classifier = dnnpipe.Classifier(model_path)
    openvino_classifier = dnnpipe.Classifier(model_path, "openvino")
    openvino_name = f"OpenVINO {openvino_classifier.precision.upper()}"
    for source in sources:
        paths = sample_image_paths(source)
        scores = predict_with_dnnpipe(opencv_classifier, paths)
        references = {
            "timm": predict_with_timm(model_name, paths),
            "arrays": predict_with_dnnpipe(opencv_classifier, map(cv2.imread, paths)),
            openvino_name: predict_with_dnnpipe(openvino_classifier, paths),
        }
        for reference_name, reference_scores in references.items():
            cells = format_agreement(scores, reference_scores)
            print_row(model_name, source, reference_name, *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "photos", nargs="+", help=f"directories or globs; up to {MAX_IMAGE_COUNT} of each are used"
    )
    options = parser.parse_args()

    print_header(
        "Model",
        "Photos",
        "Against",
        "Same label",
        f"If its score is {CONFIDENCE_THRESHOLD}+",
        "Gap, mean / worst",
    )
    for model_name in MODEL_NAMES:
        benchmark_model(model_name, options.photos)


if __name__ == "__main__":
    main()
