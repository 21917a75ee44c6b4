"""The defaults of the hyperparameters, fitted to the network and the amount of data."""

import math
from typing import NamedTuple

from torch import nn

from dnnpipe.models.image_classifier import ImageClassifier
from dnnpipe.train.amp import allows_bf16
from dnnpipe.train.architectures import Architecture
from dnnpipe.train.config import OptimizerName, TrainConfig, TrainOptions
from dnnpipe.train.distributed import DistributedContext
from dnnpipe.train.few_shot_options import FEW_SHOT_OPTIONS
from dnnpipe.train.guides import DEFAULT_GUIDE
from dnnpipe.train.statistics import DatasetStatistics


class _EpochBudget(NamedTuple):
    """Enough epochs to train on `image_count` images in total, within limits."""

    image_count: int
    min_epochs: int
    max_epochs: int

    def count_epochs(self, epoch_size: int) -> int:
        epoch_count = math.ceil(self.image_count / epoch_size)
        return min(max(epoch_count, self.min_epochs), self.max_epochs)


_FROZEN_BUDGET = _EpochBudget(30_000, min_epochs=5, max_epochs=30)
_FROZEN_BATCH_SIZE = 64
_FROZEN_LR = 1e-2

_FINE_TUNING_BUDGET = _EpochBudget(12_000, min_epochs=10, max_epochs=30)
# For a network that has been fine-tuned before, has a teacher, or has very many images.
_SHORT_FINE_TUNING_BUDGET = _EpochBudget(6_500, min_epochs=7, max_epochs=30)
_SMALL_PHOTO_BUDGET = _EpochBudget(36_000, min_epochs=4, max_epochs=30)
# More epochs only learn the wrong pseudo-labels.
_PSEUDO_LABEL_BUDGET = _EpochBudget(4_000, min_epochs=4, max_epochs=30)
_BATCH_NORM_BACKBONE_LR = 2.5e-3
# Over about 1,000 steps or more, the higher rate erases more than the network learns again.
_LONG_RUN_BACKBONE_LR = 1e-3
_LONG_RUN_IMAGE_COUNT = 30_000
_LAYER_NORM_BACKBONE_LR = 1.5e-4
_FIRST_SCALE = 0.57
_MIN_PROGRESSIVE_RESIZING_SIDE = 160
_HOLD_STRIDE = 8
# With this many images, even a backbone's first layers have something to learn.
_MIN_IMAGES_TO_TRAIN_ALL_LAYERS = 20_000

_SMALL_NETWORK_BUDGET = _EpochBudget(200_000, min_epochs=4, max_epochs=40)
_FROM_SCRATCH_LR = 3e-3
_FROM_INIT_LR = 1e-3
_BATCH_SIZE = 32
_LARGE_BATCH_SIZE = 128
_MIN_IMAGES_FOR_LARGE_BATCH = 10_000

_MIN_FULL_BATCH_EPOCHS = 50
_DECOUPLED_WEIGHT_DECAY = 0.05
_LABEL_SMOOTHING = 0.1
# Each optimizer's learning rate, as a multiple of Adam's.
_LR_MULTIPLIERS: dict[OptimizerName, float] = {
    "sgd": 30,
    "momentum": 6,
    "adagrad": 5,
    "rmsprop": 0.5,
    "adam": 1,
    "adamw": 1,
    "muon": 3,
}

# Each of the four corruptions reaches an eighth of the images. So if a class is defined by one, as
# `blurred` is, most such images still have its label.
_PHOTO_AUGMENTATION = TrainOptions(shift=0.05, zoom=1.4, turn=15, light=0.2, sharpen=1, corrupt=0.5)
_SMALL_PHOTO_AUGMENTATION = TrainOptions(flip=True, shift=0.05)
_SMALL_IMAGE_AUGMENTATION = TrainOptions(shift=0.05)
# A shorter run has no time to overfit.
_MIN_EPOCHS_TO_AUGMENT_SMALL_IMAGES = 5


def resolve_config(
    options: TrainOptions,
    architecture: Architecture,
    model: ImageClassifier,
    epoch_size: int,
    statistics: DatasetStatistics,
    context: DistributedContext,
) -> TrainConfig:
    """Give each option that is not set its default, for epochs of `epoch_size` images."""
    if options.few_shot:
        return TrainConfig.model_validate(FEW_SHOT_OPTIONS.merge(options).get_set_values())
    if options.freeze:
        base = _get_frozen_defaults(epoch_size)
    elif architecture.is_pretrained:
        base = _get_fine_tuning_defaults(options, model, epoch_size, statistics)
    else:
        base = _get_small_network_defaults(options, architecture, epoch_size, context)
    provisional = base.merge(options)
    defaults = (
        base.merge(_scale_to_batch_size(base, options, epoch_size, context.world_size))
        .merge(_get_regularization_defaults(provisional))
        .merge(_get_augmentation_defaults(provisional, architecture, statistics))
    )
    return TrainConfig.model_validate(defaults.merge(options).get_set_values())


def _get_frozen_defaults(epoch_size: int) -> TrainOptions:
    epochs = _FROZEN_BUDGET.count_epochs(epoch_size)
    return TrainOptions(epochs=epochs, batch_size=_FROZEN_BATCH_SIZE, lr=_FROZEN_LR)


