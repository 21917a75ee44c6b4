"""The directory of Parquet files. Only the driver writes it, and each file appears whole."""

import json
import secrets
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from itertools import compress
from pathlib import Path

import pyarrow
from pyarrow import compute, parquet

from dnnpipe.data.failure import Failure
from dnnpipe.errors import OutputError, OutputExistsError, summarize_error
from dnnpipe.infer.drift import DriftMonitor
from dnnpipe.infer.postprocess import PredictOptions, resolve_ood_threshold
from dnnpipe.infer.prediction import Prediction
from dnnpipe.infer.ray.storage import InputFile
from dnnpipe.infer.ray.summary import RayResult
from dnnpipe.models.metadata import BaseMetadata
from dnnpipe.models.model_file import ModelFile
from dnnpipe.utils.files import write_files
from dnnpipe.utils.locking import lock_output_directory
from dnnpipe.utils.logging import logger
from dnnpipe.utils.manifest import hash_bytes

FAILURES_FILE = "failed.parquet"
_METADATA_KEY = b"dnnpipe"
# These weigh what a killed driver loses against the number of files.
_MAX_PART_SECONDS = 10
_MAX_PART_ROWS = 200_000

_CLASS_SCORE = pyarrow.struct(
    [("label", pyarrow.string()), ("index", pyarrow.int32()), ("score", pyarrow.float32())]
)
SCHEMA = pyarrow.schema(
    [
        ("source", pyarrow.string()),
        ("label", pyarrow.string()),
        ("score", pyarrow.float32()),
        ("top", pyarrow.list_(_CLASS_SCORE)),
        ("labels", pyarrow.list_(pyarrow.string())),
        ("backend", pyarrow.string()),
        ("target", pyarrow.string()),
        ("precision", pyarrow.string()),
        ("error", pyarrow.string()),
        ("stamp", pyarrow.string()),
    ]
)
# Only for a model that has the score: all parts of one job, of any release, share a schema.
_OOD_FIELDS = (pyarrow.field("ood", pyarrow.bool_()), pyarrow.field("ood_score", pyarrow.float32()))


def create_result_table(
    files: Sequence[InputFile], results: Iterable[Prediction | Failure], metadata: BaseMetadata
) -> pyarrow.Table:
    rows = []
    for file, result in zip(files, results, strict=True):
        row: dict[str, object] = {"source": file.source, "stamp": file.signature}
        if isinstance(result, Failure):
            row["error"] = result.error
        else:
            row.update(result.runtime._asdict(), label=result.label, score=result.score)
            row.update(top=[entry._asdict() for entry in result.top], labels=result.labels)
            row.update(ood=result.ood, ood_score=result.ood_score)
        rows.append(row)
    schema = SCHEMA if metadata.ood_threshold is None else pyarrow.schema([*SCHEMA, *_OOD_FIELDS])
    return pyarrow.Table.from_pylist(rows, schema)


def update_results(
    directory: Path,
    files: Iterable[InputFile],
    classify_files: Callable[
        [Sequence[InputFile]], AbstractContextManager[Iterable[pyarrow.Table]]
    ],
    *,
    model: ModelFile,
    options: PredictOptions,
    force: bool,
) -> RayResult:
    """Classify those of `files` that have no current row in `directory`, and add their rows."""
    files_by_source = {file.source: file for file in files}
    # All that decides a row. Any backend gives the same rows, to rounding, so it is left out.
    job = {
        "model": hash_bytes(model.data),
        "top_k": int(options.top_k),
        "min_score": float(options.min_score),
    }
    ood_threshold = resolve_ood_threshold(model.metadata, options.ood_threshold)
    if model.metadata.ood_threshold is not None:
        job["ood_threshold"] = str(ood_threshold)  # JSON has no infinity.
    drift_monitor = DriftMonitor(model.metadata, options)
    with lock_output_directory(directory):
        writer = _ResultWriter(directory, job)
        finished = writer.resume(files_by_source, force=force)
        if remaining := [file for file in files_by_source.values() if file.source not in finished]:
            # The writer is closed first, so that Ray's shutdown cannot lose the last rows.
            with classify_files(remaining) as tables, closing(writer):
                for table in tables:
                    writer.write(table)
                    if drift_monitor.is_enabled:
                        for is_rejected in table["ood"].drop_null().to_pylist():
                            drift_monitor.add(is_rejected=is_rejected)
    return RayResult(directory, writer.classified_count, len(finished), writer.failed_count)


