"""The training baseline, as PyTorch's tutorials teach it: a DataLoader, FP32, and no dnnpipe code.

After each epoch it prints its test accuracy and the seconds that it has spent on testing so far.
"""

import argparse
import gzip
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets, models, transforms

IDX_IMAGE_HEADER_BYTES = 16
IDX_LABEL_HEADER_BYTES = 8
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
FASHION_MNIST_TRANSFORM = transforms.Compose(
    [transforms.ToTensor(), transforms.Normalize(mean=0.286, std=0.353)]
)


class IdxDataset(Dataset):
    """The equivalent of torchvision's MNIST class, for IDX files that are already on disk."""

    def __init__(self, directory: Path, split: str, transform):
        image_bytes = gzip.decompress((directory / f"{split}-images-idx3-ubyte.gz").read_bytes())
        label_bytes = gzip.decompress((directory / f"{split}-labels-idx1-ubyte.gz").read_bytes())
        pixels = np.frombuffer(image_bytes, np.uint8, offset=IDX_IMAGE_HEADER_BYTES)
        self.images = pixels.reshape(-1, 28, 28)
        self.labels = list(label_bytes[IDX_LABEL_HEADER_BYTES:])
        self.transform = transform

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


class TrainingSetup(NamedTuple):
    network: nn.Module
    optimizer: torch.optim.Optimizer
    scheduler: torch.optim.lr_scheduler.LRScheduler
    train_dataset: Dataset
    test_dataset: Dataset
    batch_size: int
    epoch_count: int


def create_two_convolution_setup(data: Path) -> TrainingSetup:
    """The network and hyperparameters of PyTorch's own MNIST example."""
    network = nn.Sequential(
        nn.Conv2d(1, 32, 3),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Dropout(0.25),
        nn.Flatten(),
        nn.Linear(9216, 128),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.Linear(128, 10),
    )
    optimizer = torch.optim.Adadelta(network.parameters())
    return TrainingSetup(
        network,
        optimizer,
        scheduler=torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.7),
        train_dataset=IdxDataset(data, "train", FASHION_MNIST_TRANSFORM),
        test_dataset=IdxDataset(data, "t10k", FASHION_MNIST_TRANSFORM),
        batch_size=64,
        epoch_count=14,
    )


def create_resnet_setup(data: Path) -> TrainingSetup:
    """ResNet-18 with the usual stem and augmentation for small images. It is for a GPU."""
    epoch_count = 30
    network = models.resnet18(num_classes=10)
    network.conv1 = nn.Conv2d(1, 64, 3, padding=1, bias=False)
    network.maxpool = nn.Identity()
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
    train_transform = transforms.Compose(
        [
            transforms.RandomCrop(28, padding=2),
            transforms.RandomHorizontalFlip(),
            FASHION_MNIST_TRANSFORM,
        ]
    )
    return TrainingSetup(
        network,
        optimizer,
        scheduler=torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epoch_count),
        train_dataset=IdxDataset(data, "train", train_transform),
        test_dataset=IdxDataset(data, "t10k", FASHION_MNIST_TRANSFORM),
        batch_size=128,
        epoch_count=epoch_count,
    )


def create_mobilenet_setup(data: Path, size: int) -> TrainingSetup:
    """The network that dnnpipe fine-tunes by default, from the same weights."""
    import timm

    epoch_count = 10
    normalization = [transforms.ToTensor(), transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)]
    augmentation = [
        transforms.RandomResizedCrop(size, scale=(0.5, 1)),
        transforms.RandomHorizontalFlip(),
    ]
    center_crop = [transforms.Resize(size), transforms.CenterCrop(size)]
    train_transform = transforms.Compose(augmentation + normalization)
    test_transform = transforms.Compose(center_crop + normalization)
    train_dataset = datasets.ImageFolder(data / "train", train_transform)
    network = timm.create_model(
        "mobilenetv3_large_100.ra_in1k", pretrained=True, num_classes=len(train_dataset.classes)
    )
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-3)
    return TrainingSetup(
        network,
        optimizer,
        scheduler=torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epoch_count),
        train_dataset=train_dataset,
        test_dataset=datasets.ImageFolder(data / "test", test_transform),
        batch_size=32,
        epoch_count=epoch_count,
    )


IDX_SETUP_FACTORIES = {
    "two_convolutions": create_two_convolution_setup,
    "resnet": create_resnet_setup,
}


def train_epoch(setup: TrainingSetup, loader: DataLoader, device: str) -> None:
    setup.network.train()
    for images, labels in loader:
        setup.optimizer.zero_grad()
        loss = nn.functional.cross_entropy(setup.network(images.to(device)), labels.to(device))
        loss.backward()
        setup.optimizer.step()
    setup.scheduler.step()


@torch.no_grad()
def measure_test_accuracy(setup: TrainingSetup, device: str) -> float:
    setup.network.eval()
    correct_count = 0
    for images, labels in DataLoader(setup.test_dataset, setup.batch_size):
        predicted_labels = setup.network(images.to(device)).argmax(1).cpu()
        correct_count += int((predicted_labels == labels).sum())
    return correct_count / len(setup.test_dataset)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=[*IDX_SETUP_FACTORIES, "mobilenet"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--size", type=int, default=224, help="the side of mobilenet's input")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--until", type=float, default=1, help="the accuracy at which to stop")
    options = parser.parse_args()

    torch.manual_seed(options.seed)
    if options.job == "mobilenet":
        setup = create_mobilenet_setup(options.data, options.size)
    else:
        setup = IDX_SETUP_FACTORIES[options.job](options.data)
    setup.network.to(options.device)
    loader = DataLoader(
        setup.train_dataset,
        setup.batch_size,
        shuffle=True,
        num_workers=options.workers,
        persistent_workers=options.workers > 0,
    )
    test_seconds = 0.0
    for _ in range(setup.epoch_count):
        train_epoch(setup, loader, options.device)
        start = time.perf_counter()
        accuracy = measure_test_accuracy(setup, options.device)
        test_seconds += time.perf_counter() - start
        print(accuracy, test_seconds, flush=True)
        if accuracy >= options.until:
            return


if __name__ == "__main__":
    main()
