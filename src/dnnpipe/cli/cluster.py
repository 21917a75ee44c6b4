"""dnnpipe cluster"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from dnnpipe.cli.common import (
    Backend,
    Force,
    Model,
    Target,
    print_line,
    resolve_stdin,
    suggest_command,
)
from dnnpipe.utils.logging import logger

Inputs = Annotated[
    list[str],
    Argument(
        metavar="INPUT...",
        help="Images, directories, globs or videos. Use - to read a list of paths from stdin.",
    ),
]
OutputDirectory = Annotated[
    Path, Option(metavar="DIR", help="The output directory. It gets a subdirectory per cluster.")
]
ClusterCount = Annotated[
    int | None,
    Option(
        metavar="K",
        help="The number of k-means clusters. By default, it is selected by silhouette score.",
    ),
]


def cluster(
    model: Model,
    inputs: Inputs,
    out: OutputDirectory,
    clusters: ClusterCount = None,
    backend: Backend = None,
    target: Target = None,
    force: Force = False,
) -> None:
    """Cluster unlabeled images into directories, ready to be named.

    The exit code is 1 if some images could not be read.
    """
    from dnnpipe.workflows.cluster import cluster_pictures

    result = cluster_pictures(
        model,
        resolve_stdin(inputs),
        out,
        clusters=clusters,
        backend=backend,
        target=target,
        force=force,
    )
    for group in result.groups:
        print_line(f"{len(group.members):7}  {out / group.name}")
    logger.info(
        f"open {result.page}, then name each directory after its class and move the outliers"
    )
    suggest_command("train", out, "--out", "RUN")
    if result.failures:
        raise Exit(1)
