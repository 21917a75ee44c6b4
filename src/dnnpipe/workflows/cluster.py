"""`cluster_pictures`: from unlabeled images to a directory for each cluster, ready to be named."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dnnpipe.data.failure import Failure
from dnnpipe.data.image.decode import ImageArray
from dnnpipe.errors import DatasetError, InvalidArgumentError
from dnnpipe.infer.backends.targets import BackendName
from dnnpipe.infer.cluster_result import Cluster, ClusterMember, ClusterResult
from dnnpipe.infer.clustering import MIN_CLUSTER_COUNT, cluster_features
from dnnpipe.infer.loader import SessionOptions, load_session
from dnnpipe.infer.pipeline import process_stream
from dnnpipe.infer.session import InferenceSession
from dnnpipe.infer.sinks.class_directories import create_file_copy
from dnnpipe.infer.sinks.directory import OutputDirectory
from dnnpipe.infer.sources import NamedImage, Sources, StreamItem, expand_sources
from dnnpipe.models.model_file import read_model_file
from dnnpipe.models.outputs import FEATURES, FloatArray
from dnnpipe.reporting.clusters import render_cluster_page
from dnnpipe.utils.arguments import parse_path
from dnnpipe.utils.files import PathLike
from dnnpipe.utils.logging import logger
from dnnpipe.utils.progress import track_progress
from dnnpipe.workflows.cluster_directory import PAGE_FILE, replace_clusters, write_index_files

MAX_IMAGE_COUNT = 200_000
MAX_CLUSTER_COUNT = 1000


class _CopiedImages(NamedTuple):
    """The distinct inputs, copied into `directory`. Row i of `features` belongs to member i."""

    directory: Path
    members: list[ClusterMember]
    features: FloatArray
    failures: list[Failure]


def cluster_pictures(
    model: PathLike,
    inputs: Sources,
    out: PathLike,
    *,
    clusters: int | None = None,
    backend: BackendName = None,
    target: BackendName = None,
    force: bool = False,
) -> ClusterResult:
    """Cluster unlabeled images by a model's features, and copy each cluster into a directory.

    The originals are only read, and nothing appears in `out` until all of it is ready.

    Args:
        model: The model file whose features are compared. Its classes do not matter.
        inputs: Up to 200,000 images, as for `Classifier.classify_many`, but no live stream.
        out: The output directory. It also gets `index.html` and `groups.json`.
        clusters: The number of clusters, from 2 to 1,000. By default, the number up to 24 that
            gives the best silhouette score is selected.
        backend: "opencv" (the default), "openvino", "cuda", "vkcom", or "auto" for the fastest.
        target: The device, such as "cpu" or "gpu". `list_backends` shows them all.
        force: Replace an earlier result in `out`, unless it has been modified since.

    Returns:
        The clusters, and the inputs that could not be read.

    Raises:
        InvalidArgumentError: `clusters` is out of range, `inputs` has too many images or a live
            stream, or `out` contains an input.
        DatasetError: There are fewer distinct, readable images than clusters.
        ModelFileError: The model file is missing, damaged or from a later release.
        BackendError: The backend is unavailable, or fails the model's self-check.
        OutputError: `out` is not empty and may not be replaced, or cannot be written.
        MissingExtraError: The `tools` extra is not installed.
    """
    if clusters is not None and not MIN_CLUSTER_COUNT <= clusters <= MAX_CLUSTER_COUNT:
        raise InvalidArgumentError(
            "clusters",
            f"expected `clusters` from {MIN_CLUSTER_COUNT} to {MAX_CLUSTER_COUNT}, got {clusters}",
        )
    root = parse_path(out, "out")
    with replace_clusters(root, force=force) as staging_directory:
        session = load_session(
            read_model_file(parse_path(model, "model")), SessionOptions(backend, target)
        )
        items = _expand_inputs(inputs, root)
        images = _copy_and_extract_features(session, items, staging_directory / "unsorted")
        groups = _find_clusters(images, clusters)
        _move_into_clusters(groups, images.directory, staging_directory)
        bit_depth = session.metadata.input.bit_depth
        page = render_cluster_page(root.resolve().name, groups, staging_directory, bit_depth)
        write_index_files(staging_directory, groups, page)
    return ClusterResult(root, root / PAGE_FILE, groups, images.failures)


def _expand_inputs(inputs: Sources, root: Path) -> Iterator[StreamItem]:
    """An input directory may contain `root`. The earlier result there is skipped."""
    real_root = root.resolve()
    items = expand_sources(inputs, exclude=OutputDirectory(root, "out").is_own_output)
    for item_count, item in enumerate(items, 1):
        if item_count > MAX_IMAGE_COUNT:
            raise InvalidArgumentError(
                "inputs", f"the limit is {MAX_IMAGE_COUNT:,} images; cluster a subset of them"
            )
        if isinstance(item, NamedImage):
            if item.frame and item.frame.is_live:
                raise InvalidArgumentError(
                    "inputs", f"{item.name} is a live stream; record it to a file first"
                )
            if Path(os.path.realpath(item.name)).is_relative_to(real_root):
                raise InvalidArgumentError(
                    "out", f"`out` {root} contains the input {item.name}; choose another directory"
                )
        yield item


def _copy_and_extract_features(
    session: InferenceSession, items: Iterator[StreamItem], directory: Path
) -> _CopiedImages:
    """Each image is copied as it is read, so that a video's frames need not stay in memory."""

    def extract_features(
        images: Sequence[NamedImage], batch: ImageArray, latency_mode: bool
    ) -> list[tuple[NamedImage, FloatArray]]:
        output = session.run(batch, [FEATURES], latency_mode=latency_mode)
        return list(zip(images, output.tensors[FEATURES], strict=True))

    output_directory = OutputDirectory(directory, "out")
    members: dict[str, ClusterMember] = {}
    feature_rows = []
    failures = []
    with closing(process_stream(session, items, extract_features, keep_content=True)) as results:
        for result in track_progress(results, None, "reading"):
            if isinstance(result, Failure):
                logger.warning(f"cannot read {result.source}: {result.error}")
                failures.append(result)
                continue
            image, features = result
            file_name = _copy_image(image, output_directory)
            if file_name not in members:  # Inputs with the same name and content are one image.
                members[file_name] = ClusterMember(file_name, image.name)
                feature_rows.append(features)
    return _CopiedImages(
        output_directory.root, list(members.values()), np.array(feature_rows), failures
    )