class _ResultWriter:
    def __init__(self, directory: Path, job: Mapping[str, object]):
        self.classified_count = 0
        self.failed_count = 0
        self._directory = directory
        self._job = job
        self._pending_tables: list[pyarrow.Table] = []
        self._failure_tables: list[pyarrow.Table] = []
        self._last_flush_time = time.monotonic()

    def resume(self, files: Mapping[str, InputFile], *, force: bool) -> set[str]:
        """Remove the rows of those `files` that failed or have changed. Returns the finished."""
        finished: set[str] = set()
        changed_count = 0
        for path in self._remove_other_jobs(force=force):
            if path.name == FAILURES_FILE:
                self._keep_failures_except(files)
                continue
            columns = parquet.read_table(path, columns=["source", "stamp"]).to_pydict()
            is_current = [
                source not in files or files[source].signature == signature
                for source, signature in zip(columns["source"], columns["stamp"], strict=True)
            ]
            finished.update(compress(columns["source"], is_current))
            if not all(is_current):
                changed_count += is_current.count(False)
                self._write_table(path, parquet.read_table(path).filter(pyarrow.array(is_current)))
        if changed_count:
            logger.info(f"{changed_count} file(s) have changed, and are classified again")
        return finished & files.keys()

    def write(self, table: pyarrow.Table) -> None:
        is_classified = compute.is_null(table["error"])
        predictions = table.filter(is_classified)
        failures = table.filter(compute.invert(is_classified))
        if len(predictions):
            self._pending_tables.append(predictions)
        if len(failures):
            self._failure_tables.append(failures)
        self.classified_count += len(predictions)
        self.failed_count += len(failures)

        is_due = time.monotonic() - self._last_flush_time > _MAX_PART_SECONDS
        if is_due or sum(map(len, self._pending_tables)) >= _MAX_PART_ROWS:
            self._flush()

    def close(self) -> None:
        self._flush()
        self._write_failures()

    def _remove_other_jobs(self, *, force: bool) -> list[Path]:
        """Returns the files that remain."""
        jobs = {path: _read_job(path) for path in sorted(self._directory.glob("*.parquet"))}
        for path, job in jobs.items():
            if job is None:
                raise OutputError(f"dnnpipe did not write {path}; choose another `out`")
        other_paths = [path for path, job in jobs.items() if job != self._job]
        if other_paths and not force:
            raise OutputExistsError(
                self._directory,
                f"{self._directory} holds the results of another model or other options. "
                f"Choose another `out`, or replace them with `force=True`",
            )
        for path in other_paths:
            path.unlink()
        return [path for path, job in jobs.items() if job == self._job]

    def _keep_failures_except(self, files: Mapping[str, InputFile]) -> None:
        failures = parquet.read_table(self._directory / FAILURES_FILE)
        is_kept = [source not in files for source in failures["source"].to_pylist()]
        if any(is_kept):
            self._failure_tables.append(failures.filter(pyarrow.array(is_kept)))
        self._write_failures()

    def _flush(self) -> None:
        # Cleared first: a Ctrl-C in here may lose these rows, but must not write them twice.
        tables = self._pending_tables
        self._pending_tables = []
        self._last_flush_time = time.monotonic()
        if tables:
            path = self._directory / f"part-{secrets.token_hex(8)}.parquet"
            self._write_table(path, pyarrow.concat_tables(tables))

    def _write_failures(self) -> None:
        path = self._directory / FAILURES_FILE
        if self._failure_tables:
            self._write_table(path, pyarrow.concat_tables(self._failure_tables))
        else:
            path.unlink(missing_ok=True)

    def _write_table(self, path: Path, table: pyarrow.Table) -> None:
        buffer = pyarrow.BufferOutputStream()
        metadata = {_METADATA_KEY: json.dumps(self._job)}
        parquet.write_table(table.replace_schema_metadata(metadata), buffer)
        write_files({path: buffer.getvalue().to_pybytes()})


def _read_job(path: Path) -> object:
    try:
        return json.loads((parquet.read_schema(path).metadata or {}).get(_METADATA_KEY, "null"))
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise OutputError(f"cannot read {path}: {summarize_error(error)} Remove it") from error
