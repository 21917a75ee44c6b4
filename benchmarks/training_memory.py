"""Measure the peak memory of `dnnpipe train` on many photos, made from a few. Linux only."""

import argparse
import resource
import subprocess
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
from common import DNNPIPE_COMMAND, create_cold_cache_environment

MAX_CROP_MARGIN = 15


def write_random_crops(data: Path, output_directory: Path, image_count: int) -> None:
    """Each image is a different crop of an original, so that none is detected as a duplicate."""
    paths = sorted(data.glob("*/*.jpg"))
    generator = np.random.default_rng(0)
    for path_index, path in enumerate(paths):
        original = cv2.imread(str(path))
        class_directory = output_directory / path.parent.name
        class_directory.mkdir(parents=True, exist_ok=True)
        for index in range(path_index, image_count, len(paths)):
            top, bottom, left, right = generator.integers(1, MAX_CROP_MARGIN + 1, size=4)
            cv2.imwrite(str(class_directory / f"{index}.jpg"), original[top:-bottom, left:-right])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to dnnpipe train.")
    parser.add_argument("data", type=Path, help="a directory with a subdirectory for each class")
    parser.add_argument("--count", type=int, default=100_000, help="the number of photos to make")
    options, train_flags = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as work_directory:
        data = Path(work_directory, "data")
        run_directory = Path(work_directory, "run")
        write_random_crops(options.data, data, options.count)
        command = [*DNNPIPE_COMMAND, "train", data, "--out", run_directory, *train_flags]
        variables = create_cold_cache_environment(Path(work_directory))
        start = time.perf_counter()
        subprocess.run(command, env=variables, check=True)
        seconds = time.perf_counter() - start
    peak_gigabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
    print(f"{options.count} photos: {seconds:.0f} s, peak resident memory {peak_gigabytes:.2f} GB")


if __name__ == "__main__":
    main()
