"""Train on clean labels, on 20% wrong ones, and again after correcting the top rows of `audit`.

As many rows are corrected as there are wrong labels. The test split keeps its true labels.
"""

import argparse
import csv
import tempfile
from pathlib import Path

from auditing import change_labels, rank_with_dnnpipe, scan_directory
from common import print_header, print_row
from splits import ensure_test_split

import dnnpipe

NOISE_FRACTION = 0.2


def measure_accuracy(samples: list, data: Path, directory: Path, recipe: Path | None) -> float:
    directory.mkdir()
    rows = [(sample.source.resolve(), sample.label, "train") for sample in samples]
    rows += [(path.resolve(), path.parent.name, "test") for path in data.glob("test/*/*")]
    with (directory / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("path", "class", "split"), *rows])
    run = dnnpipe.train_model(directory / "labels.csv", directory / "run", recipe=recipe)
    model = dnnpipe.export_model(run.path, directory / "model.onnx").path
    return dnnpipe.evaluate(model, data).accuracy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--recipe", type=Path, help="settings to use instead of the defaults")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as work_directory:
        data = ensure_test_split(options.data, Path(work_directory, "data"))
        clean = scan_directory(data / "train")
        noisy = change_labels(clean, "random", NOISE_FRACTION, seed=0)
        corrected = list(noisy.samples)
        for index in rank_with_dnnpipe(noisy)[: round(NOISE_FRACTION * len(corrected))]:
            corrected[index] = clean.samples[index]

        print_header("Labels", "Wrong", "Test accuracy")
        variants = {"clean": clean.samples, "noisy": noisy.samples, "corrected": corrected}
        for name, samples in variants.items():
            wrong_count = sum(a != b for a, b in zip(samples, clean.samples, strict=True))
            accuracy = measure_accuracy(samples, data, Path(work_directory, name), options.recipe)
            print_row(name, wrong_count, f"{accuracy:.1%}")


if __name__ == "__main__":
    main()
