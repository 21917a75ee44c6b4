"""Train, export and evaluate with the defaults, and compare the exported model with PyTorch."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from common import print_header, print_row

import dnnpipe
from dnnpipe.data.dataset import open_dataset
from dnnpipe.export.importers.image_classifier import compute_reference_outputs
from dnnpipe.train.checkpoint import load_classifier


def compare_with_pytorch(data: Path, run_directory: Path, model_path: Path) -> np.ndarray:
    """For each image of every split, whether cv2.dnn and PyTorch predict the same class."""
    network = load_classifier(run_directory)
    sources = [sample.source for split in open_dataset(data).values() for sample in split]
    images = np.array([network.config.input.preprocess(source) for source in sources])
    expected_indices = compute_reference_outputs(network, images).probabilities.argmax(1)
    predictions = dnnpipe.Classifier(model_path).classify_many(sources)
    return expected_indices == [prediction.top[0].index for prediction in predictions]


def benchmark_seed(data: Path, seed: int, resize: str | None, work_directory: Path) -> None:
    start = time.perf_counter()
    run = dnnpipe.train_model(data, work_directory / "run", seed=seed, resize=resize)
    training_seconds = time.perf_counter() - start
    model_path = dnnpipe.export_model(run.path, work_directory / "model.onnx").path
    evaluation = dnnpipe.evaluate(model_path, run.path)
    has_same_label = compare_with_pytorch(data, run.path, model_path)
    print_row(
        data.name,
        seed,
        f"{training_seconds:.0f}",
        f"{run.best.validation_accuracy:.1%}",
        f"{evaluation.accuracy:.1%} of {evaluation.count}",
        f"{has_same_label.mean():.2%} of {len(has_same_label)}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--seeds", type=int, default=3, help="the number of seeds")
    parser.add_argument("--resize", help="a resize mode to use instead of the default")
    options = parser.parse_args()

    print_header(
        "Data", "Seed", "Training, s", "Validation", "Test, in cv2.dnn", "Same label as PyTorch"
    )
    for data in options.data:
        for seed in range(options.seeds):
            with tempfile.TemporaryDirectory() as work_directory:
                benchmark_seed(data, seed, options.resize, Path(work_directory))


if __name__ == "__main__":
    main()
