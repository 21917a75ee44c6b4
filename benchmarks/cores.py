"""Time files to labels on 1, 2, 4 and more cores, beside the network alone."""

import argparse
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from common import measure_seconds, print_header, print_row, repeat_to_length

ROUND_COUNT = 3
# More than a stream runs one by one, before it loads the engines for batches.
WARMUP_IMAGE_COUNT = 400
IMAGES_PER_CORE = 200
NETWORK_SECONDS = 1


def measure_rates(
    cores: list[int], model: Path, backend: str, paths: list[str]
) -> tuple[float, float]:
    """Images per second from files and from the network alone, in a process on those cores."""
    os.sched_setaffinity(0, cores)
    import dnnpipe  # OpenCV counts the cores once.
    from dnnpipe.infer.throughput import measure_throughput

    classifier = dnnpipe.Classifier(model, backend)
    list(classifier.classify_many(repeat_to_length(paths, WARMUP_IMAGE_COUNT)))
    paths = repeat_to_length(paths, IMAGES_PER_CORE * len(cores))
    seconds = statistics.median(
        measure_seconds(lambda: list(classifier.classify_many(paths))) for _ in range(ROUND_COUNT)
    )
    return len(paths) / seconds, measure_throughput(classifier._session, NETWORK_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("photos", type=Path, help="a directory of JPEG files")
    parser.add_argument("--backends", nargs="+", default=["opencv", "openvino"])
    options = parser.parse_args()
    paths = sorted(map(str, options.photos.rglob("*.jpg")))
    cores = sorted(os.sched_getaffinity(0))
    core_counts = sorted({min(2**power, len(cores)) for power in range(len(cores))})

    print_header("Backend", "Cores", "Images/s", "Speedup", "Speedup of the network alone")
    for backend in options.backends:
        rates = []
        for count in core_counts:
            with ProcessPoolExecutor(1, get_context("spawn")) as executor:
                arguments = cores[:count], options.model, backend, paths
                rates.append(executor.submit(measure_rates, *arguments).result())
            speedups = (
                f"{now / first:.1f}" for now, first in zip(rates[-1], rates[0], strict=True)
            )
            print_row(backend, count, f"{rates[-1][0]:.0f}", *speedups)


if __name__ == "__main__":
    main()
