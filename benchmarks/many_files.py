"""Measure peak memory and the time to the first result, on 1,000 and on 100,000 files."""

import argparse
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from common import DNNPIPE_COMMAND, print_header, print_row

FILE_COUNTS = (1000, 100_000)
# File systems limit the number of hard links to one file.
LINKS_PER_COPY = 1000


def fill_directory(directory: Path, image_path: Path, file_count: int) -> None:
    for index in range(file_count):
        path = directory / f"IMG_{index}{image_path.suffix}"
        if index % LINKS_PER_COPY == 0:
            link_target = shutil.copyfile(image_path, path)
        else:
            path.hardlink_to(link_target)


def benchmark_file_count(model_path: Path, image_path: Path, file_count: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        fill_directory(Path(directory), image_path, file_count)
        command = [*DNNPIPE_COMMAND, "classify", model_path, directory, "--format", "jsonl"]
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        process.stdout.readline()
        first_result_seconds = time.perf_counter() - start
        row_count = 1 + sum(1 for _ in process.stdout)
        assert row_count == file_count
        _, _, resource_usage = os.wait4(process.pid, 0)
    total_seconds = time.perf_counter() - start
    peak_megabytes = resource_usage.ru_maxrss / 1000
    print_row(
        f"{file_count:,}",
        f"{first_result_seconds:.2f}",
        f"{total_seconds:.1f}",
        f"{peak_megabytes:.0f}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("image", type=Path)
    options = parser.parse_args()

    print_header("Files", "First result, s", "All, s", "Peak MB")
    for file_count in FILE_COUNTS:
        benchmark_file_count(options.model, options.image, file_count)


if __name__ == "__main__":
    main()
