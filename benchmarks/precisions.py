"""Compare FP16 and INT8 with FP32, on a test split that no step of the export has seen."""

import argparse
import tempfile
import time
from pathlib import Path

from common import print_header, print_row

import dnnpipe

PRECISIONS = ("fp32", "fp16", "int8")
BACKENDS = ("opencv", "openvino")


def benchmark_precision(run_directory: Path, precision: str, model_path: Path) -> None:
    start = time.perf_counter()
    export = dnnpipe.export_model(run_directory, model_path, precision=precision, force=True)
    export_seconds = time.perf_counter() - start
    accuracies = [
        dnnpipe.evaluate(export.path, run_directory, backend).accuracy for backend in BACKENDS
    ]
    speedups = []
    if export.drop:
        speedups = [
            speed.images_per_second / speed.fp32_images_per_second for speed in export.speeds
        ]
    print_row(
        export.metadata.architecture,
        precision.upper(),
        f"{export.size / 1e6:.1f}",
        f"{export_seconds:.0f}",
        len(export.drop.float_layers) if precision == "int8" else "",
        *(f"{accuracy:.1%}" for accuracy in accuracies),
        *(f"{speedup:.1f}" for speedup in speedups),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    options = parser.parse_args()

    print_header(
        "Network",
        "File",
        "MB",
        "Export s",
        "Layers in float",
        *(f"Test {backend}" for backend in BACKENDS),
        *(f"Speed {backend}" for backend in BACKENDS),
    )
    with tempfile.TemporaryDirectory() as work_directory:
        for run_directory in options.runs:
            for precision in PRECISIONS:
                benchmark_precision(run_directory, precision, Path(work_directory, "model.onnx"))


if __name__ == "__main__":
    main()
