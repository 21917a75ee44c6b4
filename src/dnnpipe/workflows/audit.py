"""`audit`: checking a dataset, and writing the page on which to correct it."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from dnnpipe.auditing.collected import RankedCollection, rank_collection
from dnnpipe.auditing.result import AuditResult
from dnnpipe.data.collection import is_collection
from dnnpipe.data.image.depth import BitDepth
from dnnpipe.data.python_datasets.resolve import DatasetLike, resolve_dataset_path
from dnnpipe.data.sample import Splits
from dnnpipe.errors import InvalidArgumentError, explain_missing_extra
from dnnpipe.reporting.review import render_review_page
from dnnpipe.runs.split_record import get_dataset_path, open_splits
from dnnpipe.utils.arguments import parse_path
from dnnpipe.utils.files import PathLike
from dnnpipe.workflows.outputs import HTML_SUFFIXES, OutputFile


def audit(
    data: DatasetLike,
    *,
    collected: PathLike | None = None,
    report: PathLike | None = None,
    force: bool = False,
    columns: Mapping[str, str] | None = None,
    weights: PathLike | None = None,
    device: str | None = None,
) -> AuditResult:
    """Rank likely wrong labels, duplicates, leaks, outliers and bad images. No file is changed.

    Args:
        data: A dataset, a DataFrame, a torch `Dataset`, or a run directory for its splits. It may
            also be a directory that `serve --collect` filled, to label only those images.
        collected: Such a directory, whose images are to be labeled and added to `data`.
        report: An .html file to write, on which to review each image and download a label table.
        force: Replace `report` if it exists.
        columns: For a label table, the column name for each role, such as `{"label": "breed"}`.
        weights: A local copy of the feature extractor's weights, in place of a download.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. The default is the fastest one available.

    Returns:
        The issues. Its attributes are the keys of `dnnpipe audit --format json`.

    Raises:
        InvalidArgumentError: An argument is invalid.
        DatasetError: `data` or `collected` cannot be read.
        ModelFileError: The feature extractor's weights cannot be downloaded or loaded.
        OutputError: `report` exists and `force` is false, or it cannot be written.
        MissingExtraError: The `train` extra is not installed.
    """
    report_file = OutputFile(report, "report", HTML_SUFFIXES, force=force) if report else None
    weights_path = None if weights is None else parse_path(weights, "weights")
    collection_path = None if collected is None else parse_path(collected, "collected")
    data_path = resolve_dataset_path(data, columns)
    splits: Splits = {}
    if not is_collection(data_path):
        splits = open_splits(data_path, columns=columns)
    elif collection_path is None:
        collection_path = data_path
    else:
        raise InvalidArgumentError(
            "data", f"with `collected`, expected `data` to be labeled; {data_path} is not"
        )

    collection = RankedCollection([], [], [], [])
    if collection_path:
        labeled_samples = [sample for samples in splits.values() for sample in samples]
        collection = rank_collection(collection_path, labeled_samples)
    result, bit_depth = AuditResult([], 0, []), None
    if splits:
        result, bit_depth = _audit_splits(splits, weights_path, device)
    result = AuditResult(
        collection.issues + result.issues,
        len(collection.samples) + result.count,
        collection.failures + result.failures,
    )
    if report_file:
        dataset_path = get_dataset_path(data_path)
        report_file.write(
            lambda: render_review_page(dataset_path, result, splits, collection, bit_depth)
        )
    return result


def _audit_splits(
    splits: Splits, weights: Path | None, device: str | None
) -> tuple[AuditResult, BitDepth | None]:
    with explain_missing_extra():  # Collected images alone need no torch.
        from dnnpipe.auditing.checks import find_issues
        from dnnpipe.auditing.extractor import FeatureExtractor, create_resize_config
        from dnnpipe.auditing.scan import ListedSample, scan_dataset
        from dnnpipe.train.device import resolve_device
        from dnnpipe.train.statistics import measure_dataset, resolve_bit_depth

    entries = [ListedSample(sample, split) for split in splits for sample in splits[split]]
    samples = [entry.sample for entry in entries]
    statistics = measure_dataset(samples)
    bit_depth = resolve_bit_depth(samples) if statistics.has_16_bit_images else None
    resize_config = create_resize_config(statistics, bit_depth)
    with closing(
        FeatureExtractor(resize_config, weights, resolve_device(device, None))
    ) as extractor:
        dataset = scan_dataset(entries, extractor)
    return AuditResult(find_issues(dataset), len(dataset.samples), dataset.failures), bit_depth
