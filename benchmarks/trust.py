"""Measure calibration, activation maps or multi-label accuracy in cv2.dnn, after default training.

Usage: trust.py calibration TRASHNET | heat FASHION_MNIST | multi FASHION_MNIST
"""

import argparse
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from splits import ensure_test_split

import dnnpipe
from dnnpipe.data.dataset import open_dataset
from dnnpipe.metrics.statistics import ReliabilityBins
from dnnpipe.train.checkpoint import load_classifier

GARMENT_LABELS = (
    "top",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "boot",
)
GARMENT_SIZE = 28

LOCALIZATION_MODELS = ("mobilenetv3_large_100.ra_in1k", "cnn")
LOCALIZATION_LABELS = ("trouser", "bag", "boot", "top")
LOCALIZATION_SPLIT_SIZES = {"train": 500, "test": 200}
SCENE_WIDTH = 320
SCENE_HEIGHT = 240
OBJECT_SIZE = 84
BACKGROUND_NOISE_SHAPE = (12, 16, 3)
BACKGROUND_LEVEL_COUNT = 110

MULTI_LABEL_SPLIT_SIZES = {"train": 10_000, "test": 2000}
MULTI_LABEL_EPOCH_COUNT = 5
GRID_SIZE = 2


class Garment(NamedTuple):
    label: str
    image: np.ndarray


class ObjectBox(NamedTuple):
    """A square of `OBJECT_SIZE` pixels."""

    left: int
    top: int

    def contains_point(self, x: int, y: int) -> bool:
        return self.left <= x < self.left + OBJECT_SIZE and self.top <= y < self.top + OBJECT_SIZE


def train_and_export(data: Path, work_directory: Path, seed: int, **options: object) -> Path:
    run = dnnpipe.train_model(data, work_directory / "run", seed=seed, force=True, **options)
    return dnnpipe.export_model(run.path, work_directory / "model.onnx", force=True).path


def measure_calibration(data: Path, work_directory: Path, seed: int) -> str:
    data = ensure_test_split(data, work_directory / "data")
    model_path = train_and_export(data, work_directory, seed)
    report_path = work_directory / "report.html"
    evaluation = dnnpipe.evaluate(model_path, data, report=report_path, force=True)

    samples = open_dataset(data)["test"]
    sources = [sample.source for sample in samples]
    predictions = list(dnnpipe.Classifier(model_path).classify_many(sources))
    is_correct = np.equal(
        [prediction.label for prediction in predictions], [sample.label for sample in samples]
    )
    # Raising softmax outputs to the temperature, and normalizing, undoes the temperature scaling.
    temperature = load_classifier(work_directory / "run").config.temperature
    scores = np.array([prediction.probabilities for prediction in predictions]) ** temperature
    uncalibrated_bins = ReliabilityBins.from_scores(scores.max(1) / scores.sum(1), is_correct)
    return (
        f"accuracy {evaluation.accuracy:.1%}; calibration error {evaluation.calibration_error:.3f} "
        f"at temperature {temperature}, and {uncalibrated_bins.calibration_error:.3f} without it"
    )


def generate_garments(data: Path, split: str, generator: np.random.Generator) -> Iterator[Garment]:
    """Yield one split of Fashion-MNIST endlessly, shuffled again for each pass."""
    samples = open_dataset(data)[split]
    while True:
        for index in generator.permutation(len(samples)):
            sample = samples[index]
            yield Garment(GARMENT_LABELS[int(sample.label)], sample.source)


def create_scene(garment: Garment, generator: np.random.Generator) -> tuple[np.ndarray, ObjectBox]:
    """Draw the garment on a noisy background, anywhere that a square center crop includes."""
    noise = generator.integers(0, BACKGROUND_LEVEL_COUNT, BACKGROUND_NOISE_SHAPE, np.uint8)
    scene = cv2.resize(noise, (SCENE_WIDTH, SCENE_HEIGHT))
    crop_left = (SCENE_WIDTH - SCENE_HEIGHT) // 2
    position_count = SCENE_HEIGHT - OBJECT_SIZE + 1
    left = generator.integers(crop_left, crop_left + position_count)
    top = generator.integers(0, position_count)
    region = scene[top : top + OBJECT_SIZE, left : left + OBJECT_SIZE]
    np.maximum(region, cv2.resize(garment.image, (OBJECT_SIZE, OBJECT_SIZE))[..., None], out=region)
    return scene, ObjectBox(left, top)


