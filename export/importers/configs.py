"""Reading the configuration that Ultralytics, timm and Hugging Face save with a classifier."""

import ast
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import ValidationError

from dnnpipe.data.class_names import MAX_NAMES_BYTES, validate_class_names
from dnnpipe.data.image.resize import ResizeConfig, ResizeMode
from dnnpipe.errors import ModelFileError, summarize_error
from dnnpipe.export.importers.options import PREPROCESSING_ADVICE, Preprocessing
from dnnpipe.models.outputs import Head
from dnnpipe.models.timm_preprocessing import create_timm_resize_config

_UNIT_SCALE = 1 / 255

# Hugging Face's processors that only resize, crop and normalize, by what a bare `size` means.
_SQUARE_PROCESSORS = ("ViT", "Beit", "DeiT", "Siglip")
_SHORTEST_EDGE_PROCESSORS = ("Bit", "CLIP", "ConvNext", "MobileNetV1", "MobileNetV2")
_PROCESSORS_UNCROPPED_BY_DEFAULT = ("ViT", "Siglip")
# From this size on, ConvNeXt's processor stretches the image and does not crop it.
_CONVNEXT_MIN_STRETCHED_SIZE = 384
_CONVNEXT_DEFAULT_CROP_FRACTION = 224 / 256
_PILLOW_BILINEAR = 2
_PILLOW_BICUBIC = 3
_FILTER_NAMES = {_PILLOW_BILINEAR: "bilinear", _PILLOW_BICUBIC: "bicubic"}


@dataclass(frozen=True)
class SourceConfig:
    """The configuration that came with an external ONNX file.

    Its parts are parsed only when they are needed, because options may replace an invalid one.

    Attributes:
        name: Where it is, for messages.
        class_count: The number of classes that it states, unvalidated.
    """

    name: str
    read_preprocessing: Callable[[], Preprocessing]
    read_labels: Callable[[], list[str] | None]
    class_count: object = None
    head: Head | None = None


class _Size(NamedTuple):
    width: int
    height: int


class _Geometry(NamedTuple):
    """An image is scaled to `frame` by `mode`, and then center-cropped to `crop`."""

    frame: _Size
    mode: ResizeMode
    crop: _Size


def find_source_config(path: Path, properties: Mapping[str, str]) -> SourceConfig | None:
    """Look in the file's metadata `properties`, its directory and, from `onnx/`, the one above."""
    if "imgsz" in properties and "task" in properties:
        return _create_ultralytics_config(path, properties)
    directories = [path.parent]
    if path.absolute().parent.name == "onnx":
        directories.append(path.absolute().parent.parent)
    for directory in directories:
        if config := _find_directory_config(directory, path):
            return config
    return None


def _create_ultralytics_config(path: Path, properties: Mapping[str, str]) -> SourceConfig:
    if properties["task"] != "classify":
        raise ModelFileError(
            f"{path} is an Ultralytics '{properties['task']}' model, not a classifier"
        )
    name = "its Ultralytics metadata"
    return SourceConfig(
        name,
        read_preprocessing=partial(_parse_ultralytics_preprocessing, properties, name),
        read_labels=partial(_parse_labels, properties.get("names"), name),
    )


def _find_directory_config(directory: Path, model_path: Path) -> SourceConfig | None:
    config_path = directory / "config.json"
    processor_path = directory / "preprocessor_config.json"
    name = str(config_path)
    config = _read_json_object(config_path)
    problem_type = config.get("problem_type")
    if problem_type == "regression":
        raise ModelFileError(f"{name} says that {model_path} is a regression, not a classifier")
    head: Head | None = "sigmoid" if problem_type == "multi_label_classification" else None
    read_labels = partial(_parse_labels, _get_label_entry(config), name)

    if "pretrained_cfg" in config:
        read_preprocessing = partial(_parse_timm_preprocessing, config["pretrained_cfg"], name)
        return SourceConfig(name, read_preprocessing, read_labels, config.get("num_classes"), head)
    if processor_path.is_file():
        read_preprocessing = partial(_read_hugging_face_preprocessing, processor_path, config)
        return SourceConfig(name, read_preprocessing, read_labels, head=head)
    return None


def _parse_ultralytics_preprocessing(properties: Mapping[str, str], source: str) -> Preprocessing:
    with _translate_config_errors(source):
        height, width = ast.literal_eval(properties["imgsz"])
        size = _Size(width, height)
        geometry = _Geometry(size, "crop" if width == height else "stretch", size)
        channels = int(properties.get("channels", 3))
        resize_config = _create_resize_config(geometry, "bilinear", channels)
        return _create_preprocessing(resize_config, source, mean=0, std=1, scale=_UNIT_SCALE)


def _parse_timm_preprocessing(config: Mapping[str, Any], source: str) -> Preprocessing:
    with _translate_config_errors(source):
        resize_config = create_timm_resize_config(config, source)
        return _create_preprocessing(
            resize_config, source, mean=config["mean"], std=config["std"], scale=_UNIT_SCALE
        )


def _read_hugging_face_preprocessing(path: Path, model_config: Mapping[str, Any]) -> Preprocessing:
    config = {key: value for key, value in _read_json_object(path).items() if value is not None}
    with _translate_config_errors(str(path)):
        processor = _identify_processor(config, model_config)
        geometry = _parse_processor_geometry(processor, config)
        if processor == "ViT":
            config.setdefault("resample", _PILLOW_BILINEAR)
        resample = config["resample"]
        if resample not in _FILTER_NAMES:
            raise ValueError(f"resample {resample} is neither bilinear nor bicubic")
        scale = config.get("rescale_factor", _UNIT_SCALE) if config.get("do_rescale", True) else 1
        is_normalized = config.get("do_normalize", True)
        mean = config["image_mean"] if is_normalized else 0
        std = config["image_std"] if is_normalized else 1
        channels = model_config.get("num_channels", 3)
        resize_config = _create_resize_config(geometry, _FILTER_NAMES[resample], channels)
        return _create_preprocessing(resize_config, str(path), mean=mean, std=std, scale=scale)