def _get_fine_tuning_defaults(
    options: TrainOptions, model: ImageClassifier, epoch_size: int, statistics: DatasetStatistics
) -> TrainOptions:
    from dnnpipe.models import timm_backbone  # timm is slow to import.

    # Batch norm lets a network take large steps. They would erase what a transformer or a
    # ConvNeXt, which use layer norm, has learned.
    has_batch_norm = any(isinstance(module, nn.BatchNorm2d) for module in model.modules())
    has_layer_norm = any(isinstance(module, nn.LayerNorm) for module in model.modules())
    uses_batch_norm = has_batch_norm and not has_layer_norm
    freezes_early_layers = uses_batch_norm and epoch_size < _MIN_IMAGES_TO_TRAIN_ALL_LAYERS
    uses_pseudo_labels = bool(options.unlabeled) and not options.teacher
    if uses_pseudo_labels:
        budget = _PSEUDO_LABEL_BUDGET
    elif statistics.has_small_photos:
        budget = _SMALL_PHOTO_BUDGET
    elif options.init or options.teacher or epoch_size >= _MIN_IMAGES_TO_TRAIN_ALL_LAYERS:
        budget = _SHORT_FINE_TUNING_BUDGET
    else:
        budget = _FINE_TUNING_BUDGET
    epochs = options.epochs if options.is_set("epochs") else budget.count_epochs(epoch_size)
    lr = _LAYER_NORM_BACKBONE_LR
    if uses_batch_norm:
        is_long_run = epochs * epoch_size >= _LONG_RUN_IMAGE_COUNT
        lr = _LONG_RUN_BACKBONE_LR if is_long_run else _BATCH_NORM_BACKBONE_LR
    defaults = TrainOptions(
        epochs=epochs,
        batch_size=_BATCH_SIZE,
        lr=lr,
        hold_stride=_HOLD_STRIDE if freezes_early_layers else 0,
    )
    if uses_pseudo_labels and not options.weights:  # A user who gives a file may be offline.
        defaults = defaults.merge(TrainOptions(guide=DEFAULT_GUIDE))
    if options.augment:
        pretrained_config = timm_backbone.get_pretrained_config(model.config.architecture)
        short_side = min(model.config.input.width, model.config.input.height)
        is_resizable = timm_backbone.accepts_any_input_size(pretrained_config)
        # An enlarged photo loses no detail at a smaller size.
        starts_small = is_resizable and (
            short_side >= _MIN_PROGRESSIVE_RESIZING_SIDE or statistics.has_small_photos
        )
        defaults = defaults.merge(TrainOptions(first_scale=_FIRST_SCALE if starts_small else 1))
    return defaults


def _get_small_network_defaults(
    options: TrainOptions, architecture: Architecture, epoch_size: int, context: DistributedContext
) -> TrainOptions:
    is_large = epoch_size >= _MIN_IMAGES_FOR_LARGE_BATCH
    # A step of Muon costs the same for any batch size, so in FP32 it is for large batches.
    is_muon_fast = is_large or allows_bf16(options, context.device)
    return TrainOptions(
        epochs=_SMALL_NETWORK_BUDGET.count_epochs(epoch_size),
        batch_size=_LARGE_BATCH_SIZE if is_large else _BATCH_SIZE,
        lr=_FROM_INIT_LR if options.init else _FROM_SCRATCH_LR,
        optimizer="muon" if architecture.benefits_from_muon and is_muon_fast else "adamw",
    )


def _scale_to_batch_size(
    base: TrainOptions, options: TrainOptions, epoch_size: int, world_size: int
) -> TrainOptions:
    """Adapt `base`, which is tuned for Adam in one process, to the optimizer and the batch size."""
    assert base.batch_size != "full"
    batch_size = base.batch_size * world_size
    chosen = base.merge(TrainOptions(batch_size=batch_size)).merge(options)
    epochs = base.epochs
    if chosen.batch_size == "full":  # An epoch is then one step.
        images_per_step = epoch_size
        epochs = max(epochs, _MIN_FULL_BATCH_EPOCHS)
    else:
        images_per_step = chosen.batch_size
    batch_scale = math.sqrt(min(images_per_step / base.batch_size, world_size))
    lr = base.lr * _LR_MULTIPLIERS[chosen.optimizer] * batch_scale
    return TrainOptions(epochs=epochs, batch_size=batch_size, lr=float(f"{lr:.2g}"))


def _get_regularization_defaults(options: TrainOptions) -> TrainOptions:
    defaults = TrainOptions()
    # The other optimizers add weight decay to the gradient, which this much would dominate.
    if options.optimizer in ("adamw", "muon"):
        defaults = defaults.merge(TrainOptions(weight_decay=_DECOUPLED_WEIGHT_DECAY))
    # Label smoothing puts a floor under the loss, which could keep it from `target_loss`.
    if options.loss == "cross-entropy" and options.head == "softmax" and not options.target_loss:
        defaults = defaults.merge(TrainOptions(label_smoothing=_LABEL_SMOOTHING))
    return defaults


def _get_augmentation_defaults(
    options: TrainOptions, architecture: Architecture, statistics: DatasetStatistics
) -> TrainOptions:
    if options.freeze or not (options.augment and architecture.benefits_from_augmentation):
        return TrainOptions()
    if statistics.has_small_photos and architecture.is_pretrained:
        return _SMALL_PHOTO_AUGMENTATION
    if not statistics.has_small_images:
        # Gray images are mostly scans and X-rays, in which left and right matter. For the others,
        # the flip probe turns flipping off again if the data shows that it changes a label.
        return _PHOTO_AUGMENTATION.merge(TrainOptions(flip=not statistics.is_gray))
    if options.epochs >= _MIN_EPOCHS_TO_AUGMENT_SMALL_IMAGES:
        return _SMALL_IMAGE_AUGMENTATION
    return TrainOptions()
