"""Validating the arguments of the public functions."""

import os
from numbers import Integral
from pathlib import Path

from dnnpipe.errors import InvalidArgumentError


def parse_path(value: object, parameter: str) -> Path:
    if not isinstance(value, (str, os.PathLike)):
        raise InvalidArgumentError(
            parameter, f"expected `{parameter}` to be a path, got {type(value).__name__}"
        )
    return Path(value)


def validate_positive_integer(value: object, parameter: str) -> None:
    if not isinstance(value, Integral) or int(value) < 1:
        raise InvalidArgumentError(
            parameter, f"expected `{parameter}` to be an integer of 1 or more, got {value!r}"
        )