def write_localization_dataset(
    data: Path, output_directory: Path, seed: int
) -> dict[Path, ObjectBox]:
    """Return the garment's box in each test image."""
    generator = np.random.default_rng(seed)
    test_boxes = {}
    for split, image_count in LOCALIZATION_SPLIT_SIZES.items():
        all_garments = generate_garments(data, split, generator)
        garments = (garment for garment in all_garments if garment.label in LOCALIZATION_LABELS)
        for index, garment in enumerate(islice(garments, image_count)):
            scene, box = create_scene(garment, generator)
            path = output_directory / split / garment.label / f"{index}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(path), scene)
            if split == "test":
                test_boxes[path] = box
    return test_boxes


def measure_localization(data: Path, work_directory: Path, seed: int) -> str:
    """Count the test images in which the activation map's peak is on the garment."""
    scene_directory = work_directory / "data"
    test_boxes = write_localization_dataset(data, scene_directory, seed)
    summaries = []
    for model in LOCALIZATION_MODELS:
        model_path = train_and_export(scene_directory, work_directory, seed, model=model)
        classifier = dnnpipe.Classifier(model_path)
        hit_count = 0
        for path, box in test_boxes.items():
            _, heat_map = classifier.explain(path)
            y, x = np.unravel_index(heat_map.argmax(), heat_map.shape)
            if box.contains_point(x, y):
                hit_count += 1
        summaries.append(f"{model}: the peak is on the object in {hit_count} of {len(test_boxes)}")
    return "; ".join(summaries)


def create_grid_image(
    garments: Iterator[Garment], generator: np.random.Generator
) -> tuple[np.ndarray, list[str]]:
    """Draw garments in one or more random cells of a grid. Return the image and their labels."""
    cell_count = GRID_SIZE**2
    shuffled_cells = generator.permutation(cell_count)
    garment_count = generator.integers(1, cell_count + 1)
    grid = np.zeros((GRID_SIZE, GARMENT_SIZE, GRID_SIZE, GARMENT_SIZE), np.uint8)
    labels = []
    for cell in shuffled_cells[:garment_count]:
        garment = next(garments)
        row, column = divmod(cell, GRID_SIZE)
        grid[row, :, column] = garment.image
        labels.append(garment.label)
    return grid.reshape(GRID_SIZE * GARMENT_SIZE, GRID_SIZE * GARMENT_SIZE), labels


def write_multi_label_dataset(data: Path, output_directory: Path, seed: int) -> Path:
    """Return the path of its table. Test images are made of test garments."""
    generator = np.random.default_rng(seed)
    rows = ["path,labels,split"]
    for split, image_count in MULTI_LABEL_SPLIT_SIZES.items():
        garments = generate_garments(data, split, generator)
        for index in range(image_count):
            image, labels = create_grid_image(garments, generator)
            file_name = f"{split}{index}.png"
            cv2.imwrite(str(output_directory / file_name), image)
            rows.append(f"{file_name},{';'.join(labels)},{split}")
    table_path = output_directory / "labels.csv"
    table_path.write_text("\n".join(rows))
    return table_path


def measure_multi_label_accuracy(data: Path, work_directory: Path, seed: int) -> str:
    table_path = write_multi_label_dataset(data, work_directory, seed)
    model_path = train_and_export(table_path, work_directory, seed, epochs=MULTI_LABEL_EPOCH_COUNT)
    report_path = work_directory / "report.html"
    evaluation = dnnpipe.evaluate(model_path, table_path, report=report_path, force=True)
    return (
        f"mAP {evaluation.mean_average_precision:.3f}; all labels right {evaluation.accuracy:.1%}"
    )


JOBS = {
    "calibration": measure_calibration,
    "heat": measure_localization,
    "multi": measure_multi_label_accuracy,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a directory in which to keep the files")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = options.keep or Path(temporary_directory)
        work_directory.mkdir(exist_ok=True)
        print(JOBS[options.job](options.data, work_directory, options.seed))


if __name__ == "__main__":
    main()
