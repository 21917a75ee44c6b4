"""Time ResNet-50 on an NVIDIA GPU from JPEG files to labels, in dnnpipe and in PyTorch FP16."""

import argparse
import statistics
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import measure_seconds, print_header, print_row, repeat_to_length
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import io, transforms

import dnnpipe
from dnnpipe.train.checkpoint import load_classifier
from dnnpipe.utils.parallel import get_core_count

BATCH_SIZE = 64
INPUT_SIZE = (224, 224)
ROUND_COUNT = 3

ClassifyFiles = Callable[[list[str]], list[int]]


def collate_with_pillow(paths: list[str]) -> Tensor:
    transform = transforms.Compose([transforms.Resize(INPUT_SIZE), transforms.PILToTensor()])
    return torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])


def load_with_workers(paths: list[str], device: str) -> Iterator[Tensor]:
    loader = DataLoader(
        paths,
        BATCH_SIZE,
        num_workers=get_core_count(),
        collate_fn=collate_with_pillow,
        pin_memory=device == "cuda",
        multiprocessing_context="fork",  # The default imports torch again in each worker.
    )
    return (batch.to(device, non_blocking=True) for batch in loader)


def decode_on_device(paths: list[str], device: str) -> Iterator[Tensor]:
    """The photos must all have one size, so that a batch is resized at once."""
    for start in range(0, len(paths), BATCH_SIZE):
        contents = list(map(io.read_file, paths[start : start + BATCH_SIZE]))
        images = io.decode_jpeg(contents, io.ImageReadMode.RGB, device=device)
        yield transforms.functional.resize(torch.stack(images), INPUT_SIZE)


@torch.inference_mode()
def classify_in_pytorch(
    network: nn.Module, load_batches: Callable[[list[str], str], Iterable[Tensor]], paths: list[str]
) -> list[int]:
    parameter = next(network.parameters())
    batches = load_batches(paths, parameter.device.type)
    indices = [network(batch.flip(1).to(parameter.dtype)).argmax(1) for batch in batches]
    return torch.cat(indices).tolist()


def classify_in_dnnpipe(classifier: dnnpipe.Classifier, paths: list[str]) -> list[int]:
    return [prediction.top[0].index for prediction in classifier.classify_many(paths)]


def create_pipelines(run: Path, device: str) -> dict[str, ClassifyFiles]:
    with tempfile.TemporaryDirectory() as directory:
        model_path = dnnpipe.export_model(run, Path(directory, "model.onnx")).path
        targets = ("cuda", "cuda_fp16") if device == "cuda" else ("cpu",)
        classifiers = [dnnpipe.Classifier(model_path, target=target) for target in targets]
    pipelines = {f"dnnpipe, {c.target}": partial(classify_in_dnnpipe, c) for c in classifiers}

    torch.backends.cudnn.benchmark = True
    dtype = torch.float16 if device == "cuda" else torch.float32
    network = load_classifier(run).to(device, dtype, memory_format=torch.channels_last)
    for name, load in (("DataLoader", load_with_workers), ("device decoding", decode_on_device)):
        pipelines[f"PyTorch, {name}"] = partial(classify_in_pytorch, network, load)
    return pipelines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run of --model resnet50, at 224 px")
    parser.add_argument("photos", type=Path, help="class directories of JPEG files")
    parser.add_argument("--count", type=int, default=16_384, help="the images in each round")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options = parser.parse_args()
    paths = repeat_to_length(sorted(map(str, options.photos.glob("*/*.jpg"))), options.count)
    labels = load_classifier(options.run).config.labels
    expected_indices = [labels.index(Path(path).parent.name) for path in paths]

    pipelines = create_pipelines(options.run, options.device)
    accuracies = [np.equal(each(paths), expected_indices).mean() for each in pipelines.values()]
    rounds = [
        [measure_seconds(partial(classify_files, paths)) for classify_files in pipelines.values()]
        for _ in range(ROUND_COUNT)
    ]
    print_header("Pipeline", "Accuracy", "Images/s")
    for name, accuracy, *seconds in zip(pipelines, accuracies, *rounds, strict=True):
        print_row(name, f"{accuracy:.1%}", f"{len(paths) / statistics.median(seconds):.0f}")


if __name__ == "__main__":
    main()
