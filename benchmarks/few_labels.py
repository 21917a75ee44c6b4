"""Measure the accuracy of each training method, with a few labeled images of each class."""

import argparse
import random
import shutil
import statistics
import time
from pathlib import Path

from common import print_header, print_row
from splits import ensure_test_split

import dnnpipe

METHODS = ("defaults", "fine-tuned", "frozen", "unlabeled")


def write_few_label_dataset(
    data: Path, seed: int, label_count: int, output_directory: Path
) -> None:
    """Copy the test split, and a few images of each class for training and validation."""
    shutil.copytree(data / "test", output_directory / "test", dirs_exist_ok=True)
    for class_directory in sorted((data / "train").iterdir()):
        destination = output_directory / "train" / class_directory.name
        destination.mkdir(parents=True, exist_ok=True)
        paths = sorted(class_directory.glob("*.jpg"))
        for path in random.Random(seed).sample(paths, label_count):
            shutil.copy(path, destination)


def get_method_options(method: str, data: Path) -> dict[str, object]:
    options_by_method = {
        "defaults": {},
        "fine-tuned": {"few_shot": False},
        "frozen": {"freeze": True},
        # Training never reads the names of the class directories in `unlabeled`.
        "unlabeled": {"unlabeled": data / "train"},
    }
    return options_by_method[method]


def benchmark_run(data: Path, run_directory: Path, **options: object) -> float:
    """Print the run's row, and return its test accuracy through cv2.dnn."""
    start_time = time.perf_counter()
    run = dnnpipe.train_model(data, run_directory, force=True, **options)
    seconds = time.perf_counter() - start_time
    model_path = dnnpipe.export_model(run_directory, run_directory / "model.onnx", force=True).path
    result = dnnpipe.evaluate(model_path, data)
    print_row(
        run_directory.name,
        f"{run.best.validation_accuracy:.1%}",
        f"{result.accuracy:.1%}",
        f"{result.calibration_error:.3f}",
        f"{result.ood.rejection_rate:.1%}",
        f"{seconds:.0f}",
        f"{result.pictures_per_second:.1f}",
    )
    return result.accuracy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--labels", type=int, default=10, help="the images of each class")
    parser.add_argument("--work", type=Path, default=Path("build/few-labels"))
    options = parser.parse_args()
    data = ensure_test_split(options.data, options.work / options.data.name / "data")
    work_directory = options.work / options.data.name / str(options.labels)

    print_header("Run", "Validation", "Test", "ECE", "Unknown", "Seconds", "Images/s")
    for method in options.methods:
        accuracies = []
        for seed in options.seeds:
            subset_directory = work_directory / f"data-{seed}"
            write_few_label_dataset(data, seed, options.labels, subset_directory)
            run_directory = work_directory / f"{method}-{seed}"
            method_options = get_method_options(method, data)
            accuracies.append(
                benchmark_run(subset_directory, run_directory, seed=seed, **method_options)
            )
        print_row(f"{method}, mean", "", f"{statistics.mean(accuracies):.1%}", "", "", "", "")


if __name__ == "__main__":
    main()
