"""Compare dnnpipe's throughput from files to labels with the plain OpenCV loop's, on one model."""

import argparse
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import cv2
import numpy as np
import plain_loop
from common import DNNPIPE_COMMAND, measure_seconds, print_header, print_row, repeat_to_length

import dnnpipe
from dnnpipe.data.discovery import find_images
from dnnpipe.utils.parallel import map_in_order

WARMUP_IMAGE_COUNT = 48

Pipeline = Callable[[list[str]], object]
"""Classifies the files at a list of paths."""


def create_plain_pipeline(model_path: str) -> Pipeline:
    net = cv2.dnn.readNet(model_path)
    return lambda paths: list(plain_loop.classify_images(net, paths))


def create_dnnpipe_pipeline(classifier: dnnpipe.Classifier) -> Pipeline:
    return lambda paths: [prediction.label for prediction in classifier.classify_many(paths)]


def create_network_only_pipeline(model_path: str, image_path: str) -> Pipeline:
    """The upper bound: it runs one preprocessed image, as if decoding and resizing were free."""
    session = dnnpipe.Classifier(model_path)._session
    image = session.metadata.input.preprocess(image_path)
    batch = np.stack([image] * session.batch_policy.batch_size)

    def run_network(paths: list[str]) -> object:
        batches = [batch] * (len(paths) // len(batch))
        return list(map_in_order(session.run, batches, session.worker_count))

    return run_network


def create_command_pipeline(command: Sequence[str]) -> Pipeline:
    return lambda paths: subprocess.run([*command, *paths], check=True, capture_output=True)


def compare_pipelines(
    case: str, pipelines: dict[str, Pipeline], paths: list[str], round_count: int
) -> None:
    """Print each pipeline's median throughput, and its ratio to the first's in the same round."""
    throughputs: dict[str, list[float]] = {name: [] for name in pipelines}
    for _ in range(round_count):
        for name, pipeline in pipelines.items():
            throughputs[name].append(len(paths) / measure_seconds(partial(pipeline, paths)))

    baselines = next(iter(throughputs.values()))
    for name, values in throughputs.items():
        ratios = [value / baseline for value, baseline in zip(values, baselines, strict=True)]
        print_row(
            case,
            name,
            f"{statistics.median(values):.1f}",
            f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        )


def benchmark_files(
    paths: list[str], model_paths: dict[str, str], backends: list[str], round_count: int
) -> None:
    """`model_paths` has the file for each precision. FP32 is first, and so is the baseline."""
    python_pipelines = {}
    command_pipelines = {}
    for precision, model_path in model_paths.items():
        name = f"plain loop, {precision}"
        python_pipelines[name] = create_plain_pipeline(model_path)
        command_pipelines[name] = create_command_pipeline(
            [sys.executable, plain_loop.__file__, model_path]
        )
    for backend, model_path in product(backends, model_paths.values()):
        classifier = dnnpipe.Classifier(model_path, backend)
        name = f"dnnpipe, {classifier.backend}, {classifier.precision.upper()}"
        python_pipelines[name] = create_dnnpipe_pipeline(classifier)
        command_pipelines[name] = create_command_pipeline(
            [*DNNPIPE_COMMAND, "classify", "--backend", backend, model_path]
        )
    python_pipelines["the limit: opencv's network alone, FP32"] = create_network_only_pipeline(
        model_paths["FP32"], paths[0]
    )
    for pipeline in python_pipelines.values():
        pipeline(paths[:WARMUP_IMAGE_COUNT])

    height, width = cv2.imread(paths[0]).shape[:2]
    case = f"{len(paths)} of {width}x{height}"
    compare_pipelines(f"{case}, Python", python_pipelines, paths, round_count)
    compare_pipelines(f"{case}, command", command_pipelines, paths, round_count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "photos", nargs="+", metavar="DIRECTORY:COUNT", help="files are repeated to reach COUNT"
    )
    parser.add_argument(
        "--model", default="timm/resnet18.a1_in1k", help="a timm model or a run, at 224 px"
    )
    parser.add_argument("--int8", action="store_true", help="add the run's INT8 file")
    parser.add_argument("--backends", nargs="+", default=["opencv", "openvino"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    model_paths = {"FP32": "build/fp32.onnx"}
    dnnpipe.export_model(options.model, model_paths["FP32"], force=True)
    if options.int8:
        model_paths["INT8"] = "build/int8.onnx"
        dnnpipe.export_model(options.model, model_paths["INT8"], precision="int8", force=True)

    print(f"{options.model}, OpenCV {cv2.__version__}, {cv2.getNumberOfCPUs()} cores\n")
    print_header("Images", "Pipeline", "Images a second", "Ratio (range)")
    for argument in options.photos:
        directory, _, image_count = argument.rpartition(":")
        paths = repeat_to_length(find_images(directory), int(image_count))
        benchmark_files(paths, model_paths, options.backends, options.rounds)


if __name__ == "__main__":
    main()
