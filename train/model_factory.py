"""Creating the network of a new run, with its input normalization and initial weights."""

import math
from pathlib import Path

import torch
from torch import nn

from dnnpipe.models.config import ModelConfig, Normalization
from dnnpipe.models.image_classifier import ImageClassifier
from dnnpipe.models.layers import round_to_power_of_two
from dnnpipe.runs.split_record import hash_split_names
from dnnpipe.train.checkpoint import EarlierRun
from dnnpipe.train.config import TrainOptions
from dnnpipe.train.dataset import TrainingDataset
from dnnpipe.train.finetune import load_init_weights
from dnnpipe.train.model_plan import ModelPlan

# The normalization is measured on about this many pixel values.
_NORMALIZATION_SAMPLE_VALUES = 2**22


def find_pretrained_weights(plan: ModelPlan) -> Path | None:
    """The weights file that a backbone starts from, which is downloaded if necessary."""
    if plan.options.init or not plan.architecture.is_pretrained:
        return None
    from dnnpipe.models import timm_backbone  # timm is slow to import.

    weights = Path(plan.options.weights) if plan.options.weights else None
    return timm_backbone.resolve_pretrained_weights(plan.architecture.name, weights)


def create_model(
    plan: ModelPlan,
    dataset: TrainingDataset,
    pretrained_weights: Path | None,
    init_run: EarlierRun | None,
) -> ImageClassifier:
    """Seed the random number generator, and build the network that `plan` describes."""
    options = plan.options
    normalization = _resolve_normalization(plan, dataset, init_run)
    model_config = ModelConfig(
        architecture=plan.architecture.name,
        labels=dataset.encoding.class_names,
        input=plan.resize_config,
        mean=normalization.mean,
        std=normalization.std,
        activation=options.activation,
        bias=options.bias,
        head=options.head,
        split=hash_split_names(dataset.get_split_names()),
        thresholds=dataset.encoding.initial_thresholds,
    )
    torch.manual_seed(options.seed)
    model = ImageClassifier(model_config, pretrained_weights, options.dropout)
    if init_run:
        load_init_weights(model, init_run)
    elif pretrained_weights:
        model.reset_classifier()
    elif options.weight_std:
        _initialize_normally(model, options.weight_std)
    return model


def _resolve_normalization(
    plan: ModelPlan, dataset: TrainingDataset, init_run: EarlierRun | None
) -> Normalization:
    if init_run:
        return Normalization(init_run.model_config.mean, init_run.model_config.std)
    if plan.architecture.is_pretrained:
        from dnnpipe.models import timm_backbone  # timm is slow to import.

        pretrained_config = timm_backbone.get_pretrained_config(plan.architecture.name)
        return timm_backbone.get_normalization(pretrained_config)
    return _measure_normalization(plan.options, dataset)


def _measure_normalization(options: TrainOptions, dataset: TrainingDataset) -> Normalization:
    image_shape = dataset.pixels.shape[1:]
    channels = image_shape[-1]
    if options.pixels == "unit":
        mean = [0.0] * channels
        std = [255.0] * channels
    else:
        indices = dataset.split_indices["train"]
        step = max(1, len(indices) * math.prod(image_shape) // _NORMALIZATION_SAMPLE_VALUES)
        rgb_images = dataset.get_images(indices[::step]).flip(1)
        mean = rgb_images.mean((0, 2, 3)).tolist()
        std = rgb_images.std((0, 2, 3), correction=0).clamp(min=1).tolist()
    if options.activation == "step":  # Its input must be exact in FP32.
        mean = [round(value) for value in mean]
        std = [round_to_power_of_two(max(std))] * channels
    return Normalization(tuple(mean), tuple(std))


def _initialize_normally(model: ImageClassifier, std: float) -> None:
    for layer in model.modules():
        if isinstance(layer, (nn.Linear, nn.Conv2d)):
            for parameter in layer.parameters():
                nn.init.normal_(parameter, std=std)
