"""The sinks that the options of `classify_many` ask for."""

from collections.abc import Sequence
from typing import Any

from dnnpipe.infer.sinks.base import Sink
from dnnpipe.infer.sinks.canvas import Canvas
from dnnpipe.infer.sinks.class_directories import ClassDirectorySink
from dnnpipe.infer.sinks.destination import Destination
from dnnpipe.infer.sinks.images import ImageSink
from dnnpipe.infer.sinks.video import VideoSink
from dnnpipe.infer.sinks.window import WindowSink
from dnnpipe.infer.sources import Sources
from dnnpipe.utils.arguments import parse_path
from dnnpipe.utils.files import PathLike


def create_sinks(
    sources: Sources,
    labels: Sequence[str],
    *,
    every: int,
    sort_into: PathLike | None,
    save: PathLike | None,
    explain: PathLike | None,
    show: bool,
    force: bool,
) -> list[Sink[Any]]:
    """Raises before anything is written if an output would replace an input."""
    sinks: list[Sink[Any]] = []
    if sort_into:
        sinks.append(ClassDirectorySink(parse_path(sort_into, "sort_into"), labels))
    for parameter, path, draw in [
        ("save", save, Canvas.draw_labels),
        ("explain", explain, Canvas.draw_heatmaps),
    ]:
        if path:
            destination = Destination(parse_path(path, parameter), parameter, force=force)
            destination.validate_sources(
                sources if isinstance(sources, list | tuple) else [sources]
            )
            sinks += [VideoSink(destination, draw, every), ImageSink(destination, draw)]
    if show:
        sinks.append(WindowSink(Canvas.draw_heatmaps if explain else Canvas.draw_labels))
    return sinks
