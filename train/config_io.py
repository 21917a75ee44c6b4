"""Parsing training options from keyword arguments, recipe files and run directories."""

import difflib
import itertools
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from dnnpipe.data.image.resize import format_size, parse_size
from dnnpipe.errors import InvalidArgumentError
from dnnpipe.runs.history import to_recipe_key
from dnnpipe.runs.schema import OptionGrid, RunSettings
from dnnpipe.train.config import TrainConfig, TrainOptions
from dnnpipe.utils.files import PathLike

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_TRIALS = 200
BUILT_IN_RECIPE_DIRECTORY = Path(__file__).with_name("recipes")
_MAX_RECIPE_BYTES = 2**20
_MIN_SUGGESTION_SIMILARITY = 0.45

_FIELDS = TrainOptions.model_fields
_PATH_OPTIONS = ("init", "weights", "teacher", "unlabeled")
# Either overrides both in a recipe.
_DURATION_OPTIONS = {"epochs", "minutes"}
_MODEL_NAME_OPTIONS = ("model", "guide")
# These decide which images are held out, and all trials must be ranked on the same ones.
_SINGLE_VALUE_OPTIONS = (*_PATH_OPTIONS, "validation", "bit_depth", "few_shot")
# Text whose comma may be a thousands separator or a decimal comma.
_AMBIGUOUS_INTEGER = re.compile(r"\d{1,3},0\d\d")
_AMBIGUOUS_FLOAT = re.compile(r"\d+,\d+|[1-9],\d+e-?\d+")


class TrainSettings(RunSettings[TrainConfig], frozen=True):
    """A run's settings.json, for `RunDirectory.read_settings`."""


def parse_option_grid(values: Mapping[str, object], recipe: PathLike | None = None) -> OptionGrid:
    """Validate `values`, and merge them over those of a recipe. A value of None is not set."""
    option_grid = {} if recipe is None else _read_recipe(Path(recipe))
    overrides = _OptionParser(Path(), lambda name: f"`{name}`").parse(values)
    if overrides.keys() & _DURATION_OPTIONS:
        option_grid = {k: v for k, v in option_grid.items() if k not in _DURATION_OPTIONS}
    option_grid |= overrides
    trial_count = math.prod(map(len, option_grid.values()))
    if trial_count > MAX_TRIALS:
        raise InvalidArgumentError(
            max(option_grid, key=lambda name: len(option_grid[name])),
            f"these values make {trial_count} runs, and the limit is {MAX_TRIALS}",
        )
    return {name: option_grid[name] for name in _FIELDS if name in option_grid}


def expand_option_grid(option_grid: OptionGrid) -> list[TrainOptions]:
    """The options of each trial. A grid with one value for each option has one trial."""
    return [
        TrainOptions.model_validate(dict(zip(option_grid, values, strict=True)))
        for values in itertools.product(*option_grid.values())
    ]


def create_option_grid(options: TrainOptions) -> OptionGrid:
    """The grid whose only trial is `options`."""
    return {name: [value] for name, value in options.get_set_values().items()}


def _read_recipe(path: Path) -> OptionGrid:
    path = _find_recipe(path)
    if path.stat().st_size > _MAX_RECIPE_BYTES:
        raise InvalidArgumentError(
            "recipe", f"{path} is too large for a recipe; the limit is 1 MiB"
        )
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InvalidArgumentError(
            "recipe", f"{path} is not UTF-8; save it with that encoding"
        ) from error
    except tomllib.TOMLDecodeError as error:
        raise InvalidArgumentError(
            "recipe",
            f'{path} is not TOML: {error}. Expected lines such as lr = 0.01 and optimizer = "sgd"',
        ) from error
    if not table:
        raise InvalidArgumentError("recipe", f"{path} has no settings")
    try:
        return _OptionParser(path.parent, to_recipe_key).parse(table)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(error.parameter, f"{path}: {error}") from error


def _find_recipe(path: Path) -> Path:
    if path.is_file():
        return path
    built_in_paths = {file.stem: file for file in sorted(BUILT_IN_RECIPE_DIRECTORY.glob("*.toml"))}
    if str(path) not in built_in_paths:
        raise InvalidArgumentError(
            "recipe",
            f"there is no recipe file {path}; expected a TOML file, "
            f"or one of: {', '.join(built_in_paths)}",
        )
    return built_in_paths[str(path)]


