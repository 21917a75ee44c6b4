"""The models that are served, and swapping in the file that replaces one."""

import gc
import threading
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path

from dnnpipe.errors import DnnpipeError, InvalidArgumentError, summarize_error
from dnnpipe.infer.cam import Explainer, UnexplainableModelError
from dnnpipe.infer.drift import DriftMonitor
from dnnpipe.infer.loader import SessionOptions, load_session
from dnnpipe.infer.postprocess import Explain, PredictOptions
from dnnpipe.infer.predictor import Predictor
from dnnpipe.infer.sources import NamedImage
from dnnpipe.models.model_file import read_model_file
from dnnpipe.serve.metrics import ServerMetrics
from dnnpipe.serve.responses import HttpError
from dnnpipe.utils.logging import logger
from dnnpipe.utils.manifest import hash_bytes

DIGEST_HEADER = "X-Model-SHA256"
_POLL_SECONDS = 0.25

_FileSignature = tuple[int, ...] | None


class ServedModel:
    """One version of a model file, whose engines are loaded and have passed their self-check.

    A request keeps the version that it started with, even if another is swapped in meanwhile.

    Attributes:
        explain: None if the model has no heat maps, for which `explain_error` is the reason.
    """

    def __init__(self, path: Path, options: SessionOptions):
        model_file = read_model_file(path)
        self.name = path.stem
        self.digest = hash_bytes(model_file.data)
        self.metadata = model_file.metadata
        self.session = load_session(model_file, options)
        self.drift_monitor = DriftMonitor(self.metadata, PredictOptions())
        self.explain: Explain | None = None
        self.explain_error = ""
        try:
            explain = Explainer(model_file).compute_activation_maps
            self._run_blank_images(1, PredictOptions(explain=explain))
            self.explain = explain
        except UnexplainableModelError as error:
            self.explain_error = error.reason
        except DnnpipeError as error:
            logger.warning(f"{self.name} has no heat maps: {error}")
            self.explain_error = "OpenCV cannot run its head"
        self._load_engines()

    def _load_engines(self) -> None:
        """Otherwise the first requests would wait for them, and for their self-checks."""
        session = self.session
        for batch_size in dict.fromkeys([session.batch_policy.batch_size, 1]):
            list(session.map_jobs(self._run_blank_images, [batch_size] * 2 * session.worker_count))
        self._run_blank_images(1, latency_mode=True)

    def _run_blank_images(
        self, count: int, options: PredictOptions | None = None, *, latency_mode: bool = False
    ) -> None:
        batch = self.session.backend.create_blank_batch(count)
        images = [NamedImage("", pixels) for pixels in batch]
        Predictor(self.session, options).predict_batch(images, batch, latency_mode)


class ModelRegistry:
    """The current version of each model, by the name of its file without the suffix."""

    def __init__(self, paths: Sequence[Path], options: SessionOptions, metrics: ServerMetrics):
        self._paths: dict[str, Path] = {}
        for path in paths:
            if path.stem in self._paths:
                raise InvalidArgumentError(
                    "models",
                    f"{self._paths[path.stem]} and {path} would both be served as '{path.stem}'; "
                    f"rename one",
                )
            self._paths[path.stem] = path
        self._options = options
        self._metrics = metrics
        self._tried_signatures = {name: _read_signature(path) for name, path in self._paths.items()}
        self._polled_signatures = dict(self._tried_signatures)
        self.models = {name: ServedModel(path, options) for name, path in self._paths.items()}

    def get_model(self, name: str | None) -> ServedModel:
        """`name` may be None if there is only one model."""
        if name is None and len(self.models) == 1:
            [name] = self.models
        if name in self.models:
            return self.models[name]
        names = ", ".join(self.models)
        if name is None:
            raise HttpError(HTTPStatus.BAD_REQUEST, f"add ?model=NAME, with one of: {names}")
        raise HttpError(HTTPStatus.NOT_FOUND, f"there is no model '{name}'; expected: {names}")

    def watch_files(self, stop_event: threading.Event) -> None:
        while not stop_event.wait(_POLL_SECONDS):
            self.poll_files()

    def poll_files(self) -> None:
        """Swap in each changed file, once it is the same as at the previous call."""
        for name, path in self._paths.items():
            signature = _read_signature(path)
            is_stable = signature == self._polled_signatures[name]
            self._polled_signatures[name] = signature
            if is_stable and signature != self._tried_signatures[name]:
                self._tried_signatures[name] = signature
                self._swap_model(name, path)
                gc.collect()  # The graph of a model's head has reference cycles.

    def _swap_model(self, name: str, path: Path) -> None:
        try:
            model = ServedModel(path, self._options)
        except Exception as error:  # Whatever the new file causes, the old model goes on.
            cause = error if isinstance(error, DnnpipeError) else summarize_error(error)
            logger.error(f"refused the new file of '{name}', and kept the old model: {cause}")
            self._metrics.swaps.labels(name, "refused").inc()
            return
        if model.metadata.labels != self.models[name].metadata.labels:
            logger.warning(f"the classes of '{name}' have changed, and so have their indices")
        self.models[name] = model
        self._metrics.swaps.labels(name, "loaded").inc()
        logger.info(f"swapped in the new {path}, on {model.session.runtime}")


def _read_signature(path: Path) -> _FileSignature:
    """A copy may keep the old size and modification time, but not the inode's change time."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
