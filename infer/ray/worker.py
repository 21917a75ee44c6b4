"""The actor that runs on each of the cluster's workers."""

import pickle
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import pyarrow
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from dnnpipe.errors import DnnpipeError
from dnnpipe.infer.loader import SessionOptions, load_session
from dnnpipe.infer.postprocess import PredictOptions
from dnnpipe.infer.predictor import Predictor
from dnnpipe.infer.ray.driver import WORKER_ERROR_COLUMN
from dnnpipe.infer.ray.results import create_result_table
from dnnpipe.infer.ray.storage import InputFile, read_input_file
from dnnpipe.infer.sources import NamedImage, StreamItem
from dnnpipe.utils.files import get_file_signature
from dnnpipe.utils.parallel import map_in_order

# Reading mostly waits for the network.
_READER_THREAD_COUNT = 4

_read_remotely: Any = ray.remote(num_cpus=0)(read_input_file)


class Worker:
    """Classifies shards.

    Args:
        model_references: One reference to the `ModelFile`, in a list so that Ray passes it as is.
        session_options: With the thread count of this worker.
        predict_options: What each row holds.
        driver_node_id: The node on which the files were listed.
    """

    def __init__(
        self,
        model_references: list[Any],
        session_options: SessionOptions,
        predict_options: PredictOptions,
        driver_node_id: str,
    ):
        [self._model_reference] = model_references
        self._session_options = session_options
        self._predict_options = predict_options
        self._driver_node_id = driver_node_id

    def __call__(self, batch: pyarrow.Table) -> pyarrow.Table:
        files = [file for shard in batch["shard"].to_pylist() for file in pickle.loads(shard)]
        try:
            results = list(self._predictor.predict_stream(self._iterate_images(files)))
        except DnnpipeError as error:  # If it were raised, Ray would wrap it in a traceback.
            return pyarrow.table({WORKER_ERROR_COLUMN: [str(error)]})
        return create_result_table(files, results, self._predictor.session.metadata)

    @cached_property
    def _predictor(self) -> Predictor:
        """Not created in __init__, whose error would reach the user only as a worker's death."""
        session = load_session(ray.get(self._model_reference), self._session_options)
        return Predictor(session, self._predict_options)

    def _iterate_images(self, files: list[InputFile]) -> Iterator[StreamItem]:
        if all(map(_is_on_this_machine, files)):
            return (NamedImage(file.source, file.path) for file in files)
        return map_in_order(self._fetch_image, files, _READER_THREAD_COUNT)

    def _fetch_image(self, file: InputFile) -> StreamItem:
        if file.uri or _is_on_this_machine(file):
            return read_input_file(file)
        on_driver_node = NodeAffinitySchedulingStrategy(self._driver_node_id, soft=False)
        task = _read_remotely.options(scheduling_strategy=on_driver_node).remote(file)
        item: StreamItem = ray.get(task)
        return item


def _is_on_this_machine(file: InputFile) -> bool:
    """Whether this machine has the same version of the file as the driver's."""
    return not file.uri and get_file_signature(file.path) == file.signature
