"""Distributed batch inference on a Ray cluster."""

import os
from collections.abc import Iterable
from functools import partial
from importlib.util import find_spec
from typing import Any

from dnnpipe.api.model_loading import open_model
from dnnpipe.errors import InvalidArgumentError, MissingExtraError, explain_missing_extra
from dnnpipe.infer.backends.targets import BackendName
from dnnpipe.infer.loader import Precision, SessionOptions
from dnnpipe.infer.postprocess import OodThreshold, PredictOptions
from dnnpipe.infer.ray.summary import RayResult
from dnnpipe.utils.arguments import parse_path
from dnnpipe.utils.files import PathLike


@explain_missing_extra()
def classify_on_ray(
    model: PathLike,
    inputs: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    address: str = "local",
    backend: BackendName = None,
    target: BackendName = None,
    precision: Precision = "auto",
    top_k: int = 1,
    min_score: float = 0,
    ood_threshold: OodThreshold = None,
    threads: int | None = None,
    force: bool = False,
    **preprocessing: Any,
) -> RayResult:
    """Classify many files on a Ray cluster, and write the predictions as Parquet files.

    A second call with the same `out` skips the files that are already classified.

    Args:
        model: The model file, or an external ONNX classifier.
        inputs: Image files, directories, globs or object storage URIs.
        out: The directory for the Parquet files, on this machine.
        address: "local" starts Ray on this machine. "auto" or "HOST:PORT" joins a cluster.
        backend: As for `Classifier`.
        target: As for `Classifier`.
        precision: As for `Classifier`.
        top_k: The number of classes in each row.
        min_score: The confidence threshold, below which the label is "unsure".
        ood_threshold: As for `Classifier.classify`.
        threads: The maximum number of cores, for all workers together.
        force: Replace results in `out` that come from another model or other options.
        **preprocessing: As for `Classifier`.

    Returns:
        The numbers of classified, skipped and unreadable files.

    Raises:
        MissingExtraError: Ray is not installed.
        OutputExistsError: `out` holds other results, and `force` is false.
        BackendError: The cluster cannot be reached, or a worker cannot run the model.
    """
    if find_spec("ray") is None:  # Importing it must wait until its usage reports are off.
        raise MissingExtraError("ray")
    from dnnpipe.infer.ray.driver import classify_on_cluster
    from dnnpipe.infer.ray.results import update_results
    from dnnpipe.infer.ray.storage import list_input_files

    session_options = SessionOptions(backend, target, precision, threads)
    predict_options = PredictOptions(top_k, min_score, ood_threshold=ood_threshold)
    if "://" in os.fspath(out):
        raise InvalidArgumentError(
            "out", "expected `out` to name a directory on this machine, got a URI"
        )
    model_file, _ = open_model(
        parse_path(model, "model"), session_options.candidates[0], preprocessing
    )
    sources = [inputs] if isinstance(inputs, (str, os.PathLike)) else inputs
    files = [file for source in sources for file in list_input_files(source)]
    classify_files = partial(
        classify_on_cluster,
        address=address,
        model=model_file,
        session_options=session_options,
        predict_options=predict_options,
    )
    return update_results(
        parse_path(out, "out"),
        files,
        classify_files,
        model=model_file,
        options=predict_options,
        force=force,
    )
