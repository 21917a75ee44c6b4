"""Deciding whether `resume=True` can continue the run in a directory, and with which options."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dnnpipe.errors import DnnpipeError, RunDirectoryError
from dnnpipe.runs.directory import RunDirectory, format_data_path
from dnnpipe.runs.schema import OptionGrid
from dnnpipe.train.config_io import TrainSettings
from dnnpipe.train.distributed import DistributedContext
from dnnpipe.utils.logging import logger


class ResumeMismatchError(RunDirectoryError):
    """The run in a directory was started with other options or inputs, so it cannot resume."""

    def __init__(self, directory: Path, cause: str):
        super().__init__(
            f"cannot resume {directory}: {cause}. To continue from its weights, give it as `init` "
            f"with another `out`; to replace it, add `force=True`"
        )
        self.directory = directory
        self.cause = cause


@contextmanager
def ignore_mismatch_if_forced(*, force: bool) -> Iterator[None]:
    try:
        yield
    except ResumeMismatchError as error:
        if not force:
            raise
        logger.warning(f"replacing {error.directory}: {error.cause}")


@contextmanager
def request_run(
    directory: RunDirectory, data: Path, option_grid: OptionGrid, context: DistributedContext
) -> Iterator[None]:
    """Mark `directory` as pending. An error before the first save leaves it as it was."""
    context.run_on_primary(lambda: directory.write_request(data, option_grid))
    try:
        yield
    except DnnpipeError:
        if context.is_primary:
            directory.remove_request()
        raise


def read_options_to_resume(
    directory: RunDirectory, data: Path, option_grid: OptionGrid
) -> OptionGrid | None:
    """The options of the run in `directory`, or None if there is no run.

    Raises:
        ResumeMismatchError: If `option_grid` does more than repeat them, or `data` differs.
    """
    resolved_values: dict[str, Any] = {}
    if directory.is_pending:
        request = directory.read_request()
        if request.data != format_data_path(data):
            raise ResumeMismatchError(directory.path, f"it was started on {request.data}")
        stored_grid = request.asked
    elif not directory.is_occupied:
        logger.warning(f"{directory.path} has nothing to resume; starting a new run")
        return None
    elif settings := directory.read_settings(TrainSettings):
        stored_grid = settings.asked
        resolved_values = settings.recipe.model_dump()
    else:
        raise ResumeMismatchError(directory.path, "it has no state to resume from")

    for name, values in option_grid.items():
        resolved = [resolved_values.get(name)]
        stored = stored_grid.get(name, resolved)
        if values not in (stored, resolved):
            raise ResumeMismatchError(
                directory.path,
                f"it was started with `{name}` {_format_values(stored)}, "
                f"not {_format_values(values)}",
            )
    return stored_grid


def _format_values(values: list[Any]) -> str:
    return "unset" if values == [None] else ",".join(map(str, values))
