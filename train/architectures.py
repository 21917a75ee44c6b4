"""The architecture families, and how training differs between them."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from dnnpipe.data.image.resize import MAX_SIDE, ResizeConfig, ResizeMode
from dnnpipe.errors import InvalidArgumentError
from dnnpipe.models.config import is_backbone, is_mlp, parse_mlp_widths
from dnnpipe.train.config import TrainOptions
from dnnpipe.train.statistics import SMALL_IMAGE_SIDE, DatasetStatistics

DEFAULT_BACKBONE = "mobilenetv3_large_100.ra_in1k"
# The sides of a fitted input are multiples of the network's total stride.
BACKBONE_STRIDE = 32
CNN_STRIDE = 8
MIN_STRIDES_PER_SIDE = 2
# Small photos are enlarged to the area of a square of this side.
_SMALL_PHOTO_INPUT_SIDE = 128
# The inputs that a time budget may fall back to, as fractions of each side.
_SMALLER_SCALES = (6 / 7, 5 / 7, 4 / 7, 3 / 7, 2 / 7)
FROM_SCRATCH_OPTIONS = ("activation", "bias", "pixels", "weight_std")

Size = tuple[int, int]
"""A width and a height."""


@dataclass(frozen=True)
class Architecture(ABC):
    """A family's subclass, with the value of the `model` option as its `name`."""

    name: str
    is_pretrained: ClassVar[bool] = False
    benefits_from_bf16: ClassVar[bool] = True
    benefits_from_muon: ClassVar[bool] = False
    benefits_from_augmentation: ClassVar[bool] = True

    def validate_options(self, options: TrainOptions) -> None:
        """Raise if an option does not apply to this family."""
        if options.weights:
            raise InvalidArgumentError(
                "weights", f"`weights` is for timm backbones; {self.name} trains from scratch"
            )
        if options.few_shot:
            raise InvalidArgumentError(
                "few_shot", f"`few_shot=True` needs a timm name as `model`, got {self.name}"
            )
        if not options.init and (options.freeze or options.hold_stride):
            raise InvalidArgumentError(
                "freeze" if options.freeze else "hold_stride",
                f"{self.name} has no trained weights to freeze; "
                f"give a timm name as `model`, or a run as `init`",
            )

    def get_name_for_classes(self, class_count: int) -> str:
        """The name of this architecture with `class_count` outputs."""
        return self.name

    def list_smaller_sizes(self, size: Size) -> list[Size]:
        """Inputs that are faster to train at than `size`, from the largest."""
        return []

    @abstractmethod
    def create_resize_config(
        self, size: Size | None, mode: ResizeMode, statistics: DatasetStatistics
    ) -> ResizeConfig:
        """The network's input. Without a `size`, it is fitted to the dataset's images."""


