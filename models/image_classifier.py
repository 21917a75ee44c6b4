"""A network of any architecture, with the input normalization that the model file has."""

from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from dnnpipe.models.config import ModelConfig
from dnnpipe.models.factory import create_network
from dnnpipe.models.ood import OodDetector

_CLASSIFIER_INIT_STD = 0.002


class ImageClassifier(nn.Module):
    """Maps N x C x H x W images, BGR or gray and 0 to 255, to logits.

    Args:
        config: The architecture, classes and preprocessing.
        weights: A pretrained checkpoint for a timm backbone. Without it the weights are random.
        dropout: The dropout probability during training.

    Attributes:
        ood_detector: Fitted once training has finished. A run of format version 3 or earlier has
            none.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, config: ModelConfig, weights: Path | None = None, dropout: float = 0):
        super().__init__()
        self.config = config
        self.ood_detector: OodDetector | None = None
        self.body = create_network(config, weights, dropout)
        for name, values in (("mean", config.mean), ("std", config.std)):
            self.register_buffer(name, torch.tensor(values).view(1, -1, 1, 1), persistent=False)

    @property
    def ood_stage_names(self) -> tuple[str, ...]:
        return self.ood_detector.stage_names if self.ood_detector else ()

    def forward(self, image: Tensor) -> Tensor:
        return cast(Tensor, self.body(self.normalize(image)))

    def normalize(self, image: Tensor) -> Tensor:
        return (image.flip(1) - self.mean) / self.std

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1) if self.config.head == "softmax" else logits.sigmoid()

    def get_classifier_modules(self) -> list[nn.Module]:
        """Every classifier layer, and the modules inside it."""
        return [module for layer in get_classifier_layers(self.body) for module in layer.modules()]

    def reset_classifier(self) -> None:
        """Initialize the classifier near zero, so that its first errors spare the backbone."""
        for module in self.get_classifier_modules():
            if isinstance(module, (nn.Linear, nn.Conv2d)):
                nn.init.normal_(module.weight, std=_CLASSIFIER_INIT_STD)


def get_classifier_layers(body: Any) -> tuple[nn.Module, ...]:
    """The last layer of a network. A distilled transformer has two."""
    layers = body.get_classifier()
    return layers if isinstance(layers, tuple) else (layers,)
