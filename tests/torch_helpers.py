"""Test helpers that need PyTorch."""

import numpy as np
import torch

from dnnpipe.data.image.resize import ResizeConfig, to_blob
from dnnpipe.export.importers.image_classifier import import_image_classifier
from dnnpipe.export.targets import MYRIAD_CONSTRAINTS, NO_CONSTRAINTS
from dnnpipe.models.config import ModelConfig
from dnnpipe.models.image_classifier import ImageClassifier
from dnnpipe.models.ood_fitting import TrainImages, fit_ood_detector
from dnnpipe.models.ood_stages import compute_ood_features, find_stage_names
from dnnpipe.models.self_check import create_synthetic_images
from dnnpipe.train.prediction import get_deployed_model
from tests.helpers import create_scene


def create_random_classifier(architecture, width=32, height=32, channels=3, classes=5, **shape):
    """Random weights with no parameter left at zero, and with batch norm statistics fitted."""
    torch.manual_seed(0)
    resize_config = ResizeConfig(width=width, height=height, channels=channels)
    network = ImageClassifier(
        ModelConfig(
            architecture=architecture,
            labels=tuple(f"class {i}" for i in range(classes)),
            input=resize_config,
            mean=(130, 115, 90)[:channels],
            std=((64, 64, 64) if "step" in shape.values() else (50, 60, 70))[:channels],
            **shape,
        )
    )
    with torch.no_grad():
        for parameter in network.parameters():
            if parameter.ndim < 2:
                parameter += torch.randn_like(parameter) * 0.1
        for layer in network.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1
        network(torch.from_numpy(to_blob(create_synthetic_images(1, resize_config.shape, 16))))
    return get_deployed_model(network)


def add_ood_detector(network):
    """Fit a detector on generated scenes, as training does on a dataset. Returns `network`."""
    stage_names = find_stage_names(network)

    def extract_features(images):
        return compute_ood_features(network, stage_names, torch.from_numpy(to_blob(images)))[1]

    scenes = (create_scene(150, 140, seed) for seed in range(80))
    images = np.array(list(map(network.config.input.preprocess, scenes)))
    network.ood_detector = fit_ood_detector(
        stage_names,
        extract_features,
        TrainImages(images[:64], [""] * 64, range(64)),
        images[64:],
        weight_count=10**6,
    )
    return network


def build_model(network, real_images=(), *, for_myriad=False):
    constraints = MYRIAD_CONSTRAINTS if for_myriad else NO_CONSTRAINTS
    return import_image_classifier(network).apply_constraints(constraints).validate(real_images)
