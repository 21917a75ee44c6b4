"""timm's evaluation transform as a `ResizeConfig`. Needs no torch."""

import math
from collections.abc import Mapping
from typing import Any

from dnnpipe.data.image.resize import ResizeConfig
from dnnpipe.errors import ExportError


def create_timm_resize_config(config: Mapping[str, Any], name: str) -> ResizeConfig:
    """Convert the `pretrained_cfg` of the model `name`."""
    crop_mode = config.get("crop_mode") or "center"
    crop_fraction = config["crop_pct"]
    if crop_mode not in ("center", "squash") or crop_fraction > 1:
        raise ExportError(f"{name} pads its images in a way that no resize mode matches")
    channels, height, width = config["input_size"]
    return ResizeConfig.model_validate(
        {
            "width": width,
            "height": height,
            "channels": channels,
            "mode": "stretch" if crop_mode == "squash" else "crop",
            "filter": config["interpolation"],
            "frame": [math.floor(side / crop_fraction) for side in (width, height)],
        }
    )
