"""Timing the network alone, and the decoding alone."""

import time
from collections.abc import Sequence

from dnnpipe.data.image.decode import ImageSource
from dnnpipe.data.image.resize import ResizeConfig
from dnnpipe.infer.session import InferenceSession
from dnnpipe.utils.parallel import limit_opencv_threads, map_in_order

_PREPROCESSING_PASS_COUNT = 3


def measure_throughput(session: InferenceSession, seconds: float) -> float:
    """Images per second, with every engine busy for about `seconds`."""
    metadata = session.metadata
    batch = metadata.self_check.create_images(metadata.input.shape, session.batch_policy.batch_size)

    def measure_thread(duration: float) -> float:
        start = time.perf_counter()
        image_count = 0
        while not image_count or time.perf_counter() < start + duration:
            image_count += len(session.run(batch).probabilities)
        return image_count / (time.perf_counter() - start)

    def measure_all_threads(duration: float) -> float:
        engine_count = session.backend.max_concurrency
        opencv_thread_count = session.backend.opencv_thread_count
        durations = [duration] * engine_count
        return sum(map_in_order(measure_thread, durations, engine_count, opencv_thread_count))

    measure_all_threads(0)  # This loads the engines.
    return measure_all_threads(seconds)


def measure_preprocessing_seconds(
    resize_config: ResizeConfig, sources: Sequence[ImageSource]
) -> float:
    """The time that one core takes to decode and resize one of these images."""

    def measure_pass() -> float:
        start = time.perf_counter()
        for source in sources:
            resize_config.preprocess(source)
        return time.perf_counter() - start

    with limit_opencv_threads(1):
        return min(measure_pass() for _ in range(_PREPROCESSING_PASS_COUNT)) / len(sources)
