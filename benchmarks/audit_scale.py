"""Measure the time and the peak memory of `audit` on many small generated images.

With `--random-features`, the network is left out. Its time is the same for every image, and on two
cores it would take over an hour for 100,000.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
from common import print_row

import dnnpipe
from dnnpipe.auditing.extractor import FeatureExtractor

CLASS_COUNT = 100
FEATURE_COUNT = 3456


def create_random_features(extractor, images, digests):
    generator = np.random.default_rng(list(digests[0]))
    return generator.standard_normal((len(images), FEATURE_COUNT), np.float32).astype(np.float16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("count", type=int)
    parser.add_argument("--random-features", action="store_true")
    options = parser.parse_args()

    if options.random_features:
        FeatureExtractor.extract_features = create_random_features
    with tempfile.TemporaryDirectory() as directory:
        data = Path(directory, "data.npz")
        images = np.random.default_rng(0).integers(256, size=(options.count, 8, 8, 3), dtype="u1")
        np.savez(data, images=images, labels=np.arange(options.count) % CLASS_COUNT)
        start = time.process_time()
        dnnpipe.audit(data, report=Path(directory, "review.html"))
        peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        print_row(options.count, f"{time.process_time() - start:.0f} CPU s", f"{peak_megabytes} MB")


if __name__ == "__main__":
    main()
