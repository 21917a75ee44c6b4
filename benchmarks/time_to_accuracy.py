"""Compare how soon `dnnpipe train` and a plain PyTorch loop reach a target accuracy, seed by seed.

Both are timed as whole processes. dnnpipe starts with an empty cache, trains to its last epoch, and
is evaluated once, through cv2.dnn. The plain loop has the advantage: it evaluates the test split
after every epoch, which is not timed, and stops as soon as it reaches the target.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from common import DNNPIPE_COMMAND, create_cold_cache_environment, print_header, print_row
from splits import ensure_test_split

import dnnpipe
from dnnpipe.utils.parallel import get_core_count

PLAIN_TRAINING_SCRIPT = Path(__file__).with_name("plain_training.py")
LOADER_WORKER_COUNT = min(get_core_count(), 8)


class Job(NamedTuple):
    target_accuracy: float
    plain_job: str
    """The `job` argument of plain_training.py."""
    plain_worker_count: int = LOADER_WORKER_COUNT
    """For the DataLoader: the faster of none, and one for each core."""
    dnnpipe_flags: tuple[str, ...] = ()
    device: str = "cpu"


JOBS = {
    "fashion": Job(0.92, "two_convolutions", plain_worker_count=0, dnnpipe_flags=("--epochs", "2")),
    "fashion-gpu": Job(
        0.94,
        "resnet",
        dnnpipe_flags=("--epochs", "20", "--flip", "--batch-size", "512"),
        device="cuda",
    ),
    "beans": Job(0.96, "mobilenet"),
    "trashnet": Job(0.92, "mobilenet"),
}


class DnnpipeResult(NamedTuple):
    seconds: float
    accuracy: float


class PlainResult(NamedTuple):
    seconds: float
    best_accuracy: float
    epoch_count: int


def time_command(command: list, variables: dict[str, str] | None = None) -> tuple[float, str]:
    """Return the command's duration in seconds, and its standard output."""
    start = time.perf_counter()
    stdout = subprocess.check_output(list(map(str, command)), text=True, env=variables)
    return time.perf_counter() - start, stdout


def train_with_dnnpipe(job: Job, data: Path, seed: int) -> DnnpipeResult:
    with tempfile.TemporaryDirectory() as work_directory:
        run_directory = Path(work_directory, "run")
        command = [*DNNPIPE_COMMAND, "train", data, "--out", run_directory, *job.dnnpipe_flags]
        command += ["--seed", seed, "--device", job.device]
        seconds, _ = time_command(command, create_cold_cache_environment(Path(work_directory)))
        model_path = dnnpipe.export_model(run_directory, run_directory / "model.onnx").path
        return DnnpipeResult(seconds, dnnpipe.evaluate(model_path, data).accuracy)


def train_with_plain_loop(job: Job, data: Path, seed: int) -> PlainResult:
    command = [sys.executable, PLAIN_TRAINING_SCRIPT, job.plain_job, data]
    command += ["--until", job.target_accuracy, "--workers", job.plain_worker_count]
    command += ["--seed", seed, "--device", job.device]
    seconds, stdout = time_command(command)
    epochs = [[float(field) for field in line.split()] for line in stdout.splitlines()]
    accuracies, cumulative_test_seconds = zip(*epochs, strict=True)
    return PlainResult(seconds - cumulative_test_seconds[-1], max(accuracies), len(epochs))


def format_accuracy(accuracy: float, target_accuracy: float) -> str:
    suffix = "" if accuracy >= target_accuracy else ", missed"
    return f"{accuracy:.1%}{suffix}"


def benchmark_job(job: Job, data: Path, seed_count: int) -> None:
    print_header(
        "Seed", "Plain loop, s", "Its epochs", "Its test", "dnnpipe, s", "Its test", "Sooner"
    )
    plain_seconds = []
    dnnpipe_seconds = []
    for seed in range(seed_count):
        dnnpipe_result = train_with_dnnpipe(job, data, seed)
        plain_result = train_with_plain_loop(job, data, seed)
        dnnpipe_seconds.append(dnnpipe_result.seconds)
        plain_seconds.append(plain_result.seconds)
        print_row(
            seed,
            f"{plain_result.seconds:.0f}",
            plain_result.epoch_count,
            format_accuracy(plain_result.best_accuracy, job.target_accuracy),
            f"{dnnpipe_result.seconds:.1f}",
            format_accuracy(dnnpipe_result.accuracy, job.target_accuracy),
            f"{plain_result.seconds / dnnpipe_result.seconds:.1f}",
        )
    plain_mean = statistics.mean(plain_seconds)
    dnnpipe_mean = statistics.mean(dnnpipe_seconds)
    speedup = plain_mean / dnnpipe_mean
    print_row("mean", f"{plain_mean:.0f}", "", "", f"{dnnpipe_mean:.1f}", "", f"{speedup:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=3, help="the number of seeds")
    options = parser.parse_args()

    job = JOBS[options.job]
    with tempfile.TemporaryDirectory() as work_directory:
        data = options.data
        if job.plain_job == "mobilenet":  # The other jobs read IDX files, which are split already.
            data = ensure_test_split(data, Path(work_directory))
        benchmark_job(job, data, options.seeds)


if __name__ == "__main__":
    main()