class MlpArchitecture(Architecture):
    # Its layers are too small to repay the conversions.
    benefits_from_bf16 = False
    # It has a weight for each pixel position, so moving the image only adds noise.
    benefits_from_augmentation = False

    def validate_options(self, options: TrainOptions) -> None:
        super().validate_options(options)
        has_hidden_layer = len(parse_mlp_widths(self.name)) > 2
        if options.dropout and not (has_hidden_layer or options.freeze):
            raise InvalidArgumentError(
                "dropout", f"`dropout` follows each hidden layer, and {self.name} has none"
            )
        if options.first_scale < 1:
            raise InvalidArgumentError(
                "first_scale", "an MLP has one input size, so `first_scale` must be 1"
            )

    def get_name_for_classes(self, class_count: int) -> str:
        return f"{self.name.rpartition('-')[0]}-{class_count}"

    def create_resize_config(
        self, size: Size | None, mode: ResizeMode, statistics: DatasetStatistics
    ) -> ResizeConfig:
        """The size and channel count that give as many values as the first layer takes."""
        input_count = parse_mlp_widths(self.name)[0]
        square_sides = math.isqrt(input_count), math.isqrt(input_count // 3)
        candidates = [size] if size else [statistics.size, *((side, side) for side in square_sides)]
        for width, height in candidates:
            area = width * height
            if input_count in (area, 3 * area) and max(width, height) <= MAX_SIDE:
                channels = 1 if input_count == area else 3
                return ResizeConfig(width=width, height=height, channels=channels, mode=mode)
        width, height = candidates[0]
        raise InvalidArgumentError(
            "model",
            f"{self.name} takes {input_count} values, but a {width}x{height} image has "
            f"{width * height} in gray and {3 * width * height} in color. "
            f"Change the first width, or `size`",
        )


class CnnArchitecture(Architecture):
    benefits_from_muon = True

    def create_resize_config(
        self, size: Size | None, mode: ResizeMode, statistics: DatasetStatistics
    ) -> ResizeConfig:
        if size is None and statistics.has_small_images:
            size = statistics.size
        elif size is None:
            size = SMALL_IMAGE_SIDE, SMALL_IMAGE_SIDE
            if mode != "crop":
                size = _fit_aspect_ratio(size, statistics, CNN_STRIDE)
        width, height = size
        channels = 1 if statistics.is_gray else 3
        return ResizeConfig(width=width, height=height, channels=channels, mode=mode)


class BackboneArchitecture(Architecture):
    is_pretrained = True

    def validate_options(self, options: TrainOptions) -> None:
        for name in FROM_SCRATCH_OPTIONS:
            if not options.is_neutral(name):
                reference = f"{name}=False" if getattr(options, name) is False else name
                raise InvalidArgumentError(
                    name, f"`{reference}` is for mlp:WIDTHS and cnn; {self.name} comes with its own"
                )

    def list_smaller_sizes(self, size: Size) -> list[Size]:
        from dnnpipe.models import timm_backbone  # timm is slow to import.

        if not timm_backbone.accepts_any_input_size(timm_backbone.get_pretrained_config(self.name)):
            return []
        width, height = size
        sizes = [(scale_side(width, scale), scale_side(height, scale)) for scale in _SMALLER_SCALES]
        return [smaller for smaller in dict.fromkeys(sizes) if smaller != size]

    def create_resize_config(
        self, size: Size | None, mode: ResizeMode, statistics: DatasetStatistics
    ) -> ResizeConfig:
        from dnnpipe.models import timm_backbone  # timm is slow to import.

        if size is None:
            pretrained_config = timm_backbone.get_pretrained_config(self.name)
            _, height, width = pretrained_config.input_size
            size = width, height
            is_resizable = timm_backbone.accepts_any_input_size(pretrained_config)
            if is_resizable and statistics.has_small_photos:
                size = _SMALL_PHOTO_INPUT_SIDE, _SMALL_PHOTO_INPUT_SIDE
            if is_resizable and mode != "crop":
                size = _fit_aspect_ratio(size, statistics, BACKBONE_STRIDE)
        width, height = size
        return ResizeConfig(width=width, height=height, channels=3, mode=mode)


def create_architecture(name: str) -> Architecture:
    """The family of a value of the `model` option. A timm name gains its tag."""
    if is_mlp(name):
        return MlpArchitecture(name)
    if not is_backbone(name):
        return CnnArchitecture(name)
    from dnnpipe.models import timm_backbone  # timm is slow to import.

    pretrained_config = timm_backbone.get_pretrained_config(name.removeprefix("timm/"))
    return BackboneArchitecture(timm_backbone.get_tagged_name(pretrained_config))


def scale_side(side: int, scale: float) -> int:
    """One side of a smaller input for a backbone, in whole strides."""
    stride_count = max(round(side * scale / BACKBONE_STRIDE), MIN_STRIDES_PER_SIDE)
    return min(BACKBONE_STRIDE * stride_count, side)


def _fit_aspect_ratio(size: Size, statistics: DatasetStatistics, stride: int) -> Size:
    """A size with about the area of `size`, and about the aspect ratio of the median image.

    Where the short side is rounded down, the long side follows it and the area shrinks.
    """
    area = math.prod(size)
    aspect_ratio = max(statistics.size) / min(statistics.size)
    short_side = max(round(math.sqrt(area / aspect_ratio) / stride), MIN_STRIDES_PER_SIDE) * stride
    if short_side >= math.sqrt(area) - stride / 2:
        return size
    long_side = round(min(area / short_side, short_side * aspect_ratio) / stride) * stride
    if statistics.width > statistics.height:
        return long_side, short_side
    return short_side, long_side
