"""The training options and their valid values. docs/training.md explains each one."""

import math
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from dnnpipe.data.image.depth import BitDepth
from dnnpipe.data.image.resize import ResizeMode
from dnnpipe.data.splits import DEFAULT_VALIDATION_FRACTION
from dnnpipe.models.config import Activation
from dnnpipe.models.outputs import Head

NO_GUIDE = "none"

OptimizerName = Literal["sgd", "momentum", "adagrad", "rmsprop", "adam", "adamw", "muon"]
ScheduleName = Literal["constant", "step", "exponential", "cosine", "one-cycle"]

_Count = Annotated[int, Field(ge=1, le=1_000_000)]
_PositiveFloat = Annotated[float, Field(gt=0, le=1e9)]
_Fraction = Annotated[float, Field(ge=0, lt=1)]


class Hyperparameters(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """Every option, with a neutral value. The field names are the recipe keys, in file order."""

    # The network and its input.
    model: str = "cnn"
    size: str = "64x64"
    resize: ResizeMode = "stretch"
    bit_depth: BitDepth | None = None
    activation: Activation = "relu"
    bias: bool = True
    head: Head = "softmax"
    pixels: Literal["standard", "unit"] = "standard"
    weight_std: _PositiveFloat | None = None

    # Fine-tuning, knowledge distillation and semi-supervised learning.
    init: str | None = None
    weights: str | None = None
    teacher: str | None = None
    unlabeled: str | None = None
    guide: str = NO_GUIDE
    freeze: bool = False
    few_shot: bool = False
    hold_stride: Annotated[int, Field(ge=0, le=64)] = 0

    # Optimization.
    optimizer: OptimizerName = "adamw"
    lr: _PositiveFloat = 1e-3
    momentum: _Fraction = 0.9
    batch_size: _Count | Literal["full"] = 32
    schedule: ScheduleName = "one-cycle"
    weight_decay: Annotated[float, Field(ge=0, le=1e3)] = 0
    dropout: _Fraction = 0
    loss: Literal["cross-entropy", "mse"] = "cross-entropy"
    label_smoothing: _Fraction = 0
    balance: bool = True
    precision: Literal["auto", "fp32"] = "auto"
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0

    # Stopping and validation.
    epochs: _Count = 1
    minutes: Annotated[float, Field(gt=0, le=1e6)] | None = None
    target_loss: _PositiveFloat | None = None
    patience: _Count | None = None
    validation: Annotated[float, Field(gt=0, le=0.5)] = DEFAULT_VALIDATION_FRACTION

    # Data augmentation.
    augment: bool = True
    flip: bool = False
    shift: _Fraction = 0
    zoom: Annotated[float, Field(ge=1, le=10)] = 1
    turn: Annotated[float, Field(ge=0, le=180)] = 0
    light: _Fraction = 0
    sharpen: Annotated[float, Field(ge=0, le=2)] = 0
    corrupt: Annotated[float, Field(ge=0, le=1)] = 0
    first_scale: Annotated[float, Field(gt=0, le=1)] = 1


class TrainOptions(Hyperparameters, frozen=True):
    """The options of one run that are set so far. The others read as their neutral values."""

    def is_set(self, name: str) -> bool:
        return name in self.model_fields_set

    def is_neutral(self, name: str) -> bool:
        return bool(getattr(self, name) == Hyperparameters.model_fields[name].default)

    def get_set_values(self) -> dict[str, Any]:
        return {name: value for name, value in self if self.is_set(name)}

    def merge(self, overrides: "TrainOptions") -> "TrainOptions":
        """These options, with those that are set in `overrides` taking precedence."""
        return self.model_copy(update=overrides.get_set_values())


class TrainConfig(Hyperparameters, frozen=True):
    """The final value of every option, as `defaults.resolve_config` returns it."""

    def count_batches(self, epoch_size: int) -> int:
        return 1 if self.batch_size == "full" else math.ceil(epoch_size / self.batch_size)