def _copy_image(image: NamedImage, directory: OutputDirectory) -> str:
    """Return the copy's file name. It has no leading dot, since training skips hidden files."""
    name, content = create_file_copy(image)
    visible_name = Path(name.lstrip(".") or "_")
    return directory.add_file(visible_name, content, image.mtime_ns).name


def _find_clusters(images: _CopiedImages, cluster_count: int | None) -> list[Cluster]:
    min_count = cluster_count or MIN_CLUSTER_COUNT
    if len(images.members) < min_count:
        message = f"{min_count} clusters need as many different images, got {len(images.members)}"
        if images.failures:
            message += f". {images.failures[0].source}: {images.failures[0].error}"
        raise DatasetError(message)

    partition = cluster_features(images.features, cluster_count)
    if len(partition) < min_count:
        logger.warning(
            f"this model gives the images only {len(partition)} distinct feature vector(s)"
        )
    digit_count = len(str(len(partition)))
    return [
        Cluster(f"group-{number:0{digit_count}}", [images.members[index] for index in indices])
        for number, indices in enumerate(partition, 1)
    ]


def _move_into_clusters(clusters: list[Cluster], source_directory: Path, root: Path) -> None:
    for cluster in clusters:
        (root / cluster.name).mkdir()
        for member in cluster.members:
            (source_directory / member.file).rename(root / cluster.name / member.file)
    source_directory.rmdir()