def _identify_processor(config: Mapping[str, Any], model_config: Mapping[str, Any]) -> str:
    """The family of the processor, such as "ViT". Raises unless its resizing can be reproduced."""
    class_name = config.get("image_processor_type") or config.get("feature_extractor_type")
    if not class_name:
        class_name = "ViT" if model_config.get("model_type") == "vit" else "of no stated kind"
    processor: str = class_name.partition("ImageProcessor")[0].removesuffix("FeatureExtractor")
    is_known = processor in _SQUARE_PROCESSORS + _SHORTEST_EDGE_PROCESSORS
    if not is_known or not config.get("do_resize", True) or config.get("do_pad"):
        raise ValueError(f"no resize rule is known to match this processor, {class_name}")
    return processor


def _parse_processor_geometry(processor: str, config: Mapping[str, Any]) -> _Geometry:
    size = config["size"]
    if isinstance(size, list):
        size = dict(zip(("height", "width"), size, strict=True))
    if isinstance(size, int):
        is_edge = processor in _SHORTEST_EDGE_PROCESSORS
        size = {"shortest_edge": size} if is_edge else {"height": size, "width": size}
    shortest_edge = size.get("shortest_edge")

    if processor == "ConvNext":
        crop = _parse_size(size["shortest_edge"])
        if shortest_edge >= _CONVNEXT_MIN_STRETCHED_SIZE:
            return _Geometry(crop, "stretch", crop)
        crop_fraction = config.get("crop_pct", _CONVNEXT_DEFAULT_CROP_FRACTION)
        return _Geometry(_parse_size(int(shortest_edge / crop_fraction)), "crop", crop)

    frame = _parse_size(shortest_edge or size)
    mode: ResizeMode = "crop" if shortest_edge else "stretch"
    if processor in _PROCESSORS_UNCROPPED_BY_DEFAULT:
        is_cropped = config.get("do_center_crop")
    else:
        is_cropped = config["do_center_crop"]
    if is_cropped:
        return _Geometry(frame, mode, _parse_size(config["crop_size"]))
    if shortest_edge:
        raise ValueError("it gives images of no fixed size")
    return _Geometry(frame, mode, frame)


def _parse_size(size: Any) -> _Size:
    """From a mapping with a width and a height, or from the side of a square."""
    if isinstance(size, Mapping):
        return _Size(size["width"], size["height"])
    return _Size(size, size)


def _create_resize_config(geometry: _Geometry, filter_name: str, channels: int) -> ResizeConfig:
    return ResizeConfig.model_validate(
        {
            "width": geometry.crop.width,
            "height": geometry.crop.height,
            "channels": channels,
            "mode": geometry.mode,
            "filter": filter_name,
            "frame": tuple(geometry.frame),
        }
    )


def _create_preprocessing(
    resize_config: ResizeConfig, source: str, *, mean: Any, std: Any, scale: float
) -> Preprocessing:
    """For a network that takes `(RGB * scale - mean) / std`."""
    with np.errstate(all="ignore"):
        mean = np.broadcast_to(np.array(mean, float), resize_config.channels) / scale
        std = np.broadcast_to(np.array(std, float), resize_config.channels) / scale
    if not (np.isfinite([mean, std]).all() and std.all()):
        raise ValueError("its mean, std or scale is not a usable number")
    return Preprocessing(
        resize_config, tuple(mean.tolist()), tuple(std.tolist()), rgb=True, source=source
    )


def _get_label_entry(config: Mapping[str, Any]) -> Any:
    """timm's `label_names` may be ids, such as WordNet's, for which it has descriptions."""
    names = config.get("label_names") or config.get("id2label")
    descriptions = config.get("label_descriptions")
    if isinstance(descriptions, dict) and isinstance(names, list):
        return [descriptions.get(str(name), name) for name in names]
    return descriptions or names


def _parse_labels(entry: Any, source: str) -> list[str] | None:
    """From a list, a mapping by class index, or the Python literal of either."""
    with _translate_config_errors(source, advice="Give a file of class names as `labels`"):
        if isinstance(entry, str):
            entry = ast.literal_eval(entry)
        if entry is None:
            return None
        if isinstance(entry, dict):
            names_by_index = {int(index): name for index, name in entry.items()}
            entry = [names_by_index[index] for index in range(len(names_by_index))]
        return validate_class_names([str(name) for name in entry], source)


def _read_json_object(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    advice = "Correct it, or move it away from the model"
    with _translate_config_errors(str(path), advice), path.open("rb") as file:
        document = json.loads(file.read(MAX_NAMES_BYTES) or b"{}")
    return document if isinstance(document, dict) else {}


@contextmanager
def _translate_config_errors(source: str, advice: str = PREPROCESSING_ADVICE) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise ModelFileError(f"{source} does not specify {error}. {advice}") from error
    except ValidationError as error:
        cause = error.errors()[0]["msg"]
        raise ModelFileError(f"cannot use {source}: {cause}. {advice}") from error
    except (ArithmeticError, AttributeError, OSError, SyntaxError, TypeError, ValueError) as error:
        raise ModelFileError(f"cannot use {source}: {summarize_error(error)}. {advice}") from error
