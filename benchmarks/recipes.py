"""Train with the defaults, and measure the test error through cv2.dnn, clean and corrupted.

The time is CPU time, so with one thread (`OMP_NUM_THREADS=1`) it depends less on other load.
The plain loop and fastai train the same network, and are scored in PyTorch.
"""

import argparse
import itertools
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import print_header, print_row
from splits import ensure_test_split

import dnnpipe

# No default augmentation imitates these.
UNSEEN_CORRUPTIONS = {"color cast", "motion blur", "pixelation"}
PEER_COMMANDS = {"plain": ["plain_training.py", "mobilenet"], "fastai": ["fastai_training.py"]}
TRAINERS = ("dnnpipe", *PEER_COMMANDS)


def describe_errors(model_path: Path, data: Path, *, robustness: bool = True) -> list[str]:
    """The clean accuracy, and the mean error under all corruptions and under the unseen ones."""
    result = dnnpipe.evaluate(model_path, data, robustness=robustness)
    if not robustness:
        return [f"{result.accuracy:.1%}", "", ""]
    unseen = [each for each in result.robustness if each.corruption in UNSEEN_CORRUPTIONS]
    errors = [
        1 - statistics.mean(each.accuracy for each in rows) for rows in (result.robustness, unseen)
    ]
    return [f"{value:.1%}" for value in (result.accuracy, *errors)]


def get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def benchmark_peer(name: str, data: Path, seed: int, size: int) -> None:
    """Its times exclude the testing that it does after each epoch."""
    script, *arguments = PEER_COMMANDS[name]
    command = [sys.executable, Path(__file__).with_name(script), *arguments, data]
    command += [f"--seed={seed}", f"--size={size}"]
    start_cpu_seconds, start_time = get_child_cpu_seconds(), time.perf_counter()
    epochs = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            accuracy, test_seconds = map(float, line.split())
            epochs.append((accuracy, time.perf_counter() - start_time - test_seconds))
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    cpu_fraction = (get_child_cpu_seconds() - start_cpu_seconds) / (
        time.perf_counter() - start_time
    )
    final_accuracy, total_seconds = epochs[-1]
    first_seconds = next(seconds for accuracy, seconds in epochs if accuracy >= final_accuracy)
    times = (f"{cpu_fraction * seconds:.0f}" for seconds in (total_seconds, first_seconds))
    print_row(name, seed, *times, "", f"{final_accuracy:.1%}", "", "")


def benchmark_dnnpipe(data: Path, run_path: Path, seed: int, options: argparse.Namespace) -> None:
    start = time.process_time()
    run = dnnpipe.train_model(data, run_path, seed=seed, recipe=options.recipe)
    seconds = f"{time.process_time() - start:.0f}"
    model_path = dnnpipe.export_model(run_path, run_path.with_suffix(".onnx")).path
    errors = describe_errors(model_path, data, robustness=not options.clean)
    print_row("dnnpipe", seed, seconds, "", f"{run.best.validation_accuracy:.1%}", *errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, help="a directory of images")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=TRAINERS)
    parser.add_argument("--recipe", type=Path, help="settings to use instead of the defaults")
    parser.add_argument("--peer-size", type=int, default=224, help="the side of the peers' input")
    parser.add_argument("--clean", action="store_true", help="skip the corruptions")
    parser.add_argument("--out", type=Path, help="a directory in which to keep the runs")
    options = parser.parse_args()

    print_header(
        "Trainer",
        "Seed",
        "CPU, s",
        "First at its final accuracy, s",
        "Validation",
        "Test",
        "Corrupted error",
        "Of unseen kinds",
    )
    with tempfile.TemporaryDirectory() as work_directory:
        data = ensure_test_split(options.data, Path(work_directory, "data"))
        for seed, name in itertools.product(options.seeds, options.trainers):
            if name in PEER_COMMANDS:
                benchmark_peer(name, data, seed, options.peer_size)
            else:
                run_path = Path(options.out or work_directory, f"run-{seed}")
                benchmark_dnnpipe(data, run_path, seed, options)


if __name__ == "__main__":
    main()
