"""Joining a Ray cluster, or starting a local one that reaches nothing beyond this machine."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from dnnpipe.errors import BackendError, InvalidArgumentError, summarize_error
from dnnpipe.utils.parallel import get_core_count

LOCAL = "local"
_RAY_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}


@contextmanager
def connect_to_ray(address: str, threads: int | None) -> Iterator[Any]:
    """The `ray` module, connected. A connection that the caller has made is used, and left open."""
    if address.startswith("ray://"):
        raise InvalidArgumentError(
            "address",
            "Ray Data does not work through Ray Client; run this on a machine of the cluster, "
            "with `address` set to auto or HOST:PORT",
        )
    with ExitStack() as stack:
        # Ray's name for it misleads: on any system, 0 binds a new cluster to loopback.
        loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"} if address == LOCAL else {}
        stack.enter_context(patch.dict(os.environ, _RAY_ENVIRONMENT | loopback))
        import ray

        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            try:
                _start_ray(ray, address, threads)
            except (ConnectionError, RuntimeError, ValueError) as error:
                raise BackendError(
                    f"cannot reach Ray at {address}: {summarize_error(error)}"
                ) from error
        yield ray


def _start_ray(ray: Any, address: str, threads: int | None) -> None:
    options = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address != LOCAL:
        ray.init(address, **options)
        return
    with (
        # That process asks the clouds' metadata addresses where it is, even with the dashboard and
        # usage reports both off. Nothing here needs it.
        patch("ray._private.node.Node.start_api_server"),
        patch("ray._private.node.Node.webui_url", ""),
        # In case Ray read the environment variable before it was set.
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
    ):
        ray.init(
            LOCAL,
            num_cpus=min(threads or get_core_count(), get_core_count()),
            include_dashboard=False,
            **options,
        )
