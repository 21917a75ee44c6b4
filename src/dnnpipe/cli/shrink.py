"""dnnpipe shrink"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dnnpipe.cli.common import Backend, Force, Target, print_line, suggest_command


def shrink(
    run: Annotated[
        Path, Argument(metavar="RUN", help="A run directory, whose dataset is still available.")
    ],
    out: Annotated[Path, Option(metavar="MODEL.onnx", help="The model file to write.")],
    max_drop: Annotated[
        float,
        Option(metavar="POINTS", help="The percentage points of validation accuracy it may lose."),
    ] = 1,
    minutes: Annotated[float, Option(metavar="N", help="The time limit of the search.")] = 15,
    backend: Backend = None,
    target: Target = None,
    unlabeled: Annotated[
        Path | None, Option(metavar="DIR", help="More images for knowledge distillation.")
    ] = None,
    seed: Annotated[
        int, Option(metavar="N", help="The random seed for training the smaller networks.")
    ] = 0,
    force: Force = False,
) -> None:
    """Compress a run into the fastest model that is about as accurate.

    It tries lower input sizes, pruning, knowledge distillation into smaller networks, and INT8
    quantization, and times each candidate on the backend.
    """
    from dnnpipe.export.shrink_result import NothingFasterError
    from dnnpipe.reporting.shrink import format_candidate_table, format_shrink_summary
    from dnnpipe.workflows.shrink.shrinker import shrink_model

    try:
        result = shrink_model(
            run,
            out,
            max_drop=max_drop,
            minutes=minutes,
            backend=backend,
            target=target,
            unlabeled=unlabeled,
            seed=seed,
            force=force,
        )
    except NothingFasterError as error:
        print(format_candidate_table(error.tried, error.baseline_per_second), flush=True)
        raise
    print(format_candidate_table(result.tried, result.baseline_per_second), flush=True)
    for line in format_shrink_summary(result):
        print_line(line)
    backend_flags = ["--backend", result.runtime.backend, "--target", result.runtime.target]
    suggest_command("classify", out, "IMAGES", *(backend_flags if backend or target else []))
