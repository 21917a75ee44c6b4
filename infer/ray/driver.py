"""Splitting the files into shards, and collecting the workers' results."""

import logging
import math
import pickle
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import pyarrow

from dnnpipe.errors import BackendError, summarize_error
from dnnpipe.infer.loader import SessionOptions
from dnnpipe.infer.postprocess import PredictOptions
from dnnpipe.infer.ray.connection import connect_to_ray
from dnnpipe.infer.ray.storage import InputFile
from dnnpipe.models.model_file import ModelFile
from dnnpipe.utils.logging import logger
from dnnpipe.utils.progress import track_progress

WORKER_ERROR_COLUMN = "worker_error"
"""The one column of a worker's result when it cannot run the model."""

# A worker's threads share one process, and on OpenVINO one copy of the model.
_MAX_THREADS_PER_WORKER = 8
_MAX_SHARD_SIZE = 512
_SHARDS_PER_WORKER = 8
_MIN_CORE_UTILIZATION = 0.9


@contextmanager
def classify_on_cluster(
    files: Sequence[InputFile],
    *,
    address: str,
    model: ModelFile,
    session_options: SessionOptions,
    predict_options: PredictOptions,
) -> Iterator[Iterator[pyarrow.Table]]:
    """Connect, and provide each shard's table. The thread limit is for all workers together."""
    with connect_to_ray(address, session_options.threads) as ray:
        try:
            yield _map_shards(ray, files, model, session_options, predict_options)
        except ray.exceptions.RayError as error:
            cause = summarize_error(getattr(error, "cause", None) or error)
            raise BackendError(
                f"on a Ray worker: {cause}. The finished results are kept for a rerun"
            ) from error


def _map_shards(
    ray: Any,
    files: Sequence[InputFile],
    model: ModelFile,
    session_options: SessionOptions,
    predict_options: PredictOptions,
) -> Iterator[pyarrow.Table]:
    """Ray Data gives each shard's table once, and sends a dead worker's shards to another."""
    from ray import data

    from dnnpipe.infer.ray.worker import Worker

    uses_gpu = session_options.candidates[0].backend == "cuda"
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    worker_count, thread_count = plan_workers(nodes, session_options.threads, uses_gpu=uses_gpu)
    shard_size = min(math.ceil(len(files) / worker_count / _SHARDS_PER_WORKER), _MAX_SHARD_SIZE)
    shards = [
        {"shard": pickle.dumps(files[start : start + shard_size])}
        for start in range(0, len(files), shard_size)
    ]
    worker_count = min(worker_count, len(shards))
    logger.info(
        f"classifying {len(files)} image(s) on {worker_count} worker(s) of {thread_count} core(s)"
    )

    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    dataset = data.from_items(shards, override_num_blocks=len(shards))
    dataset.context.enable_progress_bars = False
    results = dataset.map_batches(
        Worker,
        batch_size=1,  # A row is a whole shard. Ray requires a size where a GPU is requested.
        batch_format="pyarrow",
        fn_constructor_args=(
            [ray.put(model)],
            replace(session_options, threads=thread_count),
            predict_options,
            ray.get_runtime_context().get_node_id(),
        ),
        # From one, so that it starts on whatever part of a shared cluster is free.
        compute=data.ActorPoolStrategy(
            min_size=1, max_size=worker_count, initial_size=worker_count
        ),
        num_cpus=thread_count,
        num_gpus=int(uses_gpu),
    )
    tables: Iterable[pyarrow.Table] = results.iter_batches(batch_size=None, batch_format="pyarrow")
    for table in track_progress(tables, len(shards), "classifying"):
        if WORKER_ERROR_COLUMN in table.column_names:
            raise BackendError(f"on a Ray worker: {table[WORKER_ERROR_COLUMN][0]}")
        yield table


def plan_workers(
    nodes: list[dict[str, float]], max_total_threads: int | None, *, uses_gpu: bool
) -> tuple[int, int]:
    """The worker count and the threads of each, given each node's Ray resources.

    It is the fewest workers, and so copies of the model, that leave few cores and no GPU idle.
    """
    capacities = [
        (int(node.get("CPU", 0)), int(node.get("GPU", 0)) if uses_gpu else 1) for node in nodes
    ]
    capacities = [(cpus, devices) for cpus, devices in capacities if cpus and devices]
    if not capacities:
        raise BackendError(f"no node of the Ray cluster has {'a GPU' if uses_gpu else 'a CPU'}")

    def count_workers(thread_count: int) -> int:
        count = sum(
            min(cpus // thread_count, devices if uses_gpu else cpus) for cpus, devices in capacities
        )
        return min(count, max_total_threads // thread_count) if max_total_threads else count

    cores_per_device = max(max(cpus // devices for cpus, devices in capacities), 1)
    max_threads = min(cores_per_device, _MAX_THREADS_PER_WORKER, max_total_threads or math.inf)
    worker_counts = {threads: count_workers(threads) for threads in range(1, int(max_threads) + 1)}
    if uses_gpu:
        options = [threads for threads, count in worker_counts.items() if count == worker_counts[1]]
    else:
        used_cores = {threads: threads * count for threads, count in worker_counts.items()}
        min_cores = _MIN_CORE_UTILIZATION * max(used_cores.values())
        options = [threads for threads, cores in used_cores.items() if cores >= min_cores]
    return worker_counts[max(options)], max(options)
