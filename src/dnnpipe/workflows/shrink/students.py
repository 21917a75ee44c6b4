"""The smaller networks that may replace a run's, and the options that train them."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dnnpipe.data.image.resize import ResizeConfig, format_size, parse_size
from dnnpipe.models.config import ModelConfig, is_backbone, is_mlp, parse_mlp_widths
from dnnpipe.train.architectures import DEFAULT_BACKBONE
from dnnpipe.train.config import TrainOptions
from dnnpipe.train.config_io import TrainSettings
from dnnpipe.utils.logging import logger

BACKBONES = (DEFAULT_BACKBONE, "mobilenetv3_small_100.lamb_in1k")

# Each input size is about this fraction of the previous one, in multiples of the step.
_SIZE_DECAY = 0.85
_BACKBONE_SIZE_STEP = 32
_MIN_BACKBONE_SIZE = 64
_CNN_SIZE_STEP = 4
_MIN_CNN_SIZE = 8
_MLP_HIDDEN_WIDTHS = (256, 128, 64, 32, 16)
_MAX_MLP_INPUT_VALUES = 3 * 32 * 32
_RESIZED_FINE_TUNING_EPOCHS = 4
_PRUNED_FRACTION = 0.5
# Half of the default, because the weights are already fine-tuned on this dataset.
_PRUNED_FINE_TUNING_LR = 1.2e-3
# What the user has said about the data holds for any network.
_INHERITED_OPTIONS = {
    "augment",
    "balance",
    "corrupt",
    "flip",
    "light",
    "sharpen",
    "shift",
    "turn",
    "unlabeled",
    "zoom",
}


class Student(NamedTuple):
    options: TrainOptions
    pruned_fraction: float = 0

    @property
    def name(self) -> str:
        prefix = "pruned " if self.pruned_fraction else ""
        return f"{prefix}{self.options.model} at {self.options.size}"


Family = list[Student]
"""Students of one kind. Each is faster and less accurate than the previous one."""


def list_student_families(
    teacher: ModelConfig, run_path: str, *, is_prunable: bool = False
) -> list[Family]:
    """The most promising family comes first."""
    if is_backbone(teacher.architecture):
        return _list_backbone_families(teacher, run_path, is_prunable=is_prunable)
    if is_mlp(teacher.architecture):
        max_width = max(parse_mlp_widths(teacher.architecture)[1:-1], default=0)
        return [_list_mlps(teacher, [width for width in _MLP_HIDDEN_WIDTHS if width < max_width])]

    smaller_sizes = list_input_sizes(teacher.input, _CNN_SIZE_STEP, _MIN_CNN_SIZE)[1:]
    families = [[Student(TrainOptions(model="cnn", size=size)) for size in smaller_sizes]]
    if math.prod(teacher.input.shape) <= _MAX_MLP_INPUT_VALUES:
        families.append(_list_mlps(teacher, _MLP_HIDDEN_WIDTHS))
    return families


def list_input_sizes(resize_config: ResizeConfig, step: int, min_side: int) -> list[str]:
    """The config's own size, then ever smaller ones of about the same aspect ratio."""
    width, height = resize_config.width, resize_config.height
    sizes = [format_size(width, height)]
    side = short_side = min(width, height)
    while (side := step * min(round(side * _SIZE_DECAY / step), (side - 1) // step)) >= min_side:
        sizes.append(
            format_size(*(step * round(n * side / short_side / step) for n in (width, height)))
        )
    return sizes


def create_common_options(
    teacher: ModelConfig, settings: TrainSettings | None, run_path: str
) -> TrainOptions:
    """The options that every student has. `settings` is None for a run of format version 1."""
    options = TrainOptions(teacher=run_path, resize=teacher.input.mode, head=teacher.head)
    if settings is None:
        return options
    names = _INHERITED_OPTIONS & settings.asked.keys()
    if settings.recipe.unlabeled and not Path(settings.recipe.unlabeled).is_dir():
        logger.warning(f"the run's unlabeled images, {settings.recipe.unlabeled}, are missing")
        names.discard("unlabeled")
    inherited_values = settings.recipe.model_dump(include=names, exclude_none=True)
    return options.merge(TrainOptions(**inherited_values))


def create_timing_config(teacher: ModelConfig, student: TrainOptions) -> ModelConfig:
    """Enough of a student to time it before it is trained."""
    width, height = parse_size(student.size)
    resize_config = teacher.input.model_copy(update={"width": width, "height": height})
    fields = {"architecture": student.model, "activation": "relu", "bias": True}
    return teacher.model_copy(update=fields | {"input": resize_config})


def _list_backbone_families(
    teacher: ModelConfig, run_path: str, *, is_prunable: bool
) -> list[Family]:
    # timm takes seconds to import.
    from dnnpipe.models.timm_backbone import accepts_any_input_size, get_pretrained_config

    architecture = teacher.architecture
    sizes = list_input_sizes(teacher.input, _BACKBONE_SIZE_STEP, _MIN_BACKBONE_SIZE)
    resized_family = []
    if accepts_any_input_size(get_pretrained_config(architecture)):
        own_weights = TrainOptions(model=architecture, init=run_path)
        options = [own_weights.merge(TrainOptions(size=size)) for size in sizes]
        if is_prunable:  # Pruning loses less accuracy than a lower size of equal speed does.
            lr = TrainOptions(lr=_PRUNED_FINE_TUNING_LR)
            resized_family = [Student(each.merge(lr), _PRUNED_FRACTION) for each in options]
        else:
            epochs = TrainOptions(epochs=_RESIZED_FINE_TUNING_EPOCHS)
            resized_family = [Student(each.merge(epochs)) for each in options[1:]]
    other_families = [
        [Student(TrainOptions(model=name, size=size)) for size in sizes]
        for name in BACKBONES
        if name != architecture
    ]
    if architecture in BACKBONES:
        return [resized_family, *other_families]
    return [*other_families, resized_family]


def _list_mlps(teacher: ModelConfig, hidden_widths: Sequence[int]) -> Family:
    input_count = math.prod(teacher.input.shape)
    size = format_size(teacher.input.width, teacher.input.height)
    return [
        Student(TrainOptions(model=f"mlp:{input_count}-{width}-{len(teacher.labels)}", size=size))
        for width in hidden_widths
    ]
