"""When `few_shot` is the default, and which options go with it."""

from dnnpipe.errors import InvalidArgumentError
from dnnpipe.train.checkpoint import EarlierRun
from dnnpipe.train.config import TrainOptions
from dnnpipe.train.dataset import DatasetSource
from dnnpipe.train.pretrained_weights import try_loading_weights
from dnnpipe.utils.logging import logger

# Its weights are under Apache-2.0. It was as accurate as DINOv2-S of the same cost, and unlike a
# transformer it has a feature map and runs in batches in every OpenCV version.
FOUNDATION_BACKBONE = "convnext_tiny.in12k_ft_in1k"
# With 20, it is still 3 points ahead of fine-tuning on beans, and 16 on trashnet.
MAX_FEW_SHOT_IMAGES_PER_CLASS = 30

FEW_SHOT_OPTIONS = TrainOptions(
    few_shot=True, freeze=True, augment=False, epochs=1, batch_size="full"
)
_DATA_OPTIONS = {"balance", "bit_depth", "minutes", "resize", "seed", "validation"}
_NETWORK_OPTIONS = {"model", "precision", "size", "weights"}


def is_few_shot_default(options: TrainOptions, source: DatasetSource) -> bool:
    """Whether there are few labeled photos, and no network or optimization option is set."""
    return (
        options.model_fields_set <= _DATA_OPTIONS
        and source.train_image_count <= MAX_FEW_SHOT_IMAGES_PER_CLASS * len(source.class_names)
        and not source.encoding.is_multi_label
        and (source.statistics.has_small_photos or not source.statistics.has_small_images)
    )


def remove_few_shot_init(options: TrainOptions, init_run: EarlierRun | None) -> TrainOptions:
    """Fine-tuning such a run's large backbone is slow, so it takes a training option to ask for."""
    if not (
        init_run
        and init_run.is_few_shot
        and init_run.model_config.architecture == FOUNDATION_BACKBONE
        and options.model_fields_set <= {*_DATA_OPTIONS, "init"}
    ):
        return options
    logger.info("the `init` run has only fitted a classifier layer, so training starts without it")
    values = options.get_set_values()
    del values["init"]
    return TrainOptions(**values)


def load_foundation_weights() -> bool:
    """Download them if necessary. Returns whether they are available."""
    if not try_loading_weights(FOUNDATION_BACKBONE):
        logger.warning(
            f"cannot download {FOUNDATION_BACKBONE}, so MobileNetV3 is fine-tuned instead, "
            f"which is less accurate with few labels. To train offline with it, give "
            f"`few_shot=True` and its model.safetensors as `weights`"
        )
        return False
    logger.warning(
        f"with an average of {MAX_FEW_SHOT_IMAGES_PER_CLASS} images a class or fewer, the model is "
        f"a frozen ConvNeXt. It is more accurate than MobileNetV3, but classifies about 13 times "
        f"more slowly. To train MobileNetV3, add images without labels as `unlabeled`, which is "
        f"about as accurate, or give `few_shot=False`. dnnpipe shrink can then make that run "
        f"faster still"
    )
    return True


def validate_few_shot_options(options: TrainOptions, source: DatasetSource) -> None:
    if source.encoding.is_multi_label:
        raise InvalidArgumentError(
            "few_shot", "`few_shot=True` is for single-label datasets; use `freeze=True` instead"
        )
    allowed_names = _DATA_OPTIONS | _NETWORK_OPTIONS
    for name, value in options.get_set_values().items():
        # A run's resolved.toml has every option.
        if name not in allowed_names and value != getattr(FEW_SHOT_OPTIONS, name):
            raise InvalidArgumentError(
                name,
                f"`few_shot=True` solves for the classifier layer of a frozen network in one "
                f"step, so it cannot use `{name}`",
            )
