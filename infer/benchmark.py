"""Timing one model on every backend and target that works."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle, islice, takewhile

import cv2

from dnnpipe.data.failure import Failure
from dnnpipe.data.image.decode import ImageSource
from dnnpipe.data.image.resize import ResizeConfig
from dnnpipe.errors import BackendError, InvalidArgumentError, PictureError
from dnnpipe.infer.backends.targets import BACKEND_TARGETS, BackendTarget
from dnnpipe.infer.loader import UnavailableTargetError, create_session
from dnnpipe.infer.predictor import Predictor
from dnnpipe.infer.probe import create_probe_model
from dnnpipe.infer.session import InferenceSession
from dnnpipe.infer.sources import FLUSH, NamedImage, expand_sources
from dnnpipe.infer.throughput import measure_throughput
from dnnpipe.models.model_file import ModelFile, read_model_file
from dnnpipe.models.self_check import create_synthetic_images
from dnnpipe.utils.arguments import parse_path
from dnnpipe.utils.files import PathLike
from dnnpipe.utils.logging import logger
from dnnpipe.utils.parallel import limit_opencv_threads

_MAX_INPUT_COUNT = 64
_MIN_REPETITIONS = 3
_WARMUP_IMAGES_PER_WORKER = 2
_SYNTHETIC_SHAPE = (480, 640, 3)


@dataclass(frozen=True)
class BenchmarkResult:
    """The latency and throughput of one model on one backend and target.

    Attributes:
        backend: The backend's name.
        target: The target's name.
        precision: What it computed in.
        library: The library that ran it, with its version.
        decode_ms: The time to read, decode and resize one image, on one core.
        network_ms: The latency of the network for one image, with every core.
        network_per_second: The throughput of the network alone, in images per second.
        pictures_per_second: The throughput from files to labels.
    """

    backend: str
    target: str
    precision: str
    library: str
    decode_ms: float
    network_ms: float
    network_per_second: float
    pictures_per_second: float


def bench(
    model: PathLike, inputs: Sequence[ImageSource] = (), *, seconds: float = 1
) -> list[BenchmarkResult]:
    """Time a model on every backend and target that works on this machine.

    Where a backend chooses a precision below FP32, it is also timed in FP32.

    Args:
        model: The model file.
        inputs: Typical images, directories or globs. The default is a synthetic 640x480 JPEG.
        seconds: The approximate duration of each measurement.

    Returns:
        One result for each backend, target and precision.

    Raises:
        BackendError: No backend can run the model.
    """
    model_file = read_model_file(parse_path(model, "model"))
    resize_config = model_file.metadata.input
    images = _select_readable_images(inputs or [_create_synthetic_jpeg()], resize_config)
    sources = cycle(image.source for image in images)
    with limit_opencv_threads(1):
        decode_ms = _measure_median_ms(lambda: resize_config.preprocess(next(sources)), seconds)
    results = [
        _benchmark_session(session, images, decode_ms, seconds)
        for target in BACKEND_TARGETS
        for session in _iterate_sessions(model_file, target)
    ]
    if not results:
        raise BackendError(f"no backend here can run {model}")
    return results


def _iterate_sessions(model: ModelFile, target: BackendTarget) -> Iterator[InferenceSession]:
    try:
        session = create_session(model, target)
    except UnavailableTargetError as error:
        with suppress(UnavailableTargetError):
            create_session(create_probe_model(), target, thread_count=1)
            logger.warning(f"{target} works here, but not with this model: {error.reason}")
        return
    yield session
    if session.runtime.precision not in ("fp32", target.precision):
        with suppress(UnavailableTargetError):
            yield create_session(model, target, force_fp32=True)


def _benchmark_session(
    session: InferenceSession, images: list[NamedImage], decode_ms: float, seconds: float
) -> BenchmarkResult:
    batch = session.metadata.input.preprocess(images[0].source)[None]
    network_ms = _measure_median_ms(lambda: session.run(batch, latency_mode=True), seconds)
    network_rate = measure_throughput(session, seconds)

    predictor = Predictor(session)
    warmup_images = islice(cycle(images), _WARMUP_IMAGES_PER_WORKER * session.worker_count)
    list(predictor.predict_stream(warmup_images))
    start = time.perf_counter()
    timed_images = takewhile(lambda _: time.perf_counter() < start + seconds, cycle(images))
    image_count = sum(1 for _ in predictor.predict_stream(timed_images))
    total_rate = image_count / (time.perf_counter() - start)
    return BenchmarkResult(*session.runtime, decode_ms, network_ms, network_rate, total_rate)


def _measure_median_ms(function: Callable[[], object], seconds: float) -> float:
    function()
    durations: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(durations) < _MIN_REPETITIONS or time.perf_counter() < deadline:
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return 1000 * statistics.median(durations)


def _select_readable_images(
    inputs: Sequence[ImageSource], resize_config: ResizeConfig
) -> list[NamedImage]:
    images = []
    items = (item for item in expand_sources(inputs) if item is not FLUSH)
    for item in islice(items, _MAX_INPUT_COUNT):
        if isinstance(item, Failure):
            logger.warning(f"skipped {item.source}: {item.error}")
            continue
        try:
            resize_config.preprocess(item.source)
            images.append(item)
        except PictureError as error:
            logger.warning(f"skipped {item.name}: {error}")
    if not images:
        raise InvalidArgumentError("inputs", "none of the inputs could be read")
    return images


def _create_synthetic_jpeg() -> bytes:
    logger.info("no input given, so the image is a synthetic 640x480 JPEG")
    [image] = create_synthetic_images(seed=0, shape=_SYNTHETIC_SHAPE, count=1)
    return cv2.imencode(".jpg", image)[1].tobytes()
