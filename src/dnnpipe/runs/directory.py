"""Reading and writing a run directory, in an order that is safe to kill at any point.

1. A command writes its options to REQUEST_FILE. While that file exists, the directory is *pending*:
   its other files belong to an earlier run or are half replaced, and resuming starts from epoch 1.
2. Each save replaces the manifest, the history, the setup files if they changed, the weights, the
   plots and the report, and last STATE_FILE. Resuming trusts only STATE_FILE, so any file that is
   ahead of it is written again.
3. The save removes the optional files that it did not write, and then REQUEST_FILE.

An earlier run therefore stays complete until the run that replaces it has an epoch to save.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dnnpipe.errors import OutputExistsError, RunDirectoryError, summarize_error
from dnnpipe.runs import layout
from dnnpipe.runs.history import TrainingResult
from dnnpipe.runs.schema import (
    FORMAT_VERSION,
    FormatVersion,
    OptionGrid,
    RunRequest,
    RunSettings,
    serialize_recipe,
)
from dnnpipe.runs.split_record import SplitRecord
from dnnpipe.runs.unlisted_files import find_unlisted_run_files
from dnnpipe.utils.documents import Document, parse_versioned_document
from dnnpipe.utils.files import write_files
from dnnpipe.utils.locking import remove_abandoned_files
from dnnpipe.utils.logging import escape_unprintable
from dnnpipe.utils.manifest import Manifest


@dataclass(frozen=True)
class RunSetup:
    """What a command writes only with its first save. A resumed run keeps its settings."""

    split_record: SplitRecord
    settings: RunSettings[Any] | None = None


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @property
    def is_pending(self) -> bool:
        return (self.path / layout.REQUEST_FILE).is_file()

    @property
    def has_state(self) -> bool:
        """Whether the run was stopped, and can resume after its last saved epoch."""
        return (self.path / layout.STATE_FILE).is_file()

    @property
    def is_occupied(self) -> bool:
        """Whether a new run would replace a file here, whoever wrote it."""
        has_reserved_name = any((self.path / name).exists() for name in layout.RUN_FILES)
        return has_reserved_name or bool(self._list_trials())

    def get_trial(self, number: int) -> "RunDirectory":
        return RunDirectory(self.path / layout.TRIALS_DIRECTORY / str(number))

    def would_replace(self, other_run: Path) -> bool:
        """Whether the absolute path `other_run` is this directory or one of its trials."""
        path = self.path.resolve()
        return other_run == path or other_run.parent == path / layout.TRIALS_DIRECTORY

    def validate_unoccupied(self) -> None:
        if not self.is_occupied:
            return
        if not (self.path / layout.WEIGHTS_FILE).exists():
            # If the files are the user's, `force=True` would not help.
            self.validate_replaceable()
        advice = "Choose"
        if self.has_state or self.is_pending:
            advice = "Finish it with `resume=True`, choose"
        raise OutputExistsError(
            self.path,
            f"{self.path} already holds a run. {advice} another `out`, "
            f"or replace it with `force=True`",
        )

    def validate_replaceable(self) -> None:
        """Raise `UserFileError` if a file of the user's has a name that a run uses."""
        self._read_manifest().validate_replaceable(layout.RUN_FILES)

    def read_request(self) -> RunRequest:
        return self._read_document(layout.REQUEST_FILE, RunRequest)

    def read_settings(self, schema: type[Document]) -> Document | None:
        """None if there are none, or for format version 1, which has too few to resume from."""
        if not (self.path / layout.SETTINGS_FILE).is_file():
            return None
        if self._read_document(layout.SETTINGS_FILE, FormatVersion).format_version == 1:
            return None
        return self._read_document(layout.SETTINGS_FILE, schema)

    def read_history(self) -> TrainingResult:
        path = self.path / layout.HISTORY_FILE
        try:
            return TrainingResult(path=self.path, **json.loads(path.read_bytes()))
        except (OSError, TypeError, ValueError) as error:
            raise RunDirectoryError(f"cannot read {path}: {summarize_error(error)}") from error

    def read_curves(self) -> bytes:
        return (self.path / layout.CURVES_FILE).read_bytes()

    def write_request(self, data: Path, option_grid: OptionGrid) -> None:
        """Mark the directory as pending."""
        self.validate_replaceable()
        request = RunRequest(data=format_data_path(data), asked=option_grid)
        text = json.dumps(request.model_dump(), indent=1)
        write_files({self.path / layout.REQUEST_FILE: text.encode()})

    def remove_request(self) -> None:
        (self.path / layout.REQUEST_FILE).unlink(missing_ok=True)

    def adopt_split_file(self) -> None:
        """Allow a save to replace SPLIT_FILE after the edit of its path that the docs describe."""
        self._read_manifest().adopt_file(layout.SPLIT_FILE)

    def save(
        self,
        result: TrainingResult,
        weights: bytes,
        *,
        setup: RunSetup | None = None,
        curves: bytes | None = None,
        report: bytes | None = None,
        state: bytes | None = None,
    ) -> None:
        """Write a run: with `state` if it can be resumed, and without once it has finished."""
        files: dict[str, bytes | None] = {}
        if setup:
            self.remove_trials()
            if setup.settings:
                files |= _serialize_settings(setup.settings)
            files[layout.SPLIT_FILE] = setup.split_record.serialize()
        files[layout.WEIGHTS_FILE] = weights
        files[layout.CURVES_FILE] = curves
        files[layout.REPORT_FILE] = report
        files[layout.STATE_FILE] = state
        self._commit(result, files)

    def save_sweep(
        self, result: TrainingResult, settings: RunSettings[Any], *, report: bytes, plot: bytes
    ) -> None:
        """Copy the best trial, which is the first of `result.trials`, to this directory."""
        trial_path = self.get_trial(result.trials[0].number).path
        files = {
            layout.WEIGHTS_FILE: (trial_path / layout.WEIGHTS_FILE).read_bytes(),
            **_serialize_settings(settings),
            layout.SPLIT_FILE: (trial_path / layout.SPLIT_FILE).read_bytes(),
            layout.CURVES_FILE: (trial_path / layout.CURVES_FILE).read_bytes(),
            layout.REPORT_FILE: report,
            layout.SWEEP_FILE: plot,
        }
        self.remove_trials(keep_count=len(result.trials))
        self._commit(result, files)

    def remove_trials(self, keep_count: int = 0) -> None:
        """Remove the trials after the first `keep_count`, but no file that the user put there."""
        for trial in self._list_trials():
            if not 1 <= int(trial.path.name) <= keep_count:
                trial._remove_run()
                for directory in (trial.path, trial.path.parent):
                    with suppress(OSError):  # It is not empty.
                        directory.rmdir()

    def _remove_run(self) -> None:
        (self.path / layout.REQUEST_FILE).touch()  # A half-removed run must not look complete.
        remove_abandoned_files(self.path)
        self._read_manifest().remove_files(reversed(layout.RUN_FILES))
        (self.path / layout.MANIFEST_FILE).unlink(missing_ok=True)
        self.remove_request()

    def _commit(self, result: TrainingResult, files: Mapping[str, bytes | None]) -> None:
        history = {"best_epoch": result.best.epoch, **result.model_dump(exclude={"path"})}
        contents = {layout.HISTORY_FILE: json.dumps(history, indent=1).encode()}
        contents |= {name: data for name, data in files.items() if data is not None}
        manifest = self._read_manifest()
        manifest.write_files(contents)
        manifest.remove_files(name for name in layout.OPTIONAL_FILES if name not in contents)
        self.remove_request()

    def _list_trials(self) -> list["RunDirectory"]:
        marker_files = layout.WEIGHTS_FILE, layout.REQUEST_FILE
        return [
            RunDirectory(path)
            for path in (self.path / layout.TRIALS_DIRECTORY).glob("*")
            if path.name.isdecimal() and any((path / name).exists() for name in marker_files)
        ]

    def _read_manifest(self) -> Manifest:
        return Manifest(self.path, layout.MANIFEST_FILE, find_unlisted_run_files)

    def _read_document(self, name: str, schema: type[Document]) -> Document:
        path = self.path / name
        return parse_run_document(schema, path.read_bytes(), path)


def parse_run_document(schema: type[Document], text: str | bytes, path: Path) -> Document:
    return parse_versioned_document(schema, text, FORMAT_VERSION, str(path), RunDirectoryError)


def format_data_path(data: Path) -> str:
    """A dataset's path, as REQUEST_FILE stores it."""
    return escape_unprintable(str(data.resolve()))


def _serialize_settings(settings: RunSettings[Any]) -> dict[str, bytes]:
    return {
        layout.SETTINGS_FILE: settings.serialize(),
        layout.RECIPE_FILE: serialize_recipe(settings.recipe),
    }
