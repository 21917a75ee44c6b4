"""The flags of OpenCV's classification sample, which describe an external network."""

import re
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option
from typer.core import TyperCommand


def _create_option(description: str, *names: str, metavar: str | None = None) -> Any:
    return Option(*names, metavar=metavar, help=f"For an external ONNX file, {description}")


Mean = Annotated[
    str | None,
    _create_option(
        "subtract this mean from pixels of 0 to 255, in the network's channel order.",
        metavar="A B C",
    ),
]
Scale = Annotated[
    str | None, _create_option("multiply pixels by this factor, after --mean.", metavar="S")
]
Std = Annotated[
    str | None,
    _create_option("divide pixels by this standard deviation, after --scale.", metavar="A B C"),
]
Width = Annotated[int | None, _create_option("set the input width, if it is dynamic.", metavar="W")]
Height = Annotated[
    int | None, _create_option("set the input height, if it is dynamic.", metavar="H")
]
Rgb = Annotated[
    bool | None, _create_option("set the channel order. The default is BGR.", "--rgb/--bgr")
]
Crop = Annotated[
    bool | None,
    _create_option(
        "center-crop or stretch each image. The default is to stretch.", "--crop/--stretch"
    ),
]
Labels = Annotated[
    Path | None,
    _create_option("read the class names from this file, one on each line.", metavar="FILE"),
]
Head = Annotated[
    Literal["softmax", "sigmoid"] | None,
    _create_option("apply this to the logits. sigmoid is for multi-label classification."),
]

_PARAMETER_NAMES = ("mean", "std", "scale", "width", "height", "rgb", "crop", "labels", "head")
_PER_CHANNEL_FLAGS = ("--mean", "--std")
_MAX_CHANNEL_COUNT = 3
_NUMBER = re.compile(r"[-+(\[]*\.?[0-9][-+0-9.e/]*[,)\]]?")
_RAY_ADDRESS = re.compile(r"auto|local|ray://.*|[^/]+:[0-9]+")
_NEGATED_FLAGS = {"--rgb": "--bgr", "--crop": "--stretch"}


def get_preprocessing_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The preprocessing parameters among a command's `arguments` that are set."""
    return {name: arguments[name] for name in _PARAMETER_NAMES if arguments[name] is not None}


class OpenCvSampleCommand(TyperCommand):
    """Accepts the sample's own syntax: `--mean 104 117 123`, `--crop True` and `--rgb=true`.

    It also lets `--ray` omit its value, which Typer cannot express either.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        normalized = []
        remaining = deque(args)
        while remaining and remaining[0] != "--":
            argument = remaining.popleft()
            if argument in _PER_CHANNEL_FLAGS:
                argument = _attach_numbers(argument, remaining)
            elif argument == "--ray":
                has_address = remaining and _RAY_ADDRESS.fullmatch(remaining[0])
                argument = f"--ray={remaining.popleft() if has_address else 'local'}"
            elif argument.partition("=")[0] in _NEGATED_FLAGS:
                argument = _resolve_boolean_flag(argument, remaining)
            normalized.append(argument)
        return super().parse_args(ctx, [*normalized, *remaining])


def _attach_numbers(flag: str, remaining: deque[str]) -> str:
    """Consume the numbers that follow `flag`, and make them its one value."""
    numbers: list[str] = []
    while remaining and len(numbers) < _MAX_CHANNEL_COUNT and _NUMBER.fullmatch(remaining[0]):
        numbers.append(remaining.popleft())
    return f"{flag}={' '.join(numbers)}" if numbers else flag


def _resolve_boolean_flag(argument: str, remaining: deque[str]) -> str:
    """Replace a flag that has a truth value, attached or next in line, with one that has none."""
    flag, equals_sign, value = argument.partition("=")
    if not equals_sign and remaining and remaining[0].lower() in ("true", "false"):
        value = remaining.popleft()
    if value.lower() in ("", "true", "1"):
        return flag
    if value.lower() in ("false", "0"):
        return _NEGATED_FLAGS[flag]
    return argument
