"""The record of how a run split its dataset, and opening those splits again."""

import json
from pathlib import Path

from pydantic import BaseModel

from dnnpipe.data.dataset import open_dataset
from dnnpipe.data.readers.roles import NO_COLUMN, ColumnNames, validate_column_names
from dnnpipe.data.sample import Split, Splits
from dnnpipe.errors import DatasetError, DnnpipeError, RunDirectoryError, summarize_error
from dnnpipe.runs.layout import SPLIT_FILE, STATE_FILE, WEIGHTS_FILE
from dnnpipe.utils.logging import COLUMNS_TOPIC, logger, suppress_logs
from dnnpipe.utils.manifest import hash_bytes

DIGEST_LENGTH = 16
"""The number of hexadecimal digits in each digest that a run stores."""

SplitNames = dict[Split, list[str]]
"""The names of the samples in each split."""


def is_run_directory(directory: Path) -> bool:
    """Whether training has saved a run in `directory`: its splits, and a checkpoint."""
    if not (directory / SPLIT_FILE).is_file():
        return False
    return any((directory / name).exists() for name in (WEIGHTS_FILE, STATE_FILE))


def get_dataset_path(data: Path) -> Path:
    """The absolute path of the dataset `data` or, if it is a run directory, of its dataset."""
    return SplitRecord.read(data).data if is_run_directory(data) else data.resolve()


class SplitRecord(BaseModel):
    """SPLIT_FILE.

    Attributes:
        data: The path of the dataset.
        splits: The names of the samples in each split.
        learnt: The content digest of each file that this run, its `init` run or its `teacher` was
            trained on.
        trained_validation_digests: Those of the validation split, if a few-shot run was fitted to
            it too.
        earlier_splits: The split digests of its `init` and `teacher` runs, whose training images
            `learnt` includes.
        columns: The table columns that the user named.
    """

    data: Path
    splits: SplitNames
    learnt: list[str] = []
    trained_validation_digests: list[str] = []
    earlier_splits: list[str] = []
    columns: dict[str, str] = {}

    @classmethod
    def read(cls, run: Path) -> "SplitRecord":
        path = run / SPLIT_FILE
        try:
            return cls.model_validate(json.loads(path.read_bytes()))
        except (OSError, ValueError) as error:
            raise RunDirectoryError(f"{path} is damaged: {summarize_error(error)}") from error

    def serialize(self) -> bytes:
        # Unlike pydantic, `json` keeps file names that are not UTF-8.
        return json.dumps(vars(self) | {"data": str(self.data)}, indent=1).encode()

    def digest(self) -> str:
        return hash_split_names(self.splits)


def hash_split_names(split_names: SplitNames) -> str:
    """A digest that is the same for every run that was trained and tested on the same images."""
    text = json.dumps(split_names, sort_keys=True)
    return hash_bytes(text.encode())[:DIGEST_LENGTH]


def open_splits(
    data: Path, *, multi_label: bool = False, columns: ColumnNames | None = None
) -> Splits:
    """Open a dataset as `open_dataset` does or, given a run directory, the splits that it used."""
    if not is_run_directory(data):
        return open_dataset(data, multi_label=multi_label, columns=columns)
    validate_column_names(columns or {})
    splits = {split: samples for split, samples in _open_run_splits(data).items() if samples}
    if not splits:
        raise DatasetError(f"none of the images of the run {data} is still in its dataset")
    return splits


def _open_run_splits(run: Path) -> Splits:
    record = SplitRecord.read(run)
    if not record.data.exists() or is_run_directory(record.data):
        raise DatasetError(
            f"the dataset of {run} is no longer at {record.data}; "
            f'put its new path under "data" in {run / SPLIT_FILE}'
        )
    dataset = _open_recorded_dataset(record)
    samples = [sample for samples in dataset.values() for sample in samples]
    # A table's absolute paths are the names if training opened that table by a relative path.
    samples_by_name = {s.source.as_posix(): s for s in samples if isinstance(s.source, Path)}
    samples_by_name |= {sample.name: sample for sample in samples}
    splits = {
        split: [
            samples_by_name[name]._replace(name=name) for name in names if name in samples_by_name
        ]
        for split, names in record.splits.items()
    }
    if missing_count := sum(map(len, record.splits.values())) - sum(map(len, splits.values())):
        logger.warning(
            f"{missing_count} image(s) of {run} are no longer in {record.data}, and are left out"
        )
    if record.trained_validation_digests:  # Nothing may be evaluated on them.
        splits["train"] += splits.pop("validation")
    return splits


def _open_recorded_dataset(record: SplitRecord) -> Splits:
    with suppress_logs(COLUMNS_TOPIC):
        try:
            return open_dataset(record.data, columns=record.columns)
        except DnnpipeError as error:
            # Releases up to 0.3.1 ignored ambiguous columns, and the run has its own splits.
            try:
                return open_dataset(record.data, columns={"split": NO_COLUMN, "group": NO_COLUMN})
            except DnnpipeError:
                raise error from None
