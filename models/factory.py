"""Building the network that an architecture name stands for."""

from pathlib import Path

from torch import nn

from dnnpipe.models.cnn import create_cnn
from dnnpipe.models.config import ModelConfig, is_backbone, is_mlp
from dnnpipe.models.mlp import create_mlp


def create_network(config: ModelConfig, weights: Path | None, dropout: float) -> nn.Module:
    """A network with timm's interface, which takes normalized RGB or gray images."""
    if is_backbone(config.architecture):
        from dnnpipe.models.timm_backbone import create_backbone  # timm is slow to import.

        return create_backbone(config, weights, dropout)
    if is_mlp(config.architecture):
        return create_mlp(config, dropout)
    return create_cnn(config, dropout)
