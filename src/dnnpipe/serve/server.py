"""Starting and stopping the server: its socket, its threads and uvicorn."""

import logging
import os
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import cast

import uvicorn

from dnnpipe.errors import InvalidArgumentError
from dnnpipe.infer.loader import SessionOptions
from dnnpipe.serve.access import AccessPolicy
from dnnpipe.serve.app import Application
from dnnpipe.serve.body import BodyReader
from dnnpipe.serve.collector import open_collector
from dnnpipe.serve.connection import LimitedProtocol
from dnnpipe.serve.limits import Limits
from dnnpipe.serve.metrics import ServerMetrics
from dnnpipe.serve.models import ModelRegistry
from dnnpipe.serve.scheduler import Scheduler
from dnnpipe.serve.service import InferenceService
from dnnpipe.serve.tasks import TaskRunner
from dnnpipe.utils.parallel import limit_opencv_threads


@dataclass(frozen=True)
class ServerOptions:
    """The flags of `dnnpipe serve`."""

    host: str = "127.0.0.1"
    port: int = 8000
    session_options: SessionOptions = field(default_factory=SessionOptions)
    access_policy: AccessPolicy = field(default_factory=AccessPolicy)
    collect_directory: Path | None = None
    collect_max_bytes: int = 10**9
    limits: Limits = field(default_factory=Limits)


class ModelServer:
    """Its socket is listening, and its models are loaded."""

    def __init__(self, service: InferenceService, listener: socket.socket, options: ServerOptions):
        self.service = service
        self._listener = listener
        limits = options.limits
        config = uvicorn.Config(
            Application(service, options.access_policy),
            interface="asgi3",
            http=cast(type[LimitedProtocol], partial(LimitedProtocol, limits)),
            ws="none",
            lifespan="off",
            # A request's URL or headers may hold a secret, so neither is logged.
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            # LimitedProtocol closes an idle connection before this.
            timeout_keep_alive=int(limits.idle_timeout_seconds) + 1,
            timeout_graceful_shutdown=limits.drain_timeout_seconds,
        )
        self._server = uvicorn.Server(config)
        address, port = listener.getsockname()[:2]
        self.url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"

    def run(self) -> None:
        """Until `stop`, or on the main thread until SIGINT or SIGTERM, and then drain."""
        self._server.run([self._listener])

    def stop(self) -> None:
        self._server.should_exit = True


@contextmanager
def open_server(model_paths: Sequence[Path], options: ServerOptions) -> Iterator[ModelServer]:
    # It logs each malformed form, which the client is told about.
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
    limits = options.limits
    metrics = ServerMetrics()
    with ExitStack() as stack:
        listener = stack.enter_context(_bind_socket(options))
        stack.enter_context(limit_opencv_threads(1))
        registry = ModelRegistry(model_paths, options.session_options, metrics)
        collector = None
        if options.collect_directory:
            collector = stack.enter_context(
                open_collector(options.collect_directory, options.collect_max_bytes, metrics)
            )
        worker_count = max(model.session.worker_count for model in registry.models.values())
        scheduler = Scheduler(
            TaskRunner(limits.max_pixels).run_batch, worker_count, limits, metrics
        )
        stack.enter_context(scheduler.run_workers())

        stop_event = threading.Event()
        watcher = threading.Thread(target=registry.watch_files, args=[stop_event], daemon=True)
        watcher.start()
        stack.callback(watcher.join)
        stack.callback(stop_event.set)

        service = InferenceService(
            registry, scheduler, BodyReader(limits), limits, metrics, collector
        )
        listener.listen(limits.max_connections)
        yield ModelServer(service, listener, options)


@contextmanager
def _bind_socket(options: ServerOptions) -> Iterator[socket.socket]:
    """Before the models load, so that a port in use fails at once."""
    with ExitStack() as stack:
        try:
            family, kind, protocol, _, address = min(  # IPv4 first, for `localhost`.
                socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
            )
            options.access_policy.validate_address(str(address[0]))
            listener = stack.enter_context(socket.socket(family, kind, protocol))
            if os.name == "posix":  # On Windows it would let another program take the port.
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except (OSError, UnicodeError) as error:
            raise InvalidArgumentError(
                "port",
                f"cannot listen on `host` {options.host} and `port` {options.port}: "
                f"{getattr(error, 'strerror', error)}",
            ) from error
        yield listener
