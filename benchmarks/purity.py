"""Measure how well `dnnpipe cluster` recovers a dataset's classes without seeing its labels."""

import argparse
from pathlib import Path

import numpy as np
from common import print_header, print_row

import dnnpipe
from dnnpipe.infer.clustering import cluster_features

SHUFFLE_SEEDS = (0, 1, 2)


def compute_purity(clusters: list[np.ndarray], labels: np.ndarray) -> float:
    """The fraction of the images that have their cluster's most frequent class."""
    majority_count = 0
    for indices in clusters:
        _, class_counts = np.unique(labels[indices], return_counts=True)
        majority_count += class_counts.max()
    return majority_count / len(labels)


def measure_purity(features: np.ndarray, labels: np.ndarray) -> float:
    """The purity with as many clusters as there are classes."""
    return compute_purity(cluster_features(features, len(set(labels))), labels)


def benchmark_model(model_name: str, data: Path, work_directory: Path) -> None:
    model_path = dnnpipe.export_model(model_name, work_directory / "model.onnx", force=True).path
    predictions = list(dnnpipe.Classifier(model_path).classify_many(data, features=True))
    features = np.array([prediction.features for prediction in predictions])
    labels = np.array([Path(prediction.source).parent.name for prediction in predictions])

    purity = measure_purity(features, labels)
    # The order of the images decides every random choice of the clustering, as a seed would.
    orders = [np.random.default_rng(seed).permutation(len(labels)) for seed in SHUFFLE_SEEDS]
    shuffled_purities = [measure_purity(features[order], labels[order]) for order in orders]
    automatic_clusters = cluster_features(features, None)
    print_row(
        model_name,
        f"{purity:.3f}",
        ", ".join(f"{value:.3f}" for value in shuffled_purities),
        len(automatic_clusters),
        f"{compute_purity(automatic_clusters, labels):.3f}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with a subdirectory for each class")
    parser.add_argument("models", nargs="+", metavar="timm/NAME")
    parser.add_argument("--work", type=Path, default=Path("build/purity"))
    options = parser.parse_args()

    print_header("Model", "Purity", "In three other orders", "Groups chosen", "Their purity")
    for model_name in options.models:
        benchmark_model(model_name, options.data, options.work)


if __name__ == "__main__":
    main()
