"""Creating a session on the requested backend, or saying why the model cannot run there."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Literal, get_args

from dnnpipe.errors import BackendError, DnnpipeError, InvalidArgumentError, MissingExtraError
from dnnpipe.infer.backends.base import Backend
from dnnpipe.infer.backends.fork import validate_process
from dnnpipe.infer.backends.registry import BACKENDS
from dnnpipe.infer.backends.targets import (
    DEFAULT_TARGET,
    INT8_REQUIREMENT,
    MYRIAD_REQUIREMENT,
    BackendName,
    BackendTarget,
    resolve_backend_targets,
)
from dnnpipe.infer.session import InferenceSession, SessionOwner
from dnnpipe.infer.throughput import measure_throughput
from dnnpipe.models.model_file import ModelFile, read_model_file
from dnnpipe.utils.arguments import parse_path, validate_positive_integer
from dnnpipe.utils.logging import logger
from dnnpipe.utils.parallel import get_core_count, limit_opencv_threads

Precision = Literal["auto", "fp32"]
_AUTO_SELECTION_SECONDS = 0.1


@dataclass(frozen=True)
class SessionOptions:
    """The user's choice of backend, validated. `dnnpipe.Classifier` documents the fields."""

    backend: BackendName = None
    target: BackendName = None
    precision: Precision = "auto"
    threads: int | None = None

    def __post_init__(self) -> None:
        resolve_backend_targets(self.backend, self.target)
        if self.threads is not None:
            validate_positive_integer(self.threads, "threads")
        if self.precision not in get_args(Precision):
            raise InvalidArgumentError(
                "precision", f"expected `precision` to be auto or fp32, got {self.precision}"
            )

    @property
    def candidates(self) -> list[BackendTarget]:
        return resolve_backend_targets(self.backend, self.target)

    @property
    def thread_count(self) -> int:
        return min(self.threads or get_core_count(), get_core_count())

    def limit_threads(self) -> AbstractContextManager[None]:
        """Apply `threads` to OpenCV's process-wide pool. Without it, the pool is left as it is."""
        return limit_opencv_threads(self.thread_count) if self.threads else nullcontext()


class UnavailableTargetError(BackendError):
    """A model cannot run on a target. `reason` is the message without the target's name."""

    def __init__(self, target: BackendTarget, reason: str):
        super().__init__(f"cannot run on {target}: {reason}")
        self.target = target
        self.reason = reason


def load_session(model: ModelFile, options: SessionOptions) -> InferenceSession:
    """A session on the one target that `options` names, or on the fastest of several."""
    candidates = options.candidates
    sessions = []
    # Not the errors: their tracebacks would keep this frame, and so every session, alive.
    reasons = []
    for target in candidates:
        try:
            with options.limit_threads():
                session = create_session(
                    model,
                    target,
                    force_fp32=options.precision == "fp32",
                    thread_count=options.thread_count,
                )
            sessions.append(session)
        except UnavailableTargetError as error:
            if len(candidates) == 1:
                raise
            reasons.append(error.reason)
    if not sessions:
        other_targets = ", ".join(map(str, candidates[1:]))
        reason = f"{reasons[0]}. Nor on {other_targets}; see `dnnpipe backends`"
        raise UnavailableTargetError(candidates[0], reason)
    if len(sessions) > 1:
        sessions.sort(key=lambda session: -measure_throughput(session, _AUTO_SELECTION_SECONDS))
    if len(candidates) > 1:
        logger.info(f"chose {sessions[0].runtime}, the fastest of {len(sessions)} available")
    return sessions[0]


def create_session(
    model: ModelFile,
    target: BackendTarget = DEFAULT_TARGET,
    *,
    force_fp32: bool = False,
    thread_count: int | None = None,
) -> InferenceSession:
    """A session through the first backend that works. Raises `UnavailableTargetError`."""
    expected_precision = _resolve_precision(model, target, force_fp32=force_fp32)
    if expected_precision == "int8":
        # Its accuracy was measured with the layers that are not INT8 in FP32.
        force_fp32 = target.is_cpu
    else:
        force_fp32 = force_fp32 or model.metadata.needs_fp32

    def open_session(backend_type: type[Backend]) -> InferenceSession:
        validate_process(target)
        backend = backend_type(
            model, target, force_fp32=force_fp32, thread_count=thread_count or get_core_count()
        )
        session = InferenceSession(backend)
        precision = session.runtime.precision
        if expected_precision not in (None, precision):
            raise BackendError(
                f"{backend.library} computes in {precision}, not {expected_precision}"
            )
        return session

    # Not the errors: a traceback would keep a failed backend, and its device, open.
    reasons = []
    remaining_types = [each for each in BACKENDS if each.supports_target(target)]
    if not remaining_types:
        raise UnavailableTargetError(target, "no class in BACKENDS supports it")
    while True:
        try:
            return open_session(remaining_types.pop(0))
        except DnnpipeError as error:
            # The openvino extra would not bring the MYRIAD plugin.
            if not (target.is_myriad and isinstance(error, MissingExtraError)):
                reasons.append(str(error))
            if not remaining_types:
                if target.is_myriad:
                    reasons.append(MYRIAD_REQUIREMENT)
                raise UnavailableTargetError(target, ". ".join(reasons)) from error


def _resolve_precision(model: ModelFile, target: BackendTarget, *, force_fp32: bool) -> str | None:
    """What the session must compute in, or None if the backend may choose."""
    fp32_reason = None
    if model.metadata.needs_fp32:
        fp32_reason = "the model needs fp32"
    elif force_fp32:
        fp32_reason = "fp32 was requested"

    if fp32_reason and target.precision not in (None, "fp32"):
        raise UnavailableTargetError(
            target, f"it computes in {target.precision}, and {fp32_reason}"
        )
    if model.metadata.precision != "int8":
        return "fp32" if fp32_reason else target.precision
    if fp32_reason or not target.supports_int8:
        raise UnavailableTargetError(
            target, f"the file is INT8, and {fp32_reason or INT8_REQUIREMENT}; export it as fp32"
        )
    return "int8"


def resolve_session(model: object, parameter: str, options: SessionOptions) -> InferenceSession:
    """The session of a `Classifier`, or a new one for a path. `parameter` names `model`."""
    if not isinstance(model, SessionOwner):
        return load_session(read_model_file(parse_path(model, parameter)), options)
    if options != SessionOptions():
        raise InvalidArgumentError(
            "backend",
            "a Classifier has its own `backend`, `target`, `precision` and `threads`; "
            "leave them out",
        )
    return model._session
