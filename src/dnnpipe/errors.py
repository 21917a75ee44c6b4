"""The errors that dnnpipe raises on purpose.

A message names a Python parameter in backticks: `top_k`, `force=True` or `precision="fp16"`. The
command line shows those as `--top-k`, `--force` and `--precision fp16`.
"""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_EXTRA_BY_PACKAGE = {
    "httptools": "serve",
    "huggingface_hub": "train",
    "matplotlib": "tools",
    "onnxruntime": "tools",
    "openpyxl": "tools",
    "openvino": "openvino",
    "pandas": "tools",
    "pillow_heif": "heic",
    "prometheus_client": "serve",
    "pyarrow": "tools",
    "python_multipart": "serve",
    "ray": "ray",
    "safetensors": "train",
    "scipy": "tools",
    "sklearn": "tools",
    "starlette": "serve",
    "tensorboard": "tensorboard",
    "timm": "train",
    "tomli": "train",
    "tomli_w": "train",
    "torch": "train",
    "torchvision": "train",
    "uvicorn": "serve",
}
# Past this version, the markers in pyproject.toml leave these packages out of their extras.
_MAX_PYTHON = (3, 14)
_PYTHON_LIMITED_PACKAGES = {"onnxruntime": "ONNX Runtime", "ray": "Ray"}
# What `pathlib` makes of a URL that was given in place of a path. It may hold a password.
_URL_AS_PATH = re.compile(r"\b(rt[sm]p\w*|https?):[/\\][^/\s]\S*", re.IGNORECASE)
_MAX_SUMMARY_LENGTH = 300


class DnnpipeError(Exception):
    """The base class of every error that dnnpipe raises. The message names the cause."""

    def __str__(self) -> str:
        return _URL_AS_PATH.sub(r"\1://...", super().__str__())

    def __reduce__(self) -> tuple[object, ...]:
        """Unpickle without calling `__init__`, whose parameters differ between subclasses."""
        return type(self).__new__, (type(self), *self.args), vars(self)


class InvalidArgumentError(DnnpipeError):
    """An argument has an invalid value, or conflicts with another argument.

    Attributes:
        parameter: The name of the Python parameter or recipe key.
    """

    def __init__(self, parameter: str, message: str):
        super().__init__(message)
        self.parameter = parameter


class PictureError(DnnpipeError):
    """One image or video could not be read."""


class DatasetError(DnnpipeError):
    """A dataset or a list of class names is missing, damaged, ambiguous or unsuitable."""


class RunDirectoryError(DnnpipeError):
    """A run directory is incomplete, damaged, from a later release, or cannot be resumed."""


class ModelFileError(DnnpipeError):
    """A model or weights file is missing, damaged, from a later release, or unsuitable."""


class TrainingError(DnnpipeError):
    """Training could not start or finish, for example because the loss diverged."""


class ExportError(DnnpipeError):
    """A network cannot be converted to a model file that `cv2.dnn` computes correctly."""


class BackendError(DnnpipeError):
    """A backend is unavailable, or cannot run the model correctly."""


class OutputError(DnnpipeError):
    """An output could not be written, or writing it would lose data."""


class OutputExistsError(OutputError):
    """An output exists, and `force=True` would replace it.

    Attributes:
        path: The existing file or directory.
    """

    def __init__(self, path: Path, message: str):
        super().__init__(message)
        self.path = path


class MissingExtraError(DnnpipeError):
    """An optional dependency is not installed.

    Attributes:
        package: The import name of the missing package.
        extra: The dnnpipe extra that installs it.
    """

    def __init__(self, package: str):
        self.package = package
        self.extra = _EXTRA_BY_PACKAGE[package]
        command = f'pip install ".[{self.extra}]"'
        if package in _PYTHON_LIMITED_PACKAGES and sys.version_info[:2] > _MAX_PYTHON:
            current_version = "{}.{}".format(*sys.version_info)
            supported_version = "{}.{}".format(*_MAX_PYTHON)
            super().__init__(
                f"{_PYTHON_LIMITED_PACKAGES[package]} has no build for Python {current_version}. "
                f"In the dnnpipe checkout, with Python {supported_version}, run: {command}"
            )
        else:
            super().__init__(
                f"dnnpipe[{self.extra}] is not installed (there is no {package}). "
                f"In the dnnpipe checkout, run: {command}"
            )


@contextmanager
def explain_missing_extra() -> Iterator[None]:
    """Turn the failed import of an optional package into a `MissingExtraError`."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _EXTRA_BY_PACKAGE:
            raise
        raise MissingExtraError(package) from error


def summarize_error(error: BaseException | str) -> str:
    """A library's error as one short line, to quote inside a dnnpipe message."""
    text = " ".join(str(error).split()) or type(error).__name__
    if len(text) <= _MAX_SUMMARY_LENGTH:
        return text
    return f"{text[: _MAX_SUMMARY_LENGTH - 3]}..."
