"""timm's networks, with their pretrained weights, class names and preprocessing."""

import difflib
from pathlib import Path
from typing import Any

import huggingface_hub
import timm
import torch
from timm.data import ImageNetInfo, infer_imagenet_subset
from timm.models import PretrainedCfg
from torch import nn

from dnnpipe.errors import InvalidArgumentError, ModelFileError, summarize_error
from dnnpipe.models.config import ModelConfig, Normalization
from dnnpipe.models.timm_preprocessing import create_timm_resize_config
from dnnpipe.utils.logging import logger

_HUB_WEIGHTS_FILE = "model.safetensors"
_MAX_SUGGESTIONS = 3


def get_pretrained_config(name: str) -> PretrainedCfg:
    """Look `name` up in timm's own registry only, so that a name cannot load other code."""
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        known_names = ["cnn", *timm.list_models()]
        message = f"unknown model {name}; expected mlp:WIDTHS, cnn or a timm name"
        if suggestions := difflib.get_close_matches(architecture, known_names, _MAX_SUGGESTIONS):
            message += f". Did you mean {', '.join(suggestions)}?"
        raise InvalidArgumentError("model", message)
    try:
        pretrained_config = timm.get_pretrained_cfg(name)
    except RuntimeError:
        pretrained_config = None
    if pretrained_config is None:
        tagged_names = ", ".join(timm.list_pretrained(f"{architecture}.*"))
        raise InvalidArgumentError(
            "model", f"{architecture} has no weights '{tag}'; it has: {tagged_names}"
        )
    return pretrained_config


def get_tagged_name(pretrained_config: PretrainedCfg) -> str:
    """The name with its tag, which means the same weights whatever timm's default becomes."""
    if pretrained_config.tag:
        return f"{pretrained_config.architecture}.{pretrained_config.tag}"
    return str(pretrained_config.architecture)


def get_normalization(pretrained_config: PretrainedCfg) -> Normalization:
    return Normalization(
        mean=tuple(255 * value for value in pretrained_config.mean),
        std=tuple(255 * value for value in pretrained_config.std),
    )


def accepts_any_input_size(pretrained_config: PretrainedCfg) -> bool:
    return not (pretrained_config.fixed_input_size or pretrained_config.min_input_size)


def create_pretrained_model_config(name: str) -> ModelConfig:
    """The config of an unchanged pretrained classifier, with timm's evaluation transform."""
    pretrained_config = get_pretrained_config(name)
    class_count = pretrained_config.num_classes - (pretrained_config.label_offset or 0)
    subset = infer_imagenet_subset({"num_classes": class_count})
    if subset is None:
        raise InvalidArgumentError(
            "model",
            f"timm/{name} was published without class names, so it cannot label images as it is. "
            f"Fine-tune it: dnnpipe train DATA --model {name} --out RUN",
        )
    resize_config = create_timm_resize_config(vars(pretrained_config), f"timm/{name}")
    imagenet = ImageNetInfo(subset)
    normalization = get_normalization(pretrained_config)
    return ModelConfig(
        architecture=get_tagged_name(pretrained_config),
        labels=tuple(map(imagenet.index_to_description, range(imagenet.num_classes()))),
        input=resize_config,
        mean=normalization.mean,
        std=normalization.std,
    )


def create_backbone(config: ModelConfig, weights: Path | None, dropout: float) -> nn.Module:
    """The timm network, with random weights or those of a pretrained checkpoint."""
    name = config.architecture
    pretrained_config = get_pretrained_config(name)
    class_count = len(config.labels)
    arguments: dict[str, Any] = {"exportable": True}
    if dropout:
        arguments["drop_rate"] = dropout
    if pretrained_config.fixed_input_size:
        arguments["img_size"] = config.input.height, config.input.width
    if weights:
        arguments["pretrained"] = True
        arguments["pretrained_cfg_overlay"] = {"file": str(weights), "custom_load": False}
    try:
        if weights and class_count != pretrained_config.num_classes:
            # With a new classifier, timm would accept a file that has none of the other weights.
            # This strict load must not advance the random number generator.
            with torch.random.fork_rng(devices=[]):
                timm.create_model(name, **arguments)
        return timm.create_model(name, num_classes=class_count, **arguments)
    except Exception as error:  # Whatever the checkpoint's parser or the architecture raises.
        problem = f"cannot build {name} at {config.input.width}x{config.input.height}"
        cause = summarize_error(error)
        if weights:
            raise ModelFileError(f"{problem} with the weights in {weights}: {cause}") from error
        raise InvalidArgumentError("model", f"{problem}: {cause}") from error


def resolve_pretrained_weights(name: str, weights: Path | None) -> Path:
    """`weights` if it is given, else the cached file, else a download that is logged."""
    if weights:
        if not weights.is_file():
            raise ModelFileError(f"the weights file {weights} does not exist")
        return weights
    repository = get_pretrained_config(name).hf_hub_id
    if not repository:
        raise InvalidArgumentError(
            "weights", f"timm has no weights to download for {name}; give a file as `weights`"
        )
    cached_path = huggingface_hub.try_to_load_from_cache(repository, _HUB_WEIGHTS_FILE)
    if isinstance(cached_path, str):
        return Path(cached_path)
    logger.warning(f"downloading {repository} from Hugging Face, once")
    # Otherwise the client also fetches a list of tools, and reports which one it runs under.
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        return Path(huggingface_hub.hf_hub_download(repository, _HUB_WEIGHTS_FILE))
    except Exception as error:  # The client's errors share no base class.
        raise ModelFileError(
            f"cannot download {repository}: {summarize_error(error)} Fetch {_HUB_WEIGHTS_FILE} "
            f"from https://huggingface.co/{repository} on another machine, and give it as `weights`"
        ) from error
