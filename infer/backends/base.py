"""The interface that each inference library implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.data.image.resize import to_blob
from dnnpipe.errors import BackendError, ModelFileError
from dnnpipe.infer.backends.targets import BackendTarget
from dnnpipe.models.model_file import ModelFile
from dnnpipe.models.outputs import FEATURE_MAP, FloatArray

Engine = Callable[[NDArray[Any], Sequence[str]], dict[str, FloatArray]]
"""One loaded copy of a network, for one batch size and one thread at a time.

It takes the result of `Backend.convert_batch` and the names of the outputs needed, and returns
arrays that the caller owns.
"""

_ACCELERATOR_CONCURRENCY = 4


class EngineError(BackendError):
    """The inference library raised an error while it loaded or ran a network."""


class Backend(ABC):
    """Runs one model file on one target, through one library.

    The constructor raises `BackendError` if the target is unavailable. An engine must raise too,
    rather than fall back to another device.

    Args:
        model: The model file.
        target: A row of `BACKEND_TARGETS` for which `supports_target` is true.
        force_fp32: Compute in FP32 where the library would choose a lower precision.
        thread_count: The number of CPU cores to use.
    """

    library: str
    """The library's name and version."""
    precisions: tuple[str, ...]
    """What it computes in; or FP32 and one other, where only the outputs can tell which."""
    max_concurrency: int
    """The number of engines that are worth running at once."""
    is_asynchronous: bool
    """Whether an engine's caller only waits, while a device or other threads compute."""
    needs_fp32_recheck = False
    """Whether it chose BF16, and would compute in FP32 with `force_fp32`."""
    has_latency_mode = False
    """Whether `create_engine` depends on `latency_mode`."""
    may_reject_batches = False
    """Whether an `EngineError` at a larger batch size means that the graph runs only at 1."""
    downloads_every_output = False
    """Whether a pass copies every output of the graph from a device, requested or not."""
    opencv_thread_count = 1
    """The size of OpenCV's own thread pool while all workers are busy."""

    def __init__(
        self, model: ModelFile, target: BackendTarget, *, force_fp32: bool, thread_count: int
    ):
        self.model = model
        self.target = target
        self.force_fp32 = force_fp32
        self.thread_count = thread_count
        self.max_concurrency = thread_count if target.is_cpu else _ACCELERATOR_CONCURRENCY
        self.is_asynchronous = not target.is_cpu

    @classmethod
    @abstractmethod
    def supports_target(cls, target: BackendTarget) -> bool:
        """Whether to try this class for `target`."""

    @abstractmethod
    def create_engine(self, batch_size: int, *, latency_mode: bool) -> Engine:
        """Load the network. In `latency_mode` the engine uses every thread for one batch."""

    def convert_batch(self, batch: ImageArray) -> NDArray[Any]:
        """An N x H x W x C uint8 batch as the engines take it. It runs while they are busy."""
        return to_blob(batch)

    def clear_cache(self) -> bool:
        """Discard compiled models after a failed self-check. Returns whether it has a cache."""
        return False

    def create_blank_batch(self, batch_size: int) -> ImageArray:
        return np.zeros((batch_size, *self.model.metadata.input.shape), np.uint8)


def copy_outputs(
    get_tensor: Callable[[str], NDArray[Any]], names: Sequence[str]
) -> dict[str, FloatArray]:
    """Copy outputs from buffers that the next pass overwrites. `get_tensor` may raise KeyError."""
    outputs = {}
    for name in names:
        try:
            tensor = get_tensor(name)
        except KeyError:
            raise ModelFileError(f"the model has no output '{name}'; export it again") from None
        outputs[name] = (tensor if name == FEATURE_MAP else tensor.reshape(len(tensor), -1)).copy()
    return outputs
