"""dnnpipe classify"""

import gc
import signal
import sys
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Context, Exit, Option

from dnnpipe.cli import preprocessing
from dnnpipe.cli.common import (
    Backend,
    Model,
    Precision,
    Target,
    Threads,
    parse_ood_threshold,
    resolve_stdin,
)
from dnnpipe.data.failure import Failure
from dnnpipe.errors import InvalidArgumentError
from dnnpipe.utils.logging import logger

if TYPE_CHECKING:
    from dnnpipe.infer.predictor import PredictionStream
    from dnnpipe.infer.ray.summary import RayResult
    from dnnpipe.infer.sinks.text import TextSink

_OPTIONS_WITHOUT_RAY = (
    "format",
    "roi",
    "tile",
    "overlap",
    "every",
    "sort_into",
    "save",
    "explain",
    "show",
)


@dataclass
class _ResultCounts:
    classified: int = 0
    unknown: int = 0
    failed: int = 0


def classify(
    context: Context,
    model: Model,
    inputs: Annotated[
        list[str],
        Argument(
            metavar="INPUT...",
            help="Images, directories, globs, videos, stream URLs, camera numbers, or - for an "
            "image or a list of paths on stdin.",
        ),
    ],
    backend: Backend = None,
    target: Target = None,
    precision: Precision = "auto",
    top_k: Annotated[int, Option(metavar="K", help="Show the top K classes.")] = 1,
    threads: Threads = None,
    format: Annotated[
        Literal["table", "jsonl", "csv"], Option(help="The output format.")
    ] = "table",
    min_score: Annotated[
        float,
        Option(metavar="S", help="The confidence threshold: below it, the label is 'unsure'."),
    ] = 0,
    ood_threshold: Annotated[
        str | None,
        Option(
            metavar="X|off",
            help="The out-of-distribution score above which the label is 'unknown'. "
            "The default, 1, rejects 2% of familiar images; a higher value rejects fewer.",
        ),
    ] = None,
    roi: Annotated[
        list[str] | None,
        Option(
            metavar="X,Y,W,H",
            help="Classify this region of interest, in pixels, in place of the whole image. "
            "Repeat it for several.",
        ),
    ] = None,
    tile: Annotated[
        str | None,
        Option(
            metavar="N|WxH",
            help="Divide each image, or each --roi, into tiles of this many pixels (at most "
            "4096), and classify each.",
        ),
    ] = None,
    overlap: Annotated[
        float,
        Option(metavar="F", help="The minimum fraction by which neighboring tiles overlap."),
    ] = 0.2,
    every: Annotated[int, Option(metavar="N", help="Classify every Nth frame of a video.")] = 1,
    sort_into: Annotated[
        Path | None, Option(metavar="DIR", help="Copy each image into a directory for its label.")
    ] = None,
    save: Annotated[
        Path | None,
        Option(metavar="DIR|FILE", help="Write the images and videos with their labels on them."),
    ] = None,
    explain: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Write the images with heat maps (Grad-CAM) of what drove the label.",
        ),
    ] = None,
    show: Annotated[bool, Option("--show", help="Show the images in a window.")] = False,
    ray: Annotated[
        str | None,
        Option(metavar="[ADDRESS]", help="Use a Ray cluster: auto or HOST:PORT. Default: local."),
    ] = None,
    out: Annotated[
        str | None, Option(metavar="DIR", help="The directory in which --ray writes Parquet files.")
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Replace the FILE of --save, or other results in --out.")
    ] = False,
    mean: preprocessing.Mean = None,
    scale: preprocessing.Scale = None,
    std: preprocessing.Std = None,
    width: preprocessing.Width = None,
    height: preprocessing.Height = None,
    rgb: preprocessing.Rgb = None,
    crop: preprocessing.Crop = None,
    labels: preprocessing.Labels = None,
    head: preprocessing.Head = None,
) -> None:
    """Classify images, videos and streams. The exit code is 1 if an input could not be read."""
    preprocessing_options = preprocessing.get_preprocessing_options(context.params)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that a recording is finished.
    if ray or out:
        gc.enable()
        _validate_ray_options(context)
        assert ray and out
        from dnnpipe.api.ray import classify_on_ray

        result = classify_on_ray(
            model,
            inputs,
            out,
            address=ray,
            backend=backend,
            target=target,
            precision=precision,
            top_k=top_k,
            min_score=min_score,
            ood_threshold=parse_ood_threshold(ood_threshold),
            threads=threads,
            force=force,
            **preprocessing_options,
        )
        _report_ray_result(result)
        return

    from dnnpipe.api.classifier import Classifier
    from dnnpipe.infer.sinks.text import TEXT_SINKS, RowLayout
    from dnnpipe.infer.sources import may_have_frames

    classifier = Classifier(
        model, backend, target, precision=precision, threads=threads, **preprocessing_options
    )
    if not gc.isenabled():  # `main` has paused it; as a step of `demo`, it has not.
        gc.freeze()
        gc.enable()
    results = classifier.classify_many(
        resolve_stdin(inputs),
        top_k,
        min_score=min_score,
        ood_threshold=parse_ood_threshold(ood_threshold),
        roi=roi or None,
        tile=tile,
        overlap=overlap,
        every=every,
        sort_into=sort_into,
        save=save,
        explain=explain,
        show=show,
        force=force,
    )
    layout = RowLayout(
        classifier.labels,
        top_k,
        has_min_score=min_score > 0,
        is_multi_label=bool(classifier.metadata.thresholds),
        has_frames=format == "csv" and any(map(may_have_frames, inputs)),
        has_ood_score=classifier.metadata.ood_threshold is not None,
        has_regions=bool(roi or tile),
    )
    start = time.perf_counter()
    with TEXT_SINKS[format](sys.stdout, layout) as sink, closing(results):
        counts = _write_results(results, sink)

    seconds = time.perf_counter() - start
    unit = "region" if layout.has_regions else "image"
    summary = (
        f"classified {counts.classified} {unit}(s) in {seconds:.2f} s, on {classifier.runtime}"
    )
    if counts.unknown:
        summary += f"; {counts.unknown} unknown"
    if counts.failed:
        summary += f"; {counts.failed} input(s) could not be read"
    logger.info(summary)
    if counts.classified:
        for path in filter(None, (sort_into, save, explain)):
            logger.info(f"the images are in {path}")
    if counts.failed:
        raise Exit(1)


