"""The versioned documents of a run directory. Each field name is a key in a stored file."""

import json
from typing import Any, Generic, TypeVar

import tomli_w
from pydantic import BaseModel

from dnnpipe.models.config import ModelConfig
from dnnpipe.runs.history import EpochMetrics, to_recipe_key

FORMAT_VERSION = 4

OptionGrid = dict[str, list[Any]]
"""The values that the user gave for each option. Every combination of them is one trial."""

Config = TypeVar("Config", bound=BaseModel)


class FormatVersion(BaseModel):
    """The one field that every version of a document has."""

    format_version: int


class WeightsMetadata(BaseModel, frozen=True):
    """The header of WEIGHTS_FILE. Stored there, the labels cannot be parted from the weights."""

    format_version: int = FORMAT_VERSION
    blueprint: ModelConfig
    epoch: int
    finished: bool
    ood_stages: tuple[str, ...] | None = None
    """The modules that the out-of-distribution detector reads, if the file has one."""


class StateMetadata(BaseModel):
    """The header of STATE_FILE."""

    format_version: int = FORMAT_VERSION
    epochs: list[EpochMetrics]
    notes: dict[str, str]


class RunRequest(BaseModel):
    """REQUEST_FILE: the dataset and options of a run that has not saved an epoch yet."""

    format_version: int = FORMAT_VERSION
    data: str
    asked: OptionGrid


class RunSettings(BaseModel, Generic[Config], frozen=True):
    """SETTINGS_FILE. The training stage supplies `Config`, which is its `TrainConfig`.

    Attributes:
        network: The model's config, before calibration.
        recipe: The resolved training config.
        asked: The options that the user gave.
        precision: `bf16` or `fp32`.
        device: A description of where it was trained.
        pictures: The dataset's digest. A run resumes only if it is unchanged.
        teacher: The digest of the teacher's weights. A run resumes only if it is unchanged.
    """

    format_version: int = FORMAT_VERSION
    network: ModelConfig
    recipe: Config
    asked: OptionGrid
    precision: str
    device: str
    pictures: str
    teacher: str | None = None

    def serialize(self) -> bytes:
        document = self.model_dump(exclude={"network": {"temperature"}})
        text = json.dumps(document, indent=1, ensure_ascii=False)
        return text.encode(errors="backslashreplace")


def serialize_recipe(config: BaseModel) -> bytes:
    """RECIPE_FILE: a recipe that resolves to the same `config`."""
    values = config.model_dump(exclude_none=True)
    text = tomli_w.dumps({to_recipe_key(name): value for name, value in values.items()})
    return text.encode(errors="backslashreplace")
