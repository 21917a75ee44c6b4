"""The preprocessing of an external network, and the options of OpenCV's sample that define it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field, FiniteFloat, ValidationError

from dnnpipe.data.class_names import read_class_names, validate_class_names
from dnnpipe.data.image.decode import ImageArray
from dnnpipe.data.image.resize import MAX_SIDE, ResizeConfig, Side, to_blob
from dnnpipe.errors import InvalidArgumentError
from dnnpipe.models.outputs import FloatArray, Head
from dnnpipe.utils.logging import logger

PREPROCESSING_ADVICE = (
    "Give the options of OpenCV's classification sample: `mean`, `std`, `scale`, `rgb` and `crop`. "
    'An ImageNet model from PyTorch usually takes `mean="123.675 116.28 103.53"` '
    '`std="58.395 57.12 57.375"` `rgb=True` `crop=True`; one that takes plain BGR from 0 to 255, '
    "`scale=1`"
)

_EXPECTED_VALUES = {
    "mean": "a number for each channel",
    "std": "a number for each channel",
    "scale": "a number above 0, such as 0.0039 or 1/255",
    "rgb": "true or false",
    "crop": "true or false",
    "width": f"an integer from 1 to {MAX_SIDE}",
    "height": f"an integer from 1 to {MAX_SIDE}",
    "labels": "a file with one name on each line, or a list of names",
    "head": "softmax or sigmoid",
}


@dataclass(frozen=True)
class Preprocessing:
    """The network takes `(pixel - mean) / std`, for pixels of 0 to 255 in its own channel order.

    Attributes:
        source: Where these values came from, for messages.
    """

    resize_config: ResizeConfig
    mean: tuple[float, ...]
    std: tuple[float, ...]
    rgb: bool
    source: str

    def create_network_input(self, images: ImageArray) -> FloatArray:
        """Normalize in NumPy, as the network's authors do, to check the graph's version against."""
        blob = to_blob(images)
        if self.rgb:
            blob = blob[:, ::-1]
        mean = np.reshape(self.mean, (-1, 1, 1))
        std = np.reshape(self.std, (-1, 1, 1))
        return np.ascontiguousarray((blob - mean) / std, np.float32)

    def __str__(self) -> str:
        formula = f"(pixel - {_format_numbers(self.mean)}) / {_format_numbers(self.std)}"
        if self.resize_config.channels == 3:
            formula = f"{'RGB' if self.rgb else 'BGR'}, {formula}"
        return f"from {self.source}: {self.resize_config}; {formula}"


def _format_numbers(values: tuple[float, ...]) -> str:
    return " ".join(f"{value:g}" for value in values)


def _parse_fraction(value: Any) -> Any:
    """A scale is often written as 1/255."""
    if not isinstance(value, str) or "/" not in value:
        return value
    numerator, _, denominator = value.partition("/")
    return float(numerator) / float(denominator) if float(denominator) else value


def _split_numbers(value: Any) -> Any:
    if isinstance(value, str):
        return re.findall(r"[^\s,()\[\]]+", value)
    return None if value is None else np.ravel(value).tolist()


def _validate_ordered(value: Any) -> Any:
    if isinstance(value, (set, frozenset)):
        raise ValueError("a set has no order")
    return value


_Number = Annotated[FiniteFloat, BeforeValidator(_parse_fraction)]
_Numbers = Annotated[tuple[_Number, ...] | None, BeforeValidator(_split_numbers)]


class PreprocessingOptions(BaseModel, frozen=True, extra="forbid", coerce_numbers_to_str=True):
    """The sample takes `blobFromImage(image, scale, (width, height), mean, rgb, crop) / std`."""

    mean: _Numbers = None
    std: _Numbers = None
    scale: Annotated[_Number, Field(gt=0)] | None = None
    rgb: bool | None = None
    crop: bool | None = None
    width: Side | None = None
    height: Side | None = None
    labels: Annotated[Path | list[str] | None, BeforeValidator(_validate_ordered)] = None
    head: Head | None = None
    """The function to apply to logits."""

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "PreprocessingOptions":
        try:
            return cls(**keywords)
        except ValidationError as error:
            parameter = str(error.errors()[0]["loc"][0])
            message = (
                f"there is no option '{parameter}'; the preprocessing options are "
                + ", ".join(cls.model_fields)
            )
            if expected := _EXPECTED_VALUES.get(parameter):
                message = f"expected `{parameter}` to be {expected}; got {keywords[parameter]}"
            raise InvalidArgumentError(parameter, message) from error

    @property
    def defines_pixel_values(self) -> bool:
        """A size or labels alone leave open which values the network expects."""
        return any(value is not None for value in (self.mean, self.std, self.scale, self.rgb))

    def validate_unset(self, name: str) -> None:
        """Raise if any option is set, because the source `name` has its own preprocessing."""
        if parameter := next(iter(self.model_dump(exclude_none=True)), None):
            raise InvalidArgumentError(
                parameter,
                f"`{parameter}` is for external networks; {name} has its own preprocessing and "
                f"labels",
            )

    def read_labels(self) -> list[str] | None:
        if isinstance(self.labels, Path):
            return read_class_names(self.labels)
        if not self.labels:
            return self.labels
        return validate_class_names(self.labels, "labels")

    def resolve_preprocessing(
        self, channels: int, height: int | None, width: int | None
    ) -> Preprocessing:
        """Combine the options with the dimensions that the network fixes."""
        width = self.width or width
        height = self.height or height
        if not (width and height):
            raise InvalidArgumentError(
                "height" if width else "width",
                "this network does not fix its input size; give `width` and `height`",
            )
        mean = self._resolve_mean(channels)
        std = self._resolve_std(channels)
        resize_config = ResizeConfig.model_validate(
            {
                "width": width,
                "height": height,
                "channels": channels,
                "mode": "crop" if self.crop else "stretch",
                "filter": "linear",
            }
        )
        return Preprocessing(resize_config, mean, std, rgb=bool(self.rgb), source="the options")

    def _resolve_mean(self, channels: int) -> tuple[float, ...]:
        mean = self.mean or (0,)
        if len(mean) == 1 and mean[0] and channels == 3:
            raise InvalidArgumentError(
                "mean",
                f"OpenCV's sample would subtract `mean={mean[0]:g}` from the first channel alone. "
                f'For every channel, give `mean="{_format_numbers(mean * channels)}"`',
            )
        channel_means = _broadcast_to_channels(mean, channels, "mean")
        if 0 < max(mean) <= 1:
            scaled_mean = tuple(255 * value for value in mean)
            logger.warning(
                "`mean` is subtracted from pixels of 0 to 255, before `scale`, as in OpenCV's "
                f"sample. For a mean on the scale of 0 to 1, give {_format_numbers(scaled_mean)}"
            )
        return channel_means

    def _resolve_std(self, channels: int) -> tuple[float, ...]:
        """The divisor of each channel, with `scale` included."""
        # The sample's default, 0 0 0, means no division.
        std = self.std if self.std and any(self.std) else (1,)
        channel_stds = _broadcast_to_channels(std, channels, "std")
        if not all(std):
            raise InvalidArgumentError("std", "`std` contains a 0, and pixels are divided by it")
        if self.scale is None and max(std) < 1:
            logger.warning(
                "`std` divides pixels of 0 to 255, as in OpenCV's sample. For a std on the scale "
                "of 0 to 1, also give `scale=1/255`"
            )
        return tuple(value / (self.scale or 1) for value in channel_stds)


def _broadcast_to_channels(
    values: tuple[float, ...], channels: int, parameter: str
) -> tuple[float, ...]:
    """One value, or three equal values, serve any number of channels."""
    if len(values) == channels:
        return values
    if len(values) in (1, 3) and len(set(values)) == 1:
        return values[:1] * channels
    raise InvalidArgumentError(
        parameter,
        f"expected {channels} number(s) in `{parameter}`, one for each channel of the network; "
        f"got {len(values)}",
    )
