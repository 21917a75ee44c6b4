"""dnnpipe serve"""

import os
import signal
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dnnpipe.cli.common import Backend, Precision, Target, Threads
from dnnpipe.utils.logging import logger


def serve(
    models: Annotated[
        list[Path],
        Argument(
            metavar="MODEL.onnx...",
            help="The model files. Each is served by its name, and reloaded when it is replaced.",
        ),
    ],
    host: Annotated[
        str,
        Option(
            metavar="ADDRESS",
            help="The address to listen on. Any but loopback needs an API key in DNNPIPE_API_KEY.",
        ),
    ] = "127.0.0.1",
    port: Annotated[
        int, Option(metavar="N", min=0, max=65535, help="The port. 0 takes a free one.")
    ] = 8000,
    backend: Backend = None,
    target: Target = None,
    precision: Precision = "auto",
    threads: Threads = None,
    collect: Annotated[
        Path | None,
        Option(metavar="DIR", help="Store the unknown and low-confidence images, to be labeled."),
    ] = None,
    collect_limit: Annotated[
        int, Option(metavar="MB", min=1, help="Stop collecting when DIR holds this many megabytes.")
    ] = 1000,
) -> None:
    """Serve models over HTTP, with a page to try them, until Ctrl-C or SIGTERM."""
    from dnnpipe.infer.loader import SessionOptions
    from dnnpipe.serve.access import API_KEY_VARIABLE, AccessPolicy
    from dnnpipe.serve.server import ServerOptions, open_server

    options = ServerOptions(
        host,
        port,
        SessionOptions(backend, target, precision, threads),
        AccessPolicy(os.environ.get(API_KEY_VARIABLE)),
        collect,
        collect_limit * 10**6,
    )
    with open_server(models, options) as server:
        # Once it has drained, uvicorn raises the signal again, for these handlers.
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: server.stop())
        for name, model in server.service.registry.models.items():
            logger.info(f"{name}: {len(model.metadata.labels)} classes, on {model.session.runtime}")
        del model  # It must be freed when another is swapped in.
        if collect:
            logger.info(f"collecting up to {collect_limit} MB of images in {collect}")
        logger.info(f"serving at {server.url}")
        server.run()
    logger.info("stopped")
