"""The batch policy: which batch sizes a model runs at on a target. It has no state."""

from typing import NamedTuple

from dnnpipe.infer.backends.targets import BackendTarget
from dnnpipe.models.config import is_mlp
from dnnpipe.models.metadata import BaseMetadata

# On a CPU, a batch of four photos speeds a small network up by up to 15%; more only costs memory.
_CPU_PHOTO_BATCH_SIZE = 4
# OpenVINO has all of that gain with two.
_OPENVINO_PHOTO_BATCH_SIZE = 2
_ACCELERATOR_PHOTO_BATCH_SIZE = 16
_PHOTO_PIXELS = 224 * 224
_MAX_BATCH_SIZE = 64
_MAX_MLP_BATCH_SIZE = 256
# That gain repays loading engines for a second batch size only after this many photos.
_CPU_PHOTO_WARMUP_COUNT = 256
# A larger model file gains too little to be loaded again.
_MAX_CPU_PHOTO_MODEL_BYTES = 32 * 2**20
# A batch of small images is padded if it is more than this fraction full, or has more images
# than _MAX_UNPADDED_COUNT.
_MIN_BATCH_FRACTION = 1 / 4
_MAX_UNPADDED_COUNT = 16


class BatchPolicy(NamedTuple):
    """OpenCV can miscompute a net whose batch size changes, so engines have only two sizes."""

    batch_size: int = 1
    """The size of the engines that do not run single images."""
    min_image_count: int = 1
    """Fewer images than this run one by one, and more are padded to `batch_size`."""
    warmup_count: int = 0
    """How many images run one by one before it pays to load engines of `batch_size`."""

    def split_batch(self, image_count: int) -> list[tuple[slice, int]]:
        """The images of each forward pass, and the batch size of the engine that runs it."""
        passes = []
        for start in range(0, image_count, self.batch_size):
            stop = min(start + self.batch_size, image_count)
            if stop - start >= max(self.min_image_count, 2):
                passes.append((slice(start, stop), self.batch_size))
            else:
                passes += [(slice(index, index + 1), 1) for index in range(start, stop)]
        return passes


def resolve_batch_policy(
    metadata: BaseMetadata, model_bytes: int, target: BackendTarget
) -> BatchPolicy:
    if metadata.batch or not target.supports_batches:
        return BatchPolicy()

    photo_count = _CPU_PHOTO_BATCH_SIZE if target.is_cpu else _ACCELERATOR_PHOTO_BATCH_SIZE
    batch_size = photo_count * _PHOTO_PIXELS // (metadata.input.width * metadata.input.height)
    max_batch_size = _MAX_MLP_BATCH_SIZE if is_mlp(metadata.architecture) else _MAX_BATCH_SIZE
    batch_size = min(max(batch_size, 1), max_batch_size)

    if target.is_cpu and batch_size <= _CPU_PHOTO_BATCH_SIZE:
        if model_bytes > _MAX_CPU_PHOTO_MODEL_BYTES:
            return BatchPolicy()
        if target.backend == "openvino":
            batch_size = min(batch_size, _OPENVINO_PHOTO_BATCH_SIZE)
        return BatchPolicy(batch_size, batch_size, _CPU_PHOTO_WARMUP_COUNT)
    return BatchPolicy(
        batch_size, min(int(batch_size * _MIN_BATCH_FRACTION), _MAX_UNPADDED_COUNT) + 1
    )
