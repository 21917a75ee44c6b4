"""Preprocess, run and postprocess: for one image, a stream of images, or a list of them."""

import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import count
from operator import attrgetter
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from dnnpipe.data.failure import Failure
from dnnpipe.data.image.decode import ImageArray, ImageSource, decode_image
from dnnpipe.data.image.resize import ResizeConfig, stack_images
from dnnpipe.errors import PictureError
from dnnpipe.infer.fp32_recheck import Fp32Recheck
from dnnpipe.infer.pipeline import process_stream
from dnnpipe.infer.postprocess import PredictOptions, postprocess, resolve_ood_threshold
from dnnpipe.infer.prediction import Prediction
from dnnpipe.infer.session import BatchOutput, InferenceSession
from dnnpipe.infer.sources import (
    NamedImage,
    Sources,
    StreamItem,
    expand_sources,
    get_source_name,
    is_image_stack,
)
from dnnpipe.models.outputs import FloatArray

# A smaller array is copied from the cache, which is quicker than any resize.
_MIN_FRAME_BYTES = 2**21

PredictionStream = Generator[Prediction | Failure, None, None]


class Predictor:
    """A session and the options of its predictions. It is cheap to create."""

    def __init__(self, session: InferenceSession, options: PredictOptions | None = None):
        self.session = session
        self.options = options or PredictOptions()
        self._output_names = self.options.list_output_names(session.metadata)
        ood_threshold = resolve_ood_threshold(session.metadata, self.options.ood_threshold)
        self._runner = Fp32Recheck(session, self.options.min_score, ood_threshold)

    def predict_batch(
        self, images: Sequence[NamedImage], batch: ImageArray, latency_mode: bool = False
    ) -> list[Prediction]:
        """`batch` holds the preprocessed pixels of `images`."""
        output = self._runner.run(batch, self._output_names, latency_mode=latency_mode)
        return postprocess(
            output,
            self.session.metadata,
            self.options,
            source=[image.name for image in images],
            frame=[image.frame and image.frame.number for image in images],
            region=[image.region for image in images],
        )

    def predict_regions(
        self, images: Sequence[NamedImage], batch: ImageArray, latency_mode: bool = False
    ) -> list[list[Prediction]]:
        """For each image, a prediction for each region. `batch` holds the full-size pixels."""
        return [
            list(self._iterate_region_predictions(image, pixels, latency_mode=latency_mode))
            for image, pixels in zip(images, batch, strict=True)
        ]

    def predict_image(self, source: ImageSource) -> Prediction:
        """Classify one image on every core. Raises `PictureError` if it cannot be read."""
        batch = preprocess_image(self.session.metadata.input, source)
        image = NamedImage(get_source_name(source, 0), source)
        return self.predict_batch([image], batch, latency_mode=True)[0]

    def predict_image_regions(self, source: ImageSource) -> list[Prediction]:
        """As `predict_image`, for each region."""
        image = NamedImage(get_source_name(source, 0), source)
        with _name_file_in_errors(source):
            pixels = decode_image(source, bit_depth=self.session.metadata.input.bit_depth).pixels
            return list(self._iterate_region_predictions(image, pixels, latency_mode=True))

    def predict_sources(
        self, sources: Sources, every: int = 1, *, latency_mode: bool = False
    ) -> PredictionStream:
        """As `predict_stream`, for what `expand_sources` takes."""
        resize_config = self.session.metadata.input
        # Fewer images take less time than loading the engines for batches does.
        min_count = max(self.session.batch_policy.batch_size, self.session.warmup_count)
        if not self.options.regions and _are_preprocessed(sources, resize_config, min_count):
            return self._predict_preprocessed(sources)
        items = expand_sources(sources, every, copy_array=self._copy_array)
        return self.predict_stream(items, latency_mode=latency_mode)

    def predict_stream(
        self, items: Iterable[StreamItem], *, latency_mode: bool = False
    ) -> PredictionStream:
        """Exactly one result for each image, region or failure, lazily and in order."""
        if self.options.regions:
            return self._predict_region_stream(items, latency_mode=latency_mode)
        return process_stream(self.session, items, self.predict_batch, latency_mode=latency_mode)

    def predict_probabilities(self, sources: ImageArray | Sequence[ImageSource]) -> FloatArray:
        """One row of scores for each source. Raises `PictureError` if one cannot be read."""
        if not len(sources):
            return np.empty((0, len(self.session.metadata.labels)), np.float32)
        if _are_preprocessed(sources, self.session.metadata.input):
            outputs = self._run_preprocessed(sources, ())
            return np.concatenate([output.probabilities for output in outputs])

        rows = []
        images = (NamedImage(get_source_name(s, index), s) for index, s in enumerate(sources))
        with closing(self.predict_stream(images)) as results:
            for result in results:
                if isinstance(result, Failure):
                    raise PictureError(f"{result.source}: {result.error}")
                rows.append(result.probabilities)
        return np.array(rows)

    def _copy_array(self, array: NDArray[Any]) -> NDArray[Any]:
        """Halving a camera frame takes less time than copying it, so it is resized at once."""
        resize_config = self.session.metadata.input
        is_resized = resize_config.filter == "halving" and not self.options.regions
        if is_resized and array.nbytes >= _MIN_FRAME_BYTES:
            with suppress(PictureError):  # A worker reports it.
                array = resize_config.preprocess(array)
        return array.copy()

    def _predict_region_stream(
        self, items: Iterable[StreamItem], *, latency_mode: bool
    ) -> PredictionStream:
        stream = process_stream(
            self.session,
            items,
            self.predict_regions,
            latency_mode=latency_mode,
            regions=self.options.regions,
        )
        with closing(stream):
            for result in stream:
                yield from [result] if isinstance(result, Failure) else result

    def _iterate_region_predictions(
        self, image: NamedImage, pixels: ImageArray, *, latency_mode: bool
    ) -> Iterator[Prediction]:
        assert self.options.regions
        resize_config = self.session.metadata.input
        regions = self.options.regions.list_regions(pixels)
        batch_size = self.session.batch_policy.batch_size
        for start in range(0, len(regions), batch_size):
            batch_regions = regions[start : start + batch_size]
            arrays = [resize_config.preprocess(region.crop(pixels)) for region in batch_regions]
            images = [image._replace(region=region) for region in batch_regions]
            batch = stack_images(arrays, resize_config.shape)
            yield from self.predict_batch(images, batch, latency_mode)

    def _predict_preprocessed(self, arrays: ImageArray | Sequence[ImageArray]) -> PredictionStream:
        names = map("#{}".format, count())
        with closing(self._run_preprocessed(arrays, self._output_names)) as outputs:
            for output in outputs:
                yield from postprocess(output, self.session.metadata, self.options, source=names)

    def _run_preprocessed(
        self, arrays: ImageArray | Sequence[ImageArray], output_names: Sequence[str]
    ) -> Generator[BatchOutput, None, None]:
        """This runs no Python for each image."""
        shape = self.session.metadata.input.shape
        batch_size = self.session.batch_policy.batch_size

        def run_slice(start: int) -> BatchOutput:
            images = arrays[start : start + batch_size]
            if not isinstance(images, np.ndarray):
                images = stack_images(images, shape)
            return self._runner.run(images.reshape(-1, *shape), output_names)

        yield from self.session.map_jobs(run_slice, range(0, len(arrays), batch_size))


def preprocess_image(resize_config: ResizeConfig, source: ImageSource) -> ImageArray:
    """A batch of one image. The `PictureError` for an unreadable file names it."""
    with _name_file_in_errors(source):
        return resize_config.preprocess(source)[None]


@contextmanager
def _name_file_in_errors(source: ImageSource) -> Iterator[None]:
    try:
        yield
    except PictureError as error:
        if isinstance(source, (str, os.PathLike)):
            raise PictureError(f"{get_source_name(source, 0)}: {error}") from error
        raise


def _are_preprocessed(
    sources: object, resize_config: ResizeConfig, min_count: int = 1
) -> TypeGuard[ImageArray | Sequence[ImageArray]]:
    if not isinstance(sources, (np.ndarray, list, tuple)):  # Another sequence may load lazily.
        return False
    if isinstance(sources, np.ndarray) and not is_image_stack(sources):
        return False
    if len(sources) < min_count or not resize_config.is_preprocessed(sources[0]):
        return False
    if isinstance(sources, np.ndarray):
        return bool(sources.dtype == np.uint8)
    if set(map(type, sources)) != {np.ndarray}:
        return False
    return len(set(map(attrgetter("shape", "dtype"), sources))) == 1
