"""Timing an exported file against its FP32 form."""

from collections.abc import Sequence

from dnnpipe.errors import BackendError
from dnnpipe.export.result import Throughput
from dnnpipe.infer.backends.targets import DEFAULT_TARGET, resolve_backend_targets
from dnnpipe.infer.loader import UnavailableTargetError, create_session
from dnnpipe.infer.session import InferenceSession
from dnnpipe.infer.throughput import measure_throughput
from dnnpipe.models.model_file import ModelFile
from dnnpipe.utils.logging import logger

_ROUND_COUNT = 3
_ROUND_SECONDS = 0.1


def measure_best_throughputs(
    sessions: Sequence[InferenceSession], seconds: float, round_count: int = _ROUND_COUNT
) -> list[float]:
    """Each session's images per second, in interleaved rounds: a shared machine's speed drifts."""
    rounds = [
        [measure_throughput(session, seconds) for session in sessions] for _ in range(round_count)
    ]
    return [max(rates) for rates in zip(*rounds, strict=True)]


def compare_throughputs(model_file: ModelFile, fp32_file: ModelFile) -> list[Throughput]:
    """Time both on opencv and, if they are different files, on openvino if that is installed."""
    if model_file is fp32_file:
        session = create_session(fp32_file)
        rate = measure_throughput(session, _ROUND_SECONDS)
        return [Throughput("opencv", rate, rate, session.runtime.precision)]

    throughputs = []
    for target in (DEFAULT_TARGET, *resolve_backend_targets("openvino", "cpu")):
        try:
            fp32_session = create_session(fp32_file, target)
        except UnavailableTargetError:
            if target == DEFAULT_TARGET:
                raise
            continue
        try:
            # Timing loads the engines of a second batch size, which have their own self-check.
            session = create_session(model_file, target)
            rate, fp32_rate = measure_best_throughputs([session, fp32_session], _ROUND_SECONDS)
        except BackendError as error:
            reason = error.reason if isinstance(error, UnavailableTargetError) else error
            logger.warning(
                f"this file does not run on {target}, although the FP32 one does: {reason}"
            )
            continue
        throughputs.append(
            Throughput(target.backend, rate, fp32_rate, fp32_session.runtime.precision)
        )
    return throughputs
