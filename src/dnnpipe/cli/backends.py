"""dnnpipe backends, dnnpipe bench and dnnpipe build-cuda"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dnnpipe.cli.common import Model, TableOrJson, print_line, suggest_command

BenchmarkInputs = Annotated[
    list[str] | None,
    Argument(
        metavar="INPUT...",
        help="Typical images, directories or globs. The default is a synthetic 640x480 JPEG.",
    ),
]
ComputeCapabilities = Annotated[
    str | None,
    Option(
        metavar="8.6,9.0",
        help="The CUDA compute capabilities to build for. The default is this machine's GPUs'.",
    ),
]
BuildDirectory = Annotated[
    Path, Option(metavar="DIR", help="The build directory. An interrupted build resumes there.")
]
Install = Annotated[bool, Option(help="Replace this environment's OpenCV with the new wheel.")]


def backends(format: TableOrJson = "table") -> None:
    """List the backends and targets that work here, and why the others do not."""
    from dnnpipe.infer.probe import list_backends
    from dnnpipe.reporting.backends import format_backend_table

    statuses = list_backends()
    if format == "json":
        print(json.dumps([asdict(status) for status in statuses], indent=1), flush=True)
    else:
        print(format_backend_table(statuses), flush=True)
    suggest_command("bench", "MODEL.onnx")


def bench(model: Model, inputs: BenchmarkInputs = None, format: TableOrJson = "table") -> None:
    """Measure a model's latency and throughput on every working backend."""
    from dnnpipe.infer.benchmark import bench
    from dnnpipe.reporting.backends import format_benchmark_table

    results = bench(model, inputs or [])
    if format == "json":
        print(json.dumps([asdict(result) for result in results], indent=1), flush=True)
    else:
        print(format_benchmark_table(results), flush=True)
    fastest = max(results, key=lambda result: result.pictures_per_second)
    backend_flags = ["--backend", fastest.backend, "--target", fastest.target]
    suggest_command("classify", model, inputs[0] if inputs else "IMAGES", *backend_flags)


def build_cuda(
    arch: ComputeCapabilities = None,
    out: BuildDirectory = Path("opencv-cuda"),
    install: Install = True,
) -> None:
    """Build and install OpenCV with CUDA, which no published wheel has."""
    from dnnpipe.workflows.cuda_build import build_wheel, install_wheel

    wheel = build_wheel(out, arch)
    print_line(f"wrote {wheel}")
    if install:
        install_wheel(wheel)
        print_line("installed it; the rest of that directory is no longer needed")
        suggest_command("backends")
