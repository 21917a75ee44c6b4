"""The configuration from which a network is built again around its weights. Needs no torch."""

import re
from itertools import pairwise
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, Field, FiniteFloat

from dnnpipe.data.image.resize import ResizeConfig
from dnnpipe.errors import InvalidArgumentError
from dnnpipe.models.outputs import Head

MAX_MLP_WEIGHTS = 250_000_000

Activation = Literal["step", "sigmoid", "tanh", "relu", "leaky-relu"]


class Normalization(NamedTuple):
    """The network sees `(pixel - mean) / std`, with pixels of 0 to 255, in RGB order or gray."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


class ModelConfig(BaseModel, frozen=True, extra="forbid"):
    """A network's architecture, classes, preprocessing and calibration.

    Attributes:
        architecture: `mlp:784-30-10`, `cnn`, or a timm name.
        labels: The class names, in the order of the outputs.
        input: How an image is resized for the network.
        mean: See `Normalization`.
        std: See `Normalization`.
        activation: Of an MLP or the CNN. A timm backbone has its own.
        bias: Whether the layers of an MLP or the CNN have a bias.
        head: The function that turns logits into probabilities.
        split: A digest of the splits that it was trained and tested on. None for a pretrained
            model.
        temperature: The deployed logits are the network's logits divided by this.
        thresholds: For a multi-label model, each class's confidence threshold.
    """

    architecture: str
    labels: tuple[str, ...]
    input: ResizeConfig
    mean: tuple[float, ...]
    std: tuple[float, ...]
    activation: Activation = "relu"
    bias: bool = True
    head: Head = "softmax"
    split: str | None = None
    temperature: Annotated[FiniteFloat, Field(gt=0)] = 1
    thresholds: tuple[float, ...] | None = None


def is_mlp(architecture: str) -> bool:
    return architecture.partition(":")[0] == "mlp"


def is_backbone(architecture: str) -> bool:
    return architecture != "cnn" and not is_mlp(architecture)


def parse_mlp_widths(architecture: str) -> list[int]:
    if not re.fullmatch(r"mlp:[1-9][0-9]{0,8}(-[1-9][0-9]{0,8})+", architecture):
        raise InvalidArgumentError(
            "model",
            f"expected an MLP's widths from input to output, such as mlp:784-30-10, "
            f"got {architecture}",
        )
    widths = [int(width) for width in architecture.removeprefix("mlp:").split("-")]
    weight_count = sum(in_width * out_width for in_width, out_width in pairwise(widths))
    if weight_count > MAX_MLP_WEIGHTS:
        raise InvalidArgumentError(
            "model", f"{architecture} has more than {MAX_MLP_WEIGHTS:,} weights; use smaller widths"
        )
    return widths
