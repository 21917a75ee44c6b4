"""Lends engines to threads. Each engine passes the model's self-check before its first use."""

import math
import os
import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.errors import BackendError
from dnnpipe.infer.backends.base import Backend, Engine
from dnnpipe.infer.backends.fork import is_fork_safe, leak_in_forked_children, validate_process
from dnnpipe.models.outputs import FloatArray, NetworkOutputs
from dnnpipe.models.self_check import FP32_NOISE, TOLERANCE

# OpenCV records a CUDA graph on an early pass and replays it after. Several passes, on images that
# change, check the replay too.
_ACCELERATOR_CHECK_PASSES = 3


class SelfCheckError(BackendError):
    """An engine did not reproduce the outputs that the model file records."""


class EnginePool:
    """Each engine keeps the batch size that it was checked at.

    Attributes:
        precision: What the backend computes in. Unless it is given, a first engine is loaded and
            its self-check shows it.
    """

    def __init__(self, backend: Backend, precision: str | None = None):
        self._backend = backend
        self._idle_engines: dict[tuple[int, bool], deque[Engine]] = defaultdict(deque)
        self._reset_process_state()
        if not is_fork_safe(backend.target):
            leak_in_forked_children(self)
        if precision:
            self.precision = precision
            return

        engine = backend.create_engine(1, latency_mode=False)
        error = self._measure_error(engine, 1)
        if backend.model.metadata.precision == "int8":
            self.precision = "int8"
        else:
            self.precision = backend.precisions[0 if error <= FP32_NOISE else -1]
        self._validate_error(error, 1)
        self._idle_engines[1, False].append(engine)

    def run(
        self, batch: ImageArray, output_names: Sequence[str], *, latency_mode: bool
    ) -> dict[str, FloatArray]:
        """One forward pass, on an engine of exactly `len(batch)`. Any thread may call it."""
        if self._pid != os.getpid():
            validate_process(self._backend.target)
            self._reset_process_state()
        latency_mode = latency_mode and self._backend.has_latency_mode
        idle_engines = self._idle_engines[len(batch), latency_mode]
        engine_input = self._backend.convert_batch(batch)
        with self._semaphore:
            try:
                engine = idle_engines.pop()
            except IndexError:
                engine = self._create_engine(len(batch), latency_mode=latency_mode)
            outputs = engine(engine_input, output_names)
            idle_engines.append(engine)
        return outputs

    def _reset_process_state(self) -> None:
        """After a fork, threads of the parent may have held part of the semaphore."""
        self._semaphore = threading.Semaphore(self._backend.max_concurrency)
        self._pid = os.getpid()

    def _create_engine(self, batch_size: int, *, latency_mode: bool) -> Engine:
        if batch_size > 1:
            # The warm-up is over, so free all but one of its engines. The deque is changed in
            # place: a copy could keep an engine that another thread has just taken.
            single_engines = self._idle_engines[1, False]
            with suppress(IndexError):
                while len(single_engines) > 1:
                    single_engines.pop()
        engine = self._backend.create_engine(batch_size, latency_mode=latency_mode)
        self._validate_error(self._measure_error(engine, batch_size), batch_size)
        return engine

    def _measure_error(self, engine: Engine, batch_size: int) -> float:
        metadata = self._backend.model.metadata
        pass_count = 1 if self._backend.target.is_cpu else _ACCELERATOR_CHECK_PASSES
        images = metadata.self_check.create_images(metadata.input.shape, pass_count * batch_size)
        engine_inputs = map(self._backend.convert_batch, np.split(images, pass_count))
        passes = [
            NetworkOutputs.from_tensors(engine(engine_input, metadata.checked_outputs))
            for engine_input in engine_inputs
        ]
        if any(len(outputs.logits) != batch_size for outputs in passes):
            return math.inf
        return metadata.self_check.measure_error(NetworkOutputs.concatenate(passes), metadata.head)

    def _validate_error(self, error: float, batch_size: int) -> None:
        model = self._backend.model
        tolerance = model.metadata.self_check.tolerance or TOLERANCE[self.precision]
        if error <= tolerance:
            return
        symptom = (
            f"are off by {error:.1%}" if error < math.inf else "overflow or have a wrong shape"
        )
        message = (
            f"{model.name} failed its self-check at batch {batch_size}: the outputs {symptom}, "
            f"and rounding in {self.precision} explains {tolerance:.1%}. Either the file is "
            f"damaged (export it again) or {self._backend.library} miscomputes it (try another "
            f"backend, precision or version)"
        )
        if self._backend.clear_cache():
            message += ". Its cache of compiled models is now cleared, so first try again"
        raise SelfCheckError(message)
