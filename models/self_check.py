"""Synthetic images and a network's outputs for them, which every backend must reproduce."""

import math
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, FiniteFloat, model_validator

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.models.outputs import FloatArray, Head, NetworkOutputs, compute_probabilities

# The largest `NetworkOutputs.measure_error` that rounding at each precision explains.
# docs/performance.md has the errors measured for correct and for faulty networks.
TOLERANCE = {"fp32": 0.002, "tf32": 0.05, "fp16": 0.1, "bf16": 0.3, "int8": 0.5}
# An error this small means FP32: any shorter format rounds by more.
FP32_NOISE = 5e-5
_MAX_STORED_FEATURES = 256

_Matrix = Annotated[list[Annotated[list[FiniteFloat], Field(min_length=1)]], Field(min_length=1)]


class SelfCheck(BaseModel, frozen=True, extra="forbid"):
    seed: Annotated[int, Field(ge=0, lt=2**32)]
    logits: _Matrix
    features: _Matrix
    """At most 256 for each image, evenly spaced."""
    ood_scores: _Matrix | None = None
    tolerance: Annotated[float, Field(gt=0, le=TOLERANCE["int8"])] | None = None
    """For an INT8 file: how far its own rounding can move these outputs."""

    @model_validator(mode="after")
    def _validate_shapes(self) -> "SelfCheck":
        matrices = list(filter(None, [self.logits, self.features, self.ood_scores]))
        is_ragged = any(len(set(map(len, rows))) > 1 for rows in matrices)
        if is_ragged or len(set(map(len, matrices))) > 1:
            raise ValueError("its rows differ in length")
        return self

    @classmethod
    def from_outputs(
        cls, seed: int, outputs: NetworkOutputs, tolerance: float | None = None
    ) -> "SelfCheck":
        """Record a network's outputs for `create_synthetic_images(seed, ...)`."""
        return cls(
            seed=seed,
            logits=_round_values(outputs.logits),
            features=_round_values(_subsample_features(outputs.features)),
            ood_scores=None if outputs.ood_score is None else _round_values(outputs.ood_score),
            tolerance=tolerance,
        )

    def create_images(self, shape: tuple[int, int, int], batch_size: int) -> ImageArray:
        images = create_synthetic_images(self.seed, shape, len(self.logits))
        return images[self._get_row_indices(batch_size)]

    def measure_error(self, outputs: NetworkOutputs, head: Head = "softmax") -> float:
        """How far the outputs for `create_images` are from the recorded ones."""
        actual = outputs._replace(features=_subsample_features(outputs.features))
        expected = self.get_outputs(head).select_rows(self._get_row_indices(len(outputs.logits)))
        return actual.measure_error(expected, head)

    def get_outputs(self, head: Head) -> NetworkOutputs:
        logits = np.array(self.logits, np.float32)
        features = np.array(self.features, np.float32)
        ood_score = np.array(self.ood_scores, np.float32) if self.ood_scores else None
        return NetworkOutputs(compute_probabilities(logits, head), logits, features, ood_score)

    def _get_row_indices(self, batch_size: int) -> NDArray[np.int_]:
        # In no regular order, so that a backend which mixes up the rows of a batch cannot pass.
        return np.array([row.bit_count() % len(self.logits) for row in range(batch_size)])


def create_synthetic_images(seed: int, shape: tuple[int, int, int], count: int) -> ImageArray:
    """Colored blocks at four scales: like a photo, they activate early and late layers alike.

    Model files hold the outputs for exactly these pixels. They are computed in integers, by the
    one generator that NumPy promises never to change.
    """
    height, width, channels = shape
    generator = np.random.RandomState(seed)
    images = np.zeros((count, *shape), np.uint8)
    for image in images:
        for grid_size, levels in ((3, 128), (7, 64), (23, 48), (max(height, width), 16)):
            blocks = generator.randint(0, levels, (grid_size, grid_size, channels), dtype=np.uint8)
            rows = np.arange(height) * grid_size // height
            columns = np.arange(width) * grid_size // width
            image += blocks[rows][:, columns]
    return images


def _subsample_features(features: FloatArray) -> FloatArray:
    return features[:, :: math.ceil(features.shape[1] / _MAX_STORED_FEATURES)]


def _round_values(values: FloatArray) -> list[list[float]]:
    return [[float(f"{value:.6g}") for value in row] for row in values]
