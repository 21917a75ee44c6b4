"""Resolving the options that are needed before any image is decoded: the network and its input."""

from dataclasses import dataclass

from dnnpipe.data.image.depth import BitDepth
from dnnpipe.data.image.resize import ResizeConfig, ResizeMode, format_size, parse_size
from dnnpipe.errors import InvalidArgumentError
from dnnpipe.models.config import ModelConfig
from dnnpipe.train.architectures import (
    BACKBONE_STRIDE,
    DEFAULT_BACKBONE,
    FROM_SCRATCH_OPTIONS,
    MIN_STRIDES_PER_SIDE,
    Architecture,
    Size,
    create_architecture,
)
from dnnpipe.train.config import NO_GUIDE, TrainOptions
from dnnpipe.train.few_shot_options import (
    FOUNDATION_BACKBONE,
    is_few_shot_default,
    validate_few_shot_options,
)
from dnnpipe.train.inputs import TrainingInputs
from dnnpipe.train.statistics import DatasetStatistics

_AUGMENTATION_OPTIONS = (
    "flip",
    "shift",
    "zoom",
    "turn",
    "light",
    "sharpen",
    "corrupt",
    "first_scale",
)


@dataclass(frozen=True)
class ModelPlan:
    """The network to train. `options` has `model`, `size` and `resize` set to match."""

    options: TrainOptions
    architecture: Architecture
    resize_config: ResizeConfig

    def resize_input(self, size: Size) -> "ModelPlan":
        width, height = size
        return ModelPlan(
            self.options.merge(TrainOptions(size=format_size(width, height))),
            self.architecture,
            self.resize_config.model_copy(update={"width": width, "height": height}),
        )


def resolve_model_plan(options: TrainOptions, inputs: TrainingInputs) -> ModelPlan:
    """Choose the network and its input, and raise for options that cannot work together."""
    source = inputs.source
    if options.minutes and options.is_set("epochs"):
        raise InvalidArgumentError(
            "minutes", "`minutes` chooses the number of epochs; give it or `epochs`, not both"
        )
    if is_few_shot_default(options, source) and inputs.has_foundation_weights:
        options = options.merge(TrainOptions(few_shot=True))
    if options.few_shot:
        validate_few_shot_options(options, source)
        options = TrainOptions(model=FOUNDATION_BACKBONE).merge(options)
    needs_weights = options.weights or options.freeze or options.hold_stride
    may_fall_back = _prefers_small_photo_backbone(options, source.statistics) and not needs_weights
    if may_fall_back and not inputs.has_small_photo_weights:
        options = options.merge(TrainOptions(model="cnn"))
    init_run = inputs.get_init_run(options)
    init_config = init_run.model_config if init_run else None
    inputs.get_teacher(options)  # Raises if it does not know the dataset's classes.
    source.encoding.validate_options(options)
    if options.guide != NO_GUIDE and (options.teacher or not options.unlabeled):
        raise InvalidArgumentError(
            "guide", "`guide` is for `unlabeled` without a `teacher`; leave it out"
        )
    # The head follows the dataset. A single-label `init` run passes on its own choice instead.
    if source.encoding.is_multi_label or (init_config and init_config.thresholds):
        options = TrainOptions(head=source.encoding.default_head).merge(options)
    if not options.is_set("bit_depth") and (bit_depth := _find_bit_depth(options, inputs)):
        options = options.merge(TrainOptions(bit_depth=bit_depth))
    return choose_architecture(options, source.statistics, len(source.class_names), init_config)


def choose_architecture(
    options: TrainOptions,
    statistics: DatasetStatistics,
    class_count: int,
    init_config: ModelConfig | None = None,
) -> ModelPlan:
    """Fit `model`, `size` and `resize` to the images, or take them from the `init` run."""
    if init_config:
        options = _inherit_options(options, init_config, class_count)
        statistics = statistics._replace(is_gray=init_config.input.channels == 1)
    prefers_backbone = _prefers_small_photo_backbone(options, statistics)
    uses_cnn = statistics.has_small_images and not prefers_backbone
    default_model = "cnn" if uses_cnn else DEFAULT_BACKBONE
    default_mode: ResizeMode = "letterbox" if statistics.has_varied_aspect_ratios else "stretch"
    options = TrainOptions(model=default_model, resize=default_mode).merge(options)

    architecture = create_architecture(options.model)
    architecture.validate_options(options)
    _validate_freeze(options)
    size = parse_size(options.size) if options.is_set("size") else None
    resize_config = architecture.create_resize_config(size, options.resize, statistics)
    # On small images `area` takes no longer, and aliases less. But it enlarges pixels to blocks.
    uses_area = statistics.has_small_images and not (
        statistics.has_small_photos and architecture.is_pretrained
    )
    fields = {"filter": "area" if uses_area else "halving", "bit_depth": options.bit_depth}
    resize_config = resize_config.model_copy(update=fields)
    expected_name = architecture.get_name_for_classes(class_count)
    if architecture.name != expected_name:
        raise InvalidArgumentError(
            "model",
            f"the dataset has {class_count} classes, so the last width must be {class_count}: "
            f'`model="{expected_name}"`',
        )
    size_text = format_size(resize_config.width, resize_config.height)
    options = options.merge(TrainOptions(model=architecture.name, size=size_text))
    return ModelPlan(options, architecture, resize_config)


def _prefers_small_photo_backbone(options: TrainOptions, statistics: DatasetStatistics) -> bool:
    min_side = MIN_STRIDES_PER_SIDE * BACKBONE_STRIDE
    return (
        statistics.has_small_photos
        and not options.init
        and options.model_fields_set.isdisjoint(["model", *FROM_SCRATCH_OPTIONS])
        and min(parse_size(options.size)) >= min_side  # As the neutral size is.
    )


def _find_bit_depth(options: TrainOptions, inputs: TrainingInputs) -> BitDepth | None:
    # A run's bit depth holds for the runs that build on it, whose images may be darker.
    for run in inputs.list_earlier_runs(options):
        if run.model_config.input.bit_depth:
            return run.model_config.input.bit_depth
    return inputs.source.bit_depth


def _inherit_options(
    options: TrainOptions, init_config: ModelConfig, class_count: int
) -> TrainOptions:
    if options.weights:
        raise InvalidArgumentError("weights", "expected `init` or `weights`, got both")
    if options.is_set("model"):
        model = create_architecture(options.model).get_name_for_classes(class_count)
        options = options.merge(TrainOptions(model=model))
    fixed_options = TrainOptions(
        model=create_architecture(init_config.architecture).get_name_for_classes(class_count),
        activation=init_config.activation,
        bias=init_config.bias,
    )
    for name, value in fixed_options.get_set_values().items():
        if options.is_set(name) and getattr(options, name) != value:
            raise InvalidArgumentError(
                name,
                f"the `init` run has {name} {value}, "
                f"which cannot change to {getattr(options, name)}",
            )
    defaults = TrainOptions(
        size=format_size(init_config.input.width, init_config.input.height),
        resize=init_config.input.mode,
        head=init_config.head,
    )
    return defaults.merge(options).merge(fixed_options)


def _validate_freeze(options: TrainOptions) -> None:
    for name in _AUGMENTATION_OPTIONS:
        if options.freeze and not options.is_neutral(name):
            raise InvalidArgumentError(
                name,
                f"`freeze=True` computes the features once, so it cannot use `{name}`",
            )
