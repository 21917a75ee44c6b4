"""Time ResNet-50 on an NVIDIA GPU in dnnpipe, and in PyTorch FP16 with and without CUDA graphs.

Every row starts from resized uint8 images in host memory and ends with scores there. The
weights are random, so it needs no download.
"""

import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import measure_seconds, print_header, print_row

import dnnpipe
from dnnpipe.export.importers.image_classifier import import_image_classifier
from dnnpipe.infer.throughput import measure_throughput
from dnnpipe.models.image_classifier import ImageClassifier
from dnnpipe.models.self_check import create_synthetic_images
from dnnpipe.models.timm_backbone import create_pretrained_model_config

TARGETS = ("cuda", "cuda_fp16")
BATCH_SIZE = 64
WARMUP_CALL_COUNT = 10
TIMED_CALL_COUNT = 100
PASSES_BEFORE_GRAPH_CAPTURE = 3
THROUGHPUT_SECONDS = 3


def measure_median_seconds(function: Callable[[], object]) -> float:
    for _ in range(WARMUP_CALL_COUNT):
        function()
    return statistics.median(measure_seconds(function) for _ in range(TIMED_CALL_COUNT))


@torch.no_grad()
def measure_pytorch_seconds(
    network: ImageClassifier, images: np.ndarray, *, use_cuda_graph: bool
) -> float:
    host_batch = torch.from_numpy(images).pin_memory()
    device_batch = host_batch.cuda()

    def compute_scores() -> torch.Tensor:
        return network(device_batch.permute(0, 3, 1, 2).half()).softmax(1)

    for _ in range(PASSES_BEFORE_GRAPH_CAPTURE):
        compute_scores()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        graph_scores = compute_scores()

    def classify_batch() -> torch.Tensor:
        device_batch.copy_(host_batch, non_blocking=True)
        if not use_cuda_graph:
            return compute_scores().cpu()
        graph.replay()
        return graph_scores.cpu()

    return measure_median_seconds(classify_batch)


def load_classifiers(network: ImageClassifier) -> list[dnnpipe.Classifier]:
    model = import_image_classifier(network).validate().model_file
    with tempfile.TemporaryDirectory() as directory:
        model_path = Path(directory, "model.onnx")
        model_path.write_bytes(model.data)
        return [dnnpipe.Classifier(model_path, "cuda", target) for target in TARGETS]


def print_timing(name: str, latency_seconds: float, throughput: float) -> None:
    print_row(name, f"{1000 * latency_seconds:.2f}", f"{throughput:.0f}")


def main() -> None:
    network = ImageClassifier(create_pretrained_model_config("resnet50.a1_in1k")).eval()
    images = create_synthetic_images(0, network.config.input.shape, BATCH_SIZE)
    classifiers = load_classifiers(network)

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print_header("Engine", "One image, ms", "Images a second")
    for classifier in classifiers:
        session = classifier._session  # It runs only the network, as the PyTorch rows do.
        latency = measure_median_seconds(partial(session.run, images[:1], latency_mode=True))
        throughput = measure_throughput(session, THROUGHPUT_SECONDS)
        print_timing(f"dnnpipe, {session.runtime}", latency, throughput)

    torch.backends.cudnn.benchmark = True
    network.to("cuda", torch.float16, memory_format=torch.channels_last)
    for mode, use_cuda_graph in (("eager", False), ("CUDA graphs", True)):
        latency = measure_pytorch_seconds(network, images[:1], use_cuda_graph=use_cuda_graph)
        batch_seconds = measure_pytorch_seconds(network, images, use_cuda_graph=use_cuda_graph)
        print_timing(f"PyTorch FP16, {mode}", latency, BATCH_SIZE / batch_seconds)


if __name__ == "__main__":
    main()
