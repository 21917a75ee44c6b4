"""Compare the MNIST recipes' accuracy in cv2.dnn with Nielsen's book and a plain PyTorch loop."""

import argparse
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from common import print_header, print_row
from plain_training import IdxDataset
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dnnpipe

PIXEL_COUNT = 28 * 28
CLASS_COUNT = 10
TRAINING_IMAGE_COUNT = 50_000
BATCH_SIZE = 10
EPOCH_COUNT = 30


class Experiment(NamedTuple):
    recipe: str
    book_accuracy: float
    hidden_size: int
    learning_rate: float
    uses_quadratic_loss: bool


EXPERIMENTS = (
    Experiment("nielsen-30", 0.9542, hidden_size=30, learning_rate=3, uses_quadratic_loss=True),
    Experiment("nielsen-100", 0.9659, hidden_size=100, learning_rate=3, uses_quadratic_loss=True),
    Experiment(
        "nielsen-100-cross-entropy",
        0.9682,
        hidden_size=100,
        learning_rate=0.5,
        uses_quadratic_loss=False,
    ),
)


def measure_dnnpipe_accuracy(data: Path, recipe: str, seed: int | None) -> float:
    with tempfile.TemporaryDirectory() as run_directory:
        run = dnnpipe.train_model(data, run_directory, recipe=recipe, seed=seed)
        model_path = dnnpipe.export_model(run.path, run.path / "model.onnx").path
        return dnnpipe.evaluate(model_path, data).accuracy


def load_split(data: Path, split: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The flattened images, scaled from 0 to 1, and their labels."""
    dataset = IdxDataset(data, split, transform=None)
    return torch.tensor(dataset.images).flatten(1) / 255, torch.tensor(dataset.labels)


def measure_plain_accuracy(data: Path, experiment: Experiment, seed: int) -> float:
    """Train by the book's method, and return the last epoch's test accuracy."""
    torch.manual_seed(seed)
    train_images, train_labels = load_split(data, "train")
    test_images, test_labels = load_split(data, "t10k")
    network = nn.Sequential(
        nn.Linear(PIXEL_COUNT, experiment.hidden_size),
        nn.Sigmoid(),
        nn.Linear(experiment.hidden_size, CLASS_COUNT),
        nn.Sigmoid(),
    )
    for parameter in network.parameters():
        nn.init.normal_(parameter)
    optimizer = torch.optim.SGD(network.parameters(), lr=experiment.learning_rate)
    if experiment.uses_quadratic_loss:
        loss_function = nn.MSELoss(reduction="sum")
        loss_divisor = 2 * BATCH_SIZE
    else:
        loss_function = nn.BCELoss(reduction="sum")
        loss_divisor = BATCH_SIZE

    one_hot_labels = torch.eye(CLASS_COUNT)[train_labels[:TRAINING_IMAGE_COUNT]]
    dataset = TensorDataset(train_images[:TRAINING_IMAGE_COUNT], one_hot_labels)
    loader = DataLoader(dataset, BATCH_SIZE, shuffle=True)
    for _ in range(EPOCH_COUNT):
        for images, targets in loader:
            optimizer.zero_grad()
            loss = loss_function(network(images), targets) / loss_divisor
            loss.backward()
            optimizer.step()
    is_correct = network(test_images).argmax(1) == test_labels
    return int(is_correct.sum()) / len(test_labels)


def format_accuracies(accuracies: Iterable[float]) -> str:
    return ", ".join(f"{accuracy:.2%}" for accuracy in accuracies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=3, help="the number of seeds")
    options = parser.parse_args()
    data = options.data
    seeds = range(options.seeds)

    print_header("Recipe", "The book", "As shipped", "By seed", "Plain loop, by seed")
    for experiment in EXPERIMENTS:
        recipe = experiment.recipe
        print_row(
            f"`{recipe}`",
            f"{experiment.book_accuracy:.2%}",
            f"{measure_dnnpipe_accuracy(data, recipe, seed=None):.2%}",
            format_accuracies(measure_dnnpipe_accuracy(data, recipe, seed) for seed in seeds),
            format_accuracies(measure_plain_accuracy(data, experiment, seed) for seed in seeds),
        )


if __name__ == "__main__":
    main()