def _write_results(results: "PredictionStream", sink: "TextSink") -> _ResultCounts:
    counts = _ResultCounts()
    for result in results:
        if isinstance(result, Failure):
            sink.write_failure(result)
            counts.failed += 1
            if not sys.stdout.isatty():
                logger.warning(f"cannot read {result.source}: {result.error}")
        else:
            sink.write_prediction(result)
            counts.classified += 1
            counts.unknown += result.ood
    return counts


def _validate_ray_options(context: Context) -> None:
    if not (context.params["ray"] and context.params["out"]):
        raise InvalidArgumentError(
            "out",
            "--ray and --out DIR go together. Without Ray, results go to stdout, as in "
            "--format csv > labels.csv",
        )
    if "-" in context.params["inputs"]:
        raise InvalidArgumentError(
            "inputs", "--ray reads files, directories and URIs, and not standard input"
        )
    for parameter in context.command.params:
        name = parameter.name
        if name in _OPTIONS_WITHOUT_RAY and context.params[name] not in (parameter.default, ()):
            raise InvalidArgumentError(
                name, f"--ray writes only Parquet, with one row for each file; leave out `{name}`"
            )


def _report_ray_result(result: "RayResult") -> None:
    message = f"wrote {result.path}: classified {result.classified} image(s)"
    if result.skipped:
        message += f"; {result.skipped} were done before"
    if result.failed:
        message += f"; {result.failed} could not be read: see failed.parquet"
    logger.info(message)
    if result.failed:
        raise Exit(1)
