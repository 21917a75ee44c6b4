"""The inference core: a preprocessed batch in, a `BatchOutput` out."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.errors import BackendError
from dnnpipe.infer.backends.base import Backend, EngineError
from dnnpipe.infer.batching import BatchPolicy, resolve_batch_policy
from dnnpipe.infer.engine_pool import EnginePool
from dnnpipe.models.model_file import ModelFile
from dnnpipe.models.output_removal import remove_outputs
from dnnpipe.models.outputs import FEATURE_MAP, OOD_SCORE, PROBABILITIES, FloatArray
from dnnpipe.models.runtime import Runtime
from dnnpipe.utils.parallel import get_core_count, map_in_order

_SCORE_OUTPUTS = {PROBABILITIES, OOD_SCORE}

Job = TypeVar("Job")
Result = TypeVar("Result")


@dataclass(frozen=True)
class BatchOutput:
    """A model's outputs for a batch. Row i of each belongs to image i."""

    tensors: dict[str, FloatArray]
    """`probabilities` and the other requested outputs, by name."""
    runtimes: list[Runtime]
    """Where each row was computed."""

    @property
    def probabilities(self) -> FloatArray:
        return self.tensors[PROBABILITIES]

    def replace_row(self, index: int, other: "BatchOutput") -> None:
        """`other` is the output for that one image."""
        for name, tensor in self.tensors.items():
            tensor[index] = other.tensors[name][0]
        self.runtimes[index] = other.runtimes[0]


class InferenceSession:
    """A model file, loaded on one backend and proved to run there. Threads may share it.

    Attributes:
        runtime: The backend, target, precision and library in use.
        batch_policy: The batch sizes that it runs at.
        warmup_count: How many more images should be submitted one by one.
        worker_count: How many threads it takes to keep the backend and the decoders busy.
        fp32_session: The same model in FP32, if this session computes in BF16.
    """

    def __init__(self, backend: Backend):
        self.backend = backend
        self.model = backend.model
        self.metadata = backend.model.metadata
        removed_outputs = self._select_removed_outputs([OOD_SCORE], batch_size=1)
        engine_pool = EnginePool(self._create_backend_without(removed_outputs))
        self._engine_pools = {removed_outputs: engine_pool}
        # A forked child cannot use a lock that a thread of its parent held.
        self._locks_by_pid: dict[int, threading.Lock] = {}
        target = backend.target
        self.runtime = Runtime(
            target.backend, target.target, engine_pool.precision, backend.library
        )
        self.batch_policy = resolve_batch_policy(self.metadata, len(self.model.data), target)
        self.warmup_count = self.batch_policy.warmup_count

        # While some workers wait for the network, the others keep every core decoding. On a CPU
        # that would exceed a thread limit that the user has set.
        self.worker_count = backend.thread_count
        has_cpu_limit = target.is_cpu and backend.thread_count < get_core_count()
        if backend.is_asynchronous and not has_cpu_limit:
            self.worker_count += backend.max_concurrency

        # Created now, because its strict self-check finds damage that BF16's would allow.
        self.fp32_session: InferenceSession | None = None
        if backend.needs_fp32_recheck:
            self.fp32_session = InferenceSession(self._create_backend(self.model, force_fp32=True))

    def run(
        self, batch: ImageArray, outputs: Sequence[str] = (), *, latency_mode: bool = False
    ) -> BatchOutput:
        """Run the network.

        Args:
            batch: One or more preprocessed images, as an N x H x W x C uint8 array.
            outputs: The names of the outputs that are needed besides `probabilities`.
            latency_mode: Use every thread, because no other batch is in progress.
        """
        output_names = (PROBABILITIES, *outputs)
        passes = []
        for rows, batch_size in self.batch_policy.split_batch(len(batch)):
            try:
                passes.append(self._run_pass(batch[rows], batch_size, output_names, latency_mode))
            except EngineError:
                if batch_size == 1 or not self.backend.may_reject_batches:
                    raise
                self.batch_policy = BatchPolicy()
                return self.run(batch, outputs)

        tensors = passes[0]
        if len(passes) > 1:
            tensors = {name: np.concatenate([each[name] for each in passes]) for name in tensors}
        if not all(np.isfinite(tensors[name]).all() for name in _SCORE_OUTPUTS & tensors.keys()):
            raise BackendError(
                f"{self.model.name} gave scores that are not finite, on {self.runtime}; "
                f"use a target that computes in FP32"
            )
        return BatchOutput(tensors, [self.runtime] * len(batch))

    def map_jobs(self, function: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
        """A lazy, ordered `map` on as many threads as this session can keep busy."""
        return map_in_order(function, jobs, self.worker_count, self.backend.opencv_thread_count)

    def _run_pass(
        self, images: ImageArray, batch_size: int, output_names: Sequence[str], latency_mode: bool
    ) -> dict[str, FloatArray]:
        self.warmup_count = self.warmup_count - 1 if batch_size == 1 else 0
        engine_pool = self._get_engine_pool(self._select_removed_outputs(output_names, batch_size))
        image_count = len(images)
        if image_count == batch_size:
            return engine_pool.run(images, output_names, latency_mode=latency_mode)
        padded = np.concatenate([images, images[:1].repeat(batch_size - image_count, axis=0)])
        tensors = engine_pool.run(padded, output_names, latency_mode=latency_mode)
        return {name: tensor[:image_count] for name, tensor in tensors.items()}

    def _select_removed_outputs(
        self, output_names: Sequence[str], batch_size: int
    ) -> tuple[str, ...]:
        """The outputs that are not requested, and that cost enough to load a graph without them."""
        costly_names = [FEATURE_MAP] if self.backend.downloads_every_output else []
        # Single images keep the engine that is loaded. An INT8 graph stays as export checked it,
        # because OpenCV fuses its layers by what reads their outputs.
        has_ood_score = self.metadata.ood_threshold is not None
        if has_ood_score and batch_size > 1 and self.metadata.precision != "int8":
            costly_names.append(OOD_SCORE)
        return tuple(name for name in costly_names if name not in output_names)

    def _get_engine_pool(self, removed_outputs: tuple[str, ...]) -> EnginePool:
        if removed_outputs not in self._engine_pools:
            # Without a lock, each worker would make a copy of the model.
            with self._locks_by_pid.setdefault(os.getpid(), threading.Lock()):
                if removed_outputs not in self._engine_pools:
                    backend = self._create_backend_without(removed_outputs)
                    engine_pool = EnginePool(backend, self.runtime.precision)
                    self._engine_pools[removed_outputs] = engine_pool
        return self._engine_pools[removed_outputs]

    def _create_backend_without(self, output_names: tuple[str, ...]) -> Backend:
        if not output_names:
            return self.backend
        model = remove_outputs(self.model, output_names)
        return self._create_backend(model, force_fp32=self.backend.force_fp32)

    def _create_backend(self, model: ModelFile, *, force_fp32: bool) -> Backend:
        """Another backend of this session's class, target and thread count."""
        backend = self.backend
        return type(backend)(
            model, backend.target, force_fp32=force_fp32, thread_count=backend.thread_count
        )


class SessionOwner(ABC):
    """`Classifier`, for the layers below it."""

    @property
    @abstractmethod
    def _session(self) -> InferenceSession: ...
