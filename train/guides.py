"""The features of the `guide` networks, by which pseudo-labels spread between similar images."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from dnnpipe.data.image.resize import ResizeConfig
from dnnpipe.errors import DnnpipeError, ModelFileError
from dnnpipe.models.config import ModelConfig
from dnnpipe.models.image_classifier import ImageClassifier
from dnnpipe.models.token_features import TRANSFORMER_BACKBONE, extract_token_features
from dnnpipe.train.amp import autocast_bf16, has_native_bf16
from dnnpipe.train.architectures import BACKBONE_STRIDE
from dnnpipe.train.config import NO_GUIDE
from dnnpipe.train.dataset import TrainingDataset
from dnnpipe.train.distributed import DistributedContext
from dnnpipe.train.few_shot_options import FOUNDATION_BACKBONE
from dnnpipe.train.memory import map_batches
from dnnpipe.train.prediction import (
    InputLoader,
    extract_features,
    get_eval_batch_size,
    move_to_device,
)
from dnnpipe.utils.logging import logger
from dnnpipe.utils.progress import track_progress

# The guide's input has about the area of a square with this side.
_GUIDE_SIDE = 160
GUIDE_SEPARATOR = "+"
# The two err on different images, so together they give 2 to 6 points better pseudo-labels.
DEFAULT_GUIDE = GUIDE_SEPARATOR.join([FOUNDATION_BACKBONE, TRANSFORMER_BACKBONE])
_TOKEN_COMPONENT_COUNT = 384
_CHUNK_ROWS = 4096
_MIN_STD = 1e-3


def list_guide_names(guide: str) -> list[str]:
    return [] if guide == NO_GUIDE else [name.strip() for name in guide.split(GUIDE_SEPARATOR)]


def get_guide_features(
    guide: str, dataset: TrainingDataset, context: DistributedContext
) -> list[Tensor]:
    """Each network's features for `dataset.fit_indices`. The trials of a sweep share them."""
    names = list_guide_names(guide)
    # All are loaded first, so that a failed download wastes no time.
    networks = {
        name: _create_guide(name, dataset) for name in names if name not in dataset.guide_features
    }
    for name, network in networks.items():
        logger.info(f"extracting features with the guide, {name}")
        dataset.guide_features[name] = _compute_features(network, dataset, context)
    return [dataset.guide_features[name] for name in names]


def _compute_features(
    guide: ImageClassifier, dataset: TrainingDataset, context: DistributedContext
) -> Tensor:
    move_to_device(guide, context.device)
    input_shape = guide.config.input.height, guide.config.input.width

    def load_images(indices: Tensor) -> Tensor:
        color_images = dataset.get_images(indices).expand(-1, 3, -1, -1)
        return functional.interpolate(color_images, input_shape, mode="bilinear", antialias=True)

    uses_tokens = guide.config.architecture == TRANSFORMER_BACKBONE
    extract = partial(_extract_tokens if uses_tokens else extract_features, guide, load_images)
    with autocast_bf16(context.device, enabled=has_native_bf16(context.device)):
        features = context.map_sharded(extract, dataset.fit_indices)
    return _project_token_features(features) if uses_tokens else features


@torch.no_grad()
def _extract_tokens(guide: ImageClassifier, load_images: InputLoader, indices: Tensor) -> Tensor:
    """In FP16, because there are 3,456 values for each image."""
    batches = indices.split(get_eval_batch_size(guide.eval()))
    return map_batches(
        lambda batch: extract_token_features(guide, load_images(batch)).half(),
        track_progress(batches, len(batches), "features"),
        len(indices),
    )


def _project_token_features(features: Tensor) -> Tensor:
    """The principal components, after standardizing: a few channels dwarf the rest."""
    from sklearn.utils.extmath import randomized_svd  # It takes a second to import.

    sample = features[:: math.ceil(len(features) / _CHUNK_ROWS)].float()
    mean = sample.mean(0)
    std = sample.std(0).clamp(min=_MIN_STD)
    standardized = ((sample - mean) / std).cpu().numpy()
    *_, components = randomized_svd(standardized, _TOKEN_COMPONENT_COUNT, n_iter=2, random_state=0)
    projection = (sample.new_tensor(components) / std).T
    return torch.cat([(rows - mean) @ projection for rows in features.split(_CHUNK_ROWS)])


def _create_guide(name: str, dataset: TrainingDataset) -> ImageClassifier:
    from dnnpipe.models import timm_backbone  # timm is slow to import.

    normalization = timm_backbone.get_normalization(timm_backbone.get_pretrained_config(name))
    try:
        weights = timm_backbone.resolve_pretrained_weights(name, None)
    except DnnpipeError as error:
        raise ModelFileError(
            f"`unlabeled` needs {name} as a guide, and cannot download it. To use the network's "
            f'own features instead, put guide = "{NO_GUIDE}" in a `recipe`'
        ) from error
    height, width = dataset.pixels.shape[1:3]
    scale = _GUIDE_SIDE / (width * height) ** 0.5

    def scale_side(side: int) -> int:
        return BACKBONE_STRIDE * max(round(side * scale / BACKBONE_STRIDE), 1)

    model_config = ModelConfig(
        architecture=name,
        labels=dataset.encoding.class_names,
        input=ResizeConfig(width=scale_side(width), height=scale_side(height)),
        mean=normalization.mean,
        std=normalization.std,
    )
    with torch.random.fork_rng([]):
        return ImageClassifier(model_config, weights)