@dataclass(frozen=True)
class _OptionParser:
    """Parses the options of one source: the keyword arguments, or a recipe file.

    Attributes:
        base_directory: What relative paths are relative to.
        format_name: Spells an option's name in a message, as that source does.
    """

    base_directory: Path
    format_name: Callable[[str], str]

    def parse(self, raw_values: Mapping[str, object]) -> OptionGrid:
        option_grid: OptionGrid = {}
        for key, raw_value in raw_values.items():
            name = key.lower().replace("-", "_")
            if isinstance(raw_value, dict):
                raise InvalidArgumentError(
                    name, f"expected one setting a line, with no tables, got [{key}]"
                )
            if name not in _FIELDS:
                raise InvalidArgumentError(name, self._describe_unknown_key(key))
            if name in option_grid:
                raise InvalidArgumentError(name, f"{self.format_name(name)} is set twice")
            if raw_value is not None:
                option_grid[name] = self._parse_values(name, raw_value)
        return option_grid

    def _parse_values(self, name: str, raw_value: object) -> list[object]:
        items = self._split_values(name, raw_value)
        values = list(dict.fromkeys(self._parse_value(name, item) for item in items))
        if not values or (len(values) > 1 and name in _SINGLE_VALUE_OPTIONS):
            raise InvalidArgumentError(
                name, f"expected one value for {self.format_name(name)}, got {len(values)}"
            )
        return values

    def _split_values(self, name: str, raw_value: object) -> list[object]:
        """The items of a list or of comma-separated text, unless they could be one value."""
        if isinstance(raw_value, (np.ndarray, np.generic)):
            raw_value = raw_value.tolist()
        items: Iterable[object] = [raw_value]
        if isinstance(raw_value, (list, range)) or (
            isinstance(raw_value, tuple) and name != "size"
        ):
            items = raw_value[: MAX_TRIALS + 1]
        values: list[object] = []
        for item in items:
            if isinstance(item, str) and name not in _PATH_OPTIONS:
                values += self._split_text(name, item)
            else:
                values.append(item)
        if name == "size" and len(values) == 2 and all(str(side).isdigit() for side in values):
            first, second = values
            sweep = "" if first == second else f", or {first}x{first},{second}x{second}"
            raise InvalidArgumentError(
                name,
                f"cannot tell whether {self.format_name(name)} {first} and {second} is one size or "
                f"two; write {first}x{second}{sweep}",
            )
        return values

    def _split_text(self, name: str, text: str) -> list[str]:
        is_float = "float" in repr(_FIELDS[name].annotation)
        pattern = _AMBIGUOUS_FLOAT if is_float else _AMBIGUOUS_INTEGER
        if pattern.fullmatch(text.strip()):
            number = text.replace(",", "." if is_float else "")
            raise InvalidArgumentError(
                name,
                f"cannot tell whether {self.format_name(name)} {text} is one number or two; "
                f"write {number}, or give the values separately or as a list",
            )
        return [part.strip() for part in text.split(",")]

    def _parse_value(self, name: str, value: object) -> object:
        if name == "size":
            return format_size(*parse_size(value))
        if name in _PATH_OPTIONS:
            return self._parse_path(name, value)
        if isinstance(value, bool) and _FIELDS[name].annotation is not bool:
            value = str(value)  # pydantic would convert it to 0 or 1.
        if isinstance(value, str) and name in _MODEL_NAME_OPTIONS:
            value = value.lower()
        elif isinstance(value, str) and value[:1].isalpha():
            value = value.lower().replace("_", "-")
        try:
            return getattr(TrainOptions.model_validate({name: value}), name)
        except ValidationError as error:
            expected = " or ".join(
                details["msg"].removeprefix("Input should be ").partition(", unable to")[0]
                for details in error.errors()
            )
            raise InvalidArgumentError(
                name, f"expected {self.format_name(name)} to be {expected}, got {value}"
            ) from error

    def _parse_path(self, name: str, value: object) -> str:
        if not isinstance(value, (str, os.PathLike)):
            raise InvalidArgumentError(
                name, f"expected {self.format_name(name)} to be a path, got {value}"
            )
        path = self.base_directory / Path(value).expanduser()
        if name == "weights":
            # timm reads the suffix, which the target of a link into the Hugging Face cache lacks.
            return str(path.parent.resolve() / path.name)
        return str(path.resolve())

    def _describe_unknown_key(self, key: str) -> str:
        abbreviated_key = key.replace("learning", "l")  # So that learning_rate matches lr.
        matches = difflib.get_close_matches(abbreviated_key, _FIELDS, 1, _MIN_SUGGESTION_SIMILARITY)
        suggestion = f". Did you mean {self.format_name(matches[0])}?" if matches else ""
        return f"unknown setting {key}{suggestion}"
