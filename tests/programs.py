"""A model for each resize configuration, on which to run the programs that `inspect` generates."""

from dataclasses import replace

import dnnpipe
from dnnpipe.data.image.resize import ResizeConfig
from dnnpipe.export.importers.image_classifier import import_image_classifier
from tests.helpers import create_color_image, create_scene, write_file
from tests.torch_helpers import create_random_classifier

RESIZE_SETTINGS = [
    {"mode": "crop"},
    {"mode": "stretch", "channels": 1},
    {"mode": "letterbox", "bit_depth": 12},
    {"mode": "crop", "filter": "halving"},
    {"mode": "stretch", "filter": "halving"},
    {"mode": "letterbox", "filter": "halving", "channels": 1},
    {"mode": "crop", "filter": "linear"},
    {"mode": "stretch", "filter": "linear"},
    {"mode": "crop", "filter": "bicubic", "frame": (29, 21)},
    {"mode": "stretch", "filter": "bilinear", "frame": (27, 23)},
]
# Each needs escaping in a string literal, a format string or a template.
LABELS = ('"); exit(1); //', "back\\slash\\", "猫 ??/ %s", "it's {x} {{ y }}", "plain")
INPUT_WIDTH = 24
INPUT_HEIGHT = 16
IMAGE_SIZES = ((97, 50), (41, 120), (20, 14), (211, 71))


def write_models_and_images(directory):
    image_paths = [
        write_file(directory / f"{width}x{height}.png", create_scene(width, height, seed=width))
        for width, height in IMAGE_SIZES
    ]
    model_paths = []
    for index, settings in enumerate(RESIZE_SETTINGS):
        resize_config = ResizeConfig(width=INPUT_WIDTH, height=INPUT_HEIGHT, **settings)
        channels = resize_config.channels
        # Every pixel has weights of its own, so an image that is one pixel off changes the scores.
        architecture = f"mlp:{INPUT_WIDTH * INPUT_HEIGHT * channels}-{len(LABELS)}"
        network = create_random_classifier(architecture, INPUT_WIDTH, INPUT_HEIGHT, channels)
        graph = import_image_classifier(network)
        metadata = graph.metadata.model_copy(update={"input": resize_config, "labels": LABELS})
        model_file = replace(graph, metadata=metadata).build_model_file()
        model_paths.append(write_file(directory / f'"{index}.onnx', model_file.data))
    return model_paths, image_paths


def write_ood_images(directory):
    """One that the `ood_model` fixture knows, and one that it does not."""
    return [
        write_file(directory / "known.png", create_color_image("red", 200)),
        write_file(directory / "scene.png", create_scene(40, 32)),
    ]


def assert_same_predictions(program_output, model_path, image_paths, tolerance=3e-3, min_score=0):
    classifier = dnnpipe.Classifier(model_path)
    predictions = classifier.classify_many(image_paths, len(classifier.labels), min_score=min_score)
    for line, prediction in zip(program_output.splitlines(), predictions, strict=True):
        score, label, path = line.split("\t")
        expected_labels = {prediction.label}
        if prediction.selected:  # Another OpenCV's rounding may decide a near tie otherwise.
            ties = (entry for entry in prediction.top if prediction.score - entry.score < tolerance)
            expected_labels.update(entry.label for entry in ties)
        assert label in expected_labels
        assert path == prediction.source
        assert abs(float(score) - prediction.score) < tolerance
