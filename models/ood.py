"""The out-of-distribution detector: its parameters, and the score in NumPy. Needs no torch.

docs/unknown.md describes the method. `export/passes/ood_head.py` computes the same in a graph.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from dnnpipe.models.outputs import FloatArray

# Added to a squared distance, so that differences far below a feature's size count for nothing,
# and the logarithm is of a number that FP16 can hold.
DISTANCE_FLOOR = 0.05

_MAX_STAGE_COUNT = 6
# A larger feature map takes long to pool, and adds nothing to the later ones.
_MAX_STAGE_PIXELS = 80 * 80

Key = TypeVar("Key")


class OodFeatures(NamedTuple):
    """What the detector reads from a network. Each array has a row for each image.

    Attributes:
        stages: The contrast of each channel of one early stage, which is its mean absolute
            deviation, and then the channel means of every stage.
        embedding: The input of the classifier layer.
    """

    stages: list[FloatArray]
    embedding: FloatArray

    @classmethod
    def concatenate(cls, batches: Sequence["OodFeatures"]) -> "OodFeatures":
        blocks = zip(*(batch.stages for batch in batches), strict=True)
        embedding = np.concatenate([batch.embedding for batch in batches])
        return cls(list(map(np.concatenate, blocks)), embedding)

    def select_rows(self, rows: NDArray[np.bool_] | slice) -> "OodFeatures":
        return OodFeatures([block[rows] for block in self.stages], self.embedding[rows])


class Gaussian(NamedTuple):
    """A Gaussian with a low-rank covariance, over blocks of features that are each normalized.

    A block `x` becomes `weight * x / sqrt(|x|^2 + norm_offset)`, after it is multiplied by
    `scale`. The first four arrays have one value for each block.

    Attributes:
        widths: The number of features in each block.
        scales: Bring a block's norm to about 1.
        norm_offsets: With an offset near 1, the result keeps some of the block's magnitude.
        weights: Give each block's features the same mean variance.
        mean: The mean of the normalized blocks.
        components: Features x rank. `y - y @ components @ components.T` whitens a centered `y`.
    """

    widths: FloatArray
    scales: FloatArray
    norm_offsets: FloatArray
    weights: FloatArray
    mean: FloatArray
    components: FloatArray

    def normalize(self, blocks: Sequence[FloatArray]) -> FloatArray:
        parameters = zip(blocks, self.scales, self.norm_offsets, self.weights, strict=True)
        return np.hstack(
            [
                weight * normalize_rows(block * scale, offset)
                for block, scale, offset, weight in parameters
            ]
        )

    def whiten(self, blocks: Sequence[FloatArray]) -> FloatArray:
        centered = self.normalize(blocks) - self.mean
        whitened: FloatArray = centered - centered @ self.components @ self.components.T
        return whitened


class SignalModel(NamedTuple):
    """Turns features into signals, each of which is higher for one kind of outlier.

    Attributes:
        embedding: Its Mahalanobis distance finds objects of other classes.
        stages: Its distance finds other scenes, textures and colors.
        fault_directions: Faults x features: where a camera fault moves the whitened stages.
    """

    embedding: Gaussian
    stages: Gaussian
    fault_directions: FloatArray

    def compute_signals(self, features: OodFeatures) -> FloatArray:
        """Columns: the log distances of the embedding and of the stages, then each fault's."""
        whitened = [
            self.embedding.whiten([features.embedding]),
            self.stages.whiten(features.stages),
        ]
        distances = [(rows**2).sum(1, keepdims=True) + DISTANCE_FLOOR for rows in whitened]
        return np.hstack([*map(np.log, distances), whitened[1] @ self.fault_directions.T])


class Combiner(NamedTuple):
    """A network with one ReLU layer, from the signals to the score."""

    hidden_weights: FloatArray
    hidden_bias: FloatArray
    output_weights: FloatArray
    output_bias: FloatArray

    def compute_scores(self, signals: FloatArray) -> FloatArray:
        hidden = (signals @ self.hidden_weights.T + self.hidden_bias).clip(0)
        scores: FloatArray = hidden @ self.output_weights.T + self.output_bias
        return scores


@dataclass(frozen=True)
class OodDetector:
    """Scores an image: 0 is typical of the training data, and `OOD_THRESHOLD` is the threshold.

    Attributes:
        stage_names: The modules or graph values whose outputs are the stages, in order.
    """

    stage_names: tuple[str, ...]
    signal_model: SignalModel
    combiner: Combiner

    def compute_scores(self, features: OodFeatures) -> FloatArray:
        """N x 1."""
        return self.combiner.compute_scores(self.signal_model.compute_signals(features))

    def to_tensors(self) -> dict[str, FloatArray]:
        """Flat arrays by name, as a run directory stores them."""
        embedding, stages, fault_directions = self.signal_model
        groups: dict[str, Gaussian | Combiner] = {
            "embedding": embedding,
            "stages": stages,
            "combiner": self.combiner,
        }
        arrays = {
            f"{prefix}/{name}": array
            for prefix, group in groups.items()
            for name, array in zip(group._fields, group, strict=True)
        }
        arrays["fault_directions"] = fault_directions
        return {name: array.flatten() for name, array in arrays.items()}

    @classmethod
    def from_tensors(
        cls, stage_names: Sequence[str], tensors: Mapping[str, FloatArray]
    ) -> "OodDetector":
        """Raises `KeyError` or `ValueError` if a tensor is missing or has a wrong size."""

        def read_gaussian(prefix: str) -> Gaussian:
            gaussian = Gaussian(*(tensors[f"{prefix}/{name}"] for name in Gaussian._fields))
            components = gaussian.components.reshape(len(gaussian.mean), -1)
            return gaussian._replace(components=components)

        stages = read_gaussian("stages")
        fault_directions = tensors["fault_directions"].reshape(-1, len(stages.mean))
        combiner = Combiner(*(tensors[f"combiner/{name}"] for name in Combiner._fields))
        combiner = combiner._replace(
            hidden_weights=combiner.hidden_weights.reshape(len(combiner.hidden_bias), -1),
            output_weights=combiner.output_weights.reshape(1, -1),
        )
        signal_model = SignalModel(read_gaussian("embedding"), stages, fault_directions)
        return cls(tuple(stage_names), signal_model, combiner)


def normalize_rows(rows: FloatArray, norm_offset: float) -> FloatArray:
    return np.asarray(rows / np.sqrt((rows**2).sum(1, keepdims=True) + norm_offset), np.float32)


def get_contrast_stage_index(stage_count: int) -> int:
    """The second stage, if there is one: the first has several times as many values to read."""
    return 1 if stage_count > 1 else 0


def select_stages(shapes: Mapping[Key, Sequence[int]], embedding_width: int) -> list[Key]:
    """The last feature map of each shape, except the largest and those as wide as the embedding.

    Args:
        shapes: The channels, height and width of each candidate, in the order of computation.
        embedding_width: A map with over half as many channels is redundant with the embedding.
    """
    last_keys = {tuple(shape): key for key, shape in shapes.items()}
    keys = [
        key
        for (channels, height, width), key in last_keys.items()
        if 1 < height * width <= _MAX_STAGE_PIXELS and 2 * channels <= embedding_width
    ]
    return keys[:_MAX_STAGE_COUNT]
