"""The frozen network whose features the audit compares, and the cache of those features."""

import math
import sqlite3
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.data.image.depth import BitDepth
from dnnpipe.data.image.resize import ResizeConfig
from dnnpipe.models import timm_backbone
from dnnpipe.models.config import ModelConfig
from dnnpipe.models.image_classifier import ImageClassifier
from dnnpipe.models.token_features import TRANSFORMER_BACKBONE, extract_token_features
from dnnpipe.train.statistics import DatasetStatistics
from dnnpipe.utils.cache import evict_least_recently_used, get_cache_directory
from dnnpipe.utils.manifest import hash_bytes, hash_file

_PATCH_SIDE = 14
_PATCH_COUNT = 144
_SMALL_IMAGE_PATCH_COUNT = 49
_MAX_ASPECT_RATIO = 4
# Increment it with any change to the features of the same pixels.
_CACHE_VERSION = 1
_MAX_CACHE_BYTES = 2 * 2**30
_CACHE_TIMEOUT_SECONDS = 60

Features = NDArray[np.float16]


def create_resize_config(statistics: DatasetStatistics, bit_depth: BitDepth | None) -> ResizeConfig:
    patch_count = _SMALL_IMAGE_PATCH_COUNT if statistics.has_small_images else _PATCH_COUNT
    ratio = min(max(statistics.width / statistics.height, 1 / _MAX_ASPECT_RATIO), _MAX_ASPECT_RATIO)
    return ResizeConfig(
        width=_PATCH_SIDE * round(math.sqrt(patch_count * ratio)),
        height=_PATCH_SIDE * round(math.sqrt(patch_count / ratio)),
        mode="stretch",
        filter="halving",
        bit_depth=bit_depth,
    )


class FeatureExtractor:
    """Features are cached by the digest of their pixels, so no image goes through it twice."""

    def __init__(self, resize_config: ResizeConfig, weights: Path | None, device: torch.device):
        self.resize_config = resize_config
        self._weights = timm_backbone.resolve_pretrained_weights(TRANSFORMER_BACKBONE, weights)
        self._device = device
        key = ascii([hash_file(self._weights), resize_config.shape, _CACHE_VERSION])
        self._cache = _open_cache(f"{hash_bytes(key.encode())[:32]}.sqlite")

    def extract_features(self, images: Sequence[ImageArray], digests: Sequence[bytes]) -> Features:
        query = "SELECT features FROM features WHERE digest = ?"
        rows = [self._cache.execute(query, [digest]).fetchone() for digest in digests]
        if missing_indices := [index for index, row in enumerate(rows) if row is None]:
            features = self._run_network(np.array([images[index] for index in missing_indices]))
            for index, vector in zip(missing_indices, features, strict=True):
                rows[index] = [vector.tobytes()]
            with suppress(sqlite3.OperationalError), self._cache:  # The disk may be full.
                self._cache.executemany(
                    "INSERT OR REPLACE INTO features VALUES (?, ?)",
                    [(digests[index], *rows[index]) for index in missing_indices],
                )
        return np.array([np.frombuffer(data, np.float16) for [data] in rows])

    def close(self) -> None:
        self._cache.close()

    @cached_property
    def _model(self) -> ImageClassifier:
        normalization = timm_backbone.get_normalization(
            timm_backbone.get_pretrained_config(TRANSFORMER_BACKBONE)
        )
        config = ModelConfig(
            architecture=TRANSFORMER_BACKBONE,
            labels=("unused", "classifier"),
            input=self.resize_config,
            mean=normalization.mean,
            std=normalization.std,
        )
        with torch.random.fork_rng([]):
            return ImageClassifier(config, self._weights).to(self._device).eval()

    @torch.inference_mode()
    def _run_network(self, images: ImageArray) -> Features:
        batch = torch.from_numpy(images).to(self._device).permute(0, 3, 1, 2).float()
        return extract_token_features(self._model, batch).half().cpu().numpy()


def _open_cache(file_name: str) -> sqlite3.Connection:
    def open_database(path: Path | str) -> sqlite3.Connection:
        connection = sqlite3.connect(path, timeout=_CACHE_TIMEOUT_SECONDS)
        connection.execute("CREATE TABLE IF NOT EXISTS features (digest PRIMARY KEY, features)")
        return connection

    try:
        directory = get_cache_directory("features")
        directory.mkdir(0o700, parents=True, exist_ok=True)
        evict_least_recently_used(directory.glob("*.sqlite"), _MAX_CACHE_BYTES)
        return open_database(directory / file_name)
    except (OSError, RuntimeError, sqlite3.Error):  # A container may have no home directory.
        return open_database("")  # A temporary file.
