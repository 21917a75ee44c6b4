"""Options and output that several commands have in common."""

import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from io import BufferedIOBase
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, cast

from typer import Argument, Option

from dnnpipe.errors import InvalidArgumentError
from dnnpipe.utils.logging import NEXT_COMMAND_TOPIC, escape_unprintable, logger
from dnnpipe.utils.urls import resembles_url

if TYPE_CHECKING:
    from dnnpipe.infer.stdin import StandardInput


Model = Annotated[Path, Argument(metavar="MODEL.onnx", help="The ONNX model file.")]
Force = Annotated[bool, Option("--force", help="Replace what is already at --out.")]
Weights = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        help="A local checkpoint of the timm model's pretrained weights, in place of a download.",
    ),
]
Backend = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The inference backend: opencv (the default), openvino, cuda, vkcom, or auto "
        "for the fastest.",
    ),
]
Target = Annotated[
    str | None,
    Option(metavar="NAME", help="The device, such as cpu, gpu or ncs2. See `dnnpipe backends`."),
]
Precision = Annotated[
    Literal["auto", "fp32"],
    Option(help="fp32 keeps a backend from choosing BF16 or TF32. INT8 is chosen at export."),
]
TableOrJson = Annotated[Literal["table", "json"], Option(help="The output format.")]
Threads = Annotated[
    int | None, Option(metavar="N", help="Use at most N CPU cores. The default is all of them.")
]
Columns = Annotated[
    list[str] | None,
    Option(
        "--column",
        metavar="ROLE=NAME",
        help="Name the table column that holds the path, label, split or group, as in "
        "label=breed or group=none.",
    ),
]


def parse_columns(assignments: Sequence[str] | None) -> dict[str, str]:
    pairs = (assignment.partition("=") for assignment in assignments or ())
    return {role.strip().lower(): name for role, _, name in pairs}


def parse_ood_threshold(text: str | None) -> float | Literal["off"] | None:
    if text is None:
        return None
    if text.strip().lower() == "off":
        return "off"
    try:
        return float(text)
    except ValueError:
        raise InvalidArgumentError(
            "ood_threshold", f"expected `ood_threshold` to be a number or off, got '{text}'"
        ) from None


def resolve_stdin(inputs: list[str]) -> "list[str | StandardInput]":
    """The inputs, with standard input in place of `-`."""
    from dnnpipe.infer.stdin import STDIN, StandardInput

    if STDIN in inputs and sys.stdin is None:
        raise InvalidArgumentError("inputs", "- stands for standard input, which is closed")
    return [
        StandardInput(cast(BufferedIOBase, sys.stdin.buffer)) if name == STDIN else name
        for name in inputs
    ]


def format_command(*arguments: object) -> str:
    """A dnnpipe command, quoted so that it can be pasted into a shell."""
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join(["dnnpipe", *map(str, arguments)])


def suggest_command(*arguments: object) -> None:
    redacted_arguments = [
        "URL" if resembles_url(str(argument)) else argument for argument in arguments
    ]
    logger.info(f"next: {format_command(*redacted_arguments)}", extra={"topic": NEXT_COMMAND_TOPIC})


def print_line(line: str) -> None:
    print(escape_unprintable(line), flush=True)
