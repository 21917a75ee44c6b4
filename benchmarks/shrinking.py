"""Shrink the default model, and compare it with the hand-tuned peer running the default model."""

import argparse
import statistics
from pathlib import Path
from typing import NamedTuple

import numpy as np
import peers
from common import measure_seconds, print_header, print_row, repeat_to_length
from splits import ensure_test_split

import dnnpipe
from dnnpipe.export.shrink_result import NothingFasterError

BACKEND = "openvino"
TIMED_IMAGE_COUNT = 400
ROUND_COUNT = 3
Z_SCORE_95 = 1.96


class Throughputs(NamedTuple):
    """Images per second, from files to labels."""

    shrunk: float
    peer: float
    ratio: float


def check_predictions(model_path: Path, paths: list[str]) -> np.ndarray:
    """For each image, 1 if the likeliest class is the name of its directory, and otherwise 0."""
    predictions = dnnpipe.Classifier(model_path, BACKEND).classify_many(paths)
    is_correct = [each.top[0].label == Path(each.source).parent.name for each in predictions]
    return np.array(is_correct, float)


def measure_throughputs(model_path: Path, peer_model_path: Path, paths: list[str]) -> Throughputs:
    """The medians over rounds in which the two pipelines alternate."""
    paths = repeat_to_length(paths, TIMED_IMAGE_COUNT)
    classifier = dnnpipe.Classifier(model_path, BACKEND)
    resize_config = dnnpipe.Classifier(peer_model_path).metadata.input
    peer = peers.load_tuned_openvino(
        str(peer_model_path), (resize_config.width, resize_config.height)
    )

    def measure_round() -> Throughputs:
        throughput = len(paths) / measure_seconds(lambda: list(classifier.classify_many(paths)))
        peer_throughput = len(paths) / measure_seconds(lambda: peer.classify_images(paths))
        return Throughputs(throughput, peer_throughput, throughput / peer_throughput)

    measure_round()  # Warm-up.
    rounds = [measure_round() for _ in range(ROUND_COUNT)]
    return Throughputs(*map(statistics.median, zip(*rounds, strict=True)))


def print_accuracy_change(changes_by_seed: list[np.ndarray]) -> None:
    """Print the mean change, with its 95% confidence interval over the test images."""
    changes = np.mean(changes_by_seed, axis=0)
    margin = Z_SCORE_95 * changes.std(ddof=1) / len(changes) ** 0.5
    print(f"change in test accuracy: {changes.mean():+.1f} points, ±{margin:.1f} at 95%")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--minutes", type=float, default=6, help="the time limit of each search")
    parser.add_argument("--work", type=Path, default=Path("build/shrinking"))
    options = parser.parse_args()
    work_directory = options.work / options.data.name
    data = ensure_test_split(options.data, work_directory / "data")
    test_paths = [str(path) for path in sorted(data.glob("test/*/*.jpg"))]

    print_header(
        "Seed", "The run", "Chosen", "Minutes", "Test", "Images/s", "The peer's", "Speedup"
    )
    changes_by_seed = []
    for seed in options.seeds:
        run = dnnpipe.train_model(data, work_directory / f"run-{seed}", seed=seed, resume=True)
        default_path = work_directory / f"default-{seed}.onnx"
        dnnpipe.export_model(run.path, default_path, force=True)
        baseline_correctness = check_predictions(default_path, test_paths)

        shrunk_path = work_directory / f"small-{seed}.onnx"
        try:
            result = dnnpipe.shrink_model(
                run.path,
                shrunk_path,
                minutes=options.minutes,
                backend=BACKEND,
                seed=seed,
                force=True,
            )
        except NothingFasterError:
            print_row(seed, f"{baseline_correctness.mean():.1%}", "nothing")
            continue
        correctness = check_predictions(shrunk_path, test_paths)
        changes_by_seed.append(100 * (correctness - baseline_correctness))
        throughputs = measure_throughputs(shrunk_path, default_path, test_paths)
        print_row(
            seed,
            f"{baseline_correctness.mean():.1%}",
            result.chosen.name,
            f"{result.seconds / 60:.1f}",
            f"{correctness.mean():.1%}",
            f"{throughputs.shrunk:.0f}",
            f"{throughputs.peer:.0f}",
            f"{throughputs.ratio:.2f}",
        )
    if changes_by_seed:
        print_accuracy_change(changes_by_seed)


if __name__ == "__main__":
    main()
