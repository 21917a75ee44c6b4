"""The streaming pipeline: each worker thread decodes a job's images, then runs them as a batch."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, takewhile
from typing import NamedTuple, TypeVar, cast

from dnnpipe.data.failure import Failure
from dnnpipe.data.image.decode import ImageArray, decode_image
from dnnpipe.data.image.resize import ResizeConfig, stack_images
from dnnpipe.errors import InvalidArgumentError, PictureError
from dnnpipe.infer.jobs import Job, group_into_jobs
from dnnpipe.infer.regions import RegionLayout
from dnnpipe.infer.session import InferenceSession
from dnnpipe.infer.sources import FLUSH, NamedImage, StreamItem, read_content
from dnnpipe.utils.parallel import limit_opencv_threads

# The first images of a stream run one by one, so that results come at once and on every core.
_MIN_SINGLE_COUNT = 16
# Decoding an image this small, and this quickly, is mostly Python. Threads that compete for the
# GIL to do it are slower than one thread.
_TINY_IMAGE_BYTES = 4096
_TINY_IMAGE_SECONDS = 0.0002
_INITIAL_DECODE_BUDGET_SECONDS = 0.05

T = TypeVar("T")
BatchFunction = Callable[[Sequence[NamedImage], ImageArray, bool], Sequence[T]]
"""From images, their preprocessed batch and `latency_mode`, to one result for each image."""


class _DecodedJob(NamedTuple):
    images: list[NamedImage]
    arrays: list[ImageArray]
    failures: list[tuple[int, Failure]]
    """The items that could not be read, with their indices in the job."""


def process_stream(
    session: InferenceSession,
    items: Iterable[StreamItem],
    process_batch: BatchFunction[T],
    *,
    latency_mode: bool = False,
    keep_content: bool = False,
    regions: RegionLayout | None = None,
) -> Generator[T | Failure, None, None]:
    """Yield exactly one result for each image or failure among `items`, lazily and in order.

    Args:
        session: Sets the preprocessing, the batch size and the number of threads.
        items: The images, as `expand_sources` yields them.
        process_batch: Called on the worker threads, with the images that could be read.
        latency_mode: Give each image every core in turn. A live stream always gets that.
        keep_content: Replace each path with the bytes that were decoded, so that a later change
            to the file cannot separate a result from its image.
        regions: Do not preprocess. Each batch is one full-size image that has these regions.
    """
    resize_config = session.metadata.input
    decode_job = partial(_decode_job, resize_config, regions, keep_content=keep_content)

    def process_job(job: Job | _DecodedJob, latency_mode: bool = False) -> list[T | Failure]:
        images, arrays, failures = decode_job(job) if isinstance(job, Job) else job
        results: list[T | Failure] = []
        if images:
            batch = arrays[0][None] if regions else stack_images(arrays, resize_config.shape)
            results += process_batch(images, batch, latency_mode)
        for index, failure in failures:
            results.insert(index, failure)
        return results

    remaining_items = iter(items)
    for item in remaining_items:
        if item is FLUSH:
            continue
        if isinstance(item, NamedImage) and (latency_mode or (item.frame and item.frame.is_live)):
            # Reading ahead would add lag.
            with limit_opencv_threads(session.backend.thread_count):
                results = process_job(Job([item], 0), latency_mode=True)
            yield from results
            continue

        items_until_flush = chain([item], takewhile(lambda i: i is not FLUSH, remaining_items))
        jobs = group_into_jobs(
            cast(Iterator[NamedImage | Failure], items_until_flush),
            1 if regions else session.batch_policy.batch_size,
            max(session.warmup_count, _MIN_SINGLE_COUNT),
        )
        for results in session.map_jobs(process_job, decode_tiny_jobs(jobs, decode_job)):
            yield from results


def decode_tiny_jobs(
    jobs: Iterable[Job],
    decode_job: Callable[[Job], T],
    get_time: Callable[[], float] = time.monotonic,
) -> Iterator[Job | T]:
    """Decode tiny images on the calling thread, unless that proves slow, as over a network."""
    budget_seconds = _INITIAL_DECODE_BUDGET_SECONDS
    for job in jobs:
        if job.byte_count >= _TINY_IMAGE_BYTES * len(job.items) or budget_seconds <= 0:
            yield job
            continue
        start = get_time()
        decoded_job = decode_job(job)
        budget_seconds += _TINY_IMAGE_SECONDS * len(job.items) - (get_time() - start)
        yield decoded_job


def _decode_job(
    resize_config: ResizeConfig, regions: RegionLayout | None, job: Job, *, keep_content: bool
) -> _DecodedJob:
    images = []
    arrays = []
    failures = []
    for index, item in enumerate(job.items):
        if isinstance(item, Failure):
            failures.append((index, item))
            continue
        try:
            image = read_content(item) if keep_content else item
            if regions:
                arrays.append(_decode_full_size(image, resize_config, regions))
            else:
                arrays.append(resize_config.preprocess(image.source))
            images.append(image)
        except PictureError as error:
            failures.append((index, Failure(item.name, str(error))))
    return _DecodedJob(images, arrays, failures)


def _decode_full_size(
    image: NamedImage, resize_config: ResizeConfig, regions: RegionLayout
) -> ImageArray:
    pixels = decode_image(image.source, bit_depth=resize_config.bit_depth).pixels
    try:
        regions.list_regions(pixels)
    except PictureError as error:
        if image.frame:  # Every later frame would fail too, without end for a live source.
            parameter = "roi" if regions.rois else "tile"
            raise InvalidArgumentError(parameter, f"{image.name}: {error}") from error
        raise
    return pixels
