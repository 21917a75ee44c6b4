"""A stream of predictions that also feeds sinks."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from typing import Any

from dnnpipe.data.failure import Failure
from dnnpipe.data.image.decode import ImageArray
from dnnpipe.infer.pipeline import process_stream
from dnnpipe.infer.prediction import Prediction
from dnnpipe.infer.predictor import PredictionStream, Predictor
from dnnpipe.infer.sinks.base import Sink
from dnnpipe.infer.sinks.canvas import Canvas
from dnnpipe.infer.sources import NamedImage, Sources, expand_sources


def predict_into_sinks(
    predictor: Predictor, sources: Sources, every: int, sinks: Sequence[Sink[Any]]
) -> PredictionStream:
    """Yield each result after every sink has written it. Closing the stream closes the sinks."""
    resize_config = predictor.session.metadata.input
    regions = predictor.options.regions

    def is_own_output(source: str, path: str) -> bool:
        return any(sink.is_own_output(source, path) for sink in sinks)

    def process_batch(
        images: Sequence[NamedImage], batch: ImageArray, latency_mode: bool
    ) -> list[tuple[list[Prediction], list[Any]]]:
        canvases: Iterable[Canvas]
        if regions:
            [predictions] = predictor.predict_regions(images, batch, latency_mode)
            canvases = [Canvas(images[0], predictions, resize_config, batch[0])]
        else:
            pairs = zip(images, predictor.predict_batch(images, batch, latency_mode), strict=True)
            canvases = (Canvas(image, [prediction], resize_config) for image, prediction in pairs)
        return [
            (canvas.predictions, [sink.prepare(canvas) for sink in sinks]) for canvas in canvases
        ]

    items = expand_sources(sources, every, is_own_output)
    with ExitStack() as stack:
        for sink in sinks:
            stack.enter_context(sink)
        stream = process_stream(
            predictor.session, items, process_batch, keep_content=True, regions=regions
        )
        for result in stack.enter_context(closing(stream)):
            if isinstance(result, Failure):
                for sink in sinks:
                    sink.write_failure(result)
                yield result
                continue
            predictions, prepared_values = result
            for sink, prepared in zip(sinks, prepared_values, strict=True):
                sink.write(prepared)
            yield from predictions
            if not all(sink.should_continue() for sink in sinks):
                return
