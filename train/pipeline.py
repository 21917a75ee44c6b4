"""The entry point of training: lock the run directory, then resume, sweep or start a run."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from dnnpipe.data.readers.roles import ColumnNames
from dnnpipe.errors import InvalidArgumentError
from dnnpipe.runs.directory import RunDirectory
from dnnpipe.runs.history import TrainingResult
from dnnpipe.runs.schema import OptionGrid
from dnnpipe.runs.split_record import SplitRecord
from dnnpipe.train.config_io import expand_option_grid
from dnnpipe.train.distributed import init_distributed
from dnnpipe.train.inputs import TrainingInputs
from dnnpipe.train.memory import retain_freed_memory
from dnnpipe.train.model_plan import resolve_model_plan
from dnnpipe.train.resume import ignore_mismatch_if_forced, read_options_to_resume
from dnnpipe.train.runner import ModelValidator, Runner, RunRenderer
from dnnpipe.train.sweep import run_sweep
from dnnpipe.train.trainer import Callback
from dnnpipe.utils.locking import lock_output_directory


def run_training(
    data: Path,
    out: Path,
    option_grid: OptionGrid,
    *,
    renderer: RunRenderer,
    validate_model: ModelValidator | None = None,
    callbacks: Sequence[Callback] = (),
    columns: ColumnNames | None = None,
    device: str | None = None,
    resume: bool = False,
    force: bool = False,
) -> TrainingResult:
    """Train on `data`, and write the run directory `out`. See `Runner` and `train_model`."""
    if out.resolve() == data.resolve():
        raise InvalidArgumentError(
            "out", f"`out` {out} is the dataset itself; give the run a directory of its own"
        )
    directory = RunDirectory(out)

    def lock_and_read_stored_options() -> OptionGrid | None:
        stack.enter_context(lock_output_directory(out))
        if resume:
            with ignore_mismatch_if_forced(force=force):
                return read_options_to_resume(directory, data, option_grid)
        elif not force:
            directory.validate_unoccupied()
        return None

    with init_distributed(device) as context, retain_freed_memory(), ExitStack() as stack:
        stored_grid = context.run_on_primary(lock_and_read_stored_options)
        is_pending = context.run_on_primary(lambda: directory.is_pending)
        resumes_saved_run = stored_grid is not None and not is_pending
        resumes_pending_run = stored_grid is not None and is_pending
        if stored_grid is not None:
            option_grid = stored_grid
        if resumes_saved_run and not columns:
            columns = context.run_on_primary(lambda: SplitRecord.read(out).columns)

        inputs = TrainingInputs(data, out, context, columns)
        runner = Runner(
            inputs, renderer=renderer, validate_model=validate_model, callbacks=callbacks
        )
        if resumes_saved_run:
            with ignore_mismatch_if_forced(force=force):
                return runner.resume(directory, evaluate=True)

        trial_options = expand_option_grid(option_grid)
        for options in trial_options:  # An invalid last trial must fail before the first one runs.
            resolve_model_plan(options, inputs)
        if len(trial_options) == 1:
            return runner.start(trial_options[0], directory, evaluate=True)
        return run_sweep(runner, renderer, option_grid, directory, is_resumed=resumes_pending_run)
