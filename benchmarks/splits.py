"""The fixed test split that every benchmark uses for a dataset that has none, such as trashnet."""

import argparse
import hashlib
import shutil
from collections import Counter
from pathlib import Path

SEED = 0
TEST_FRACTION = 0.2


def ensure_test_split(data: Path, output_directory: Path) -> Path:
    """Return `data` if it has train/. Otherwise copy it into train/ and test/ directories."""
    if (data / "train").is_dir():
        return data
    paths = sorted(data.glob("*/*.jpg"))
    content_hashes = {path: hashlib.sha256(path.read_bytes()).digest() for path in paths}
    hash_counts = Counter(content_hashes.values())
    for class_directory in {path.parent for path in paths}:
        class_paths = [path for path in paths if path.parent == class_directory]
        class_paths.sort(key=_compute_shuffle_key)
        # An image that has a duplicate, under any label, stays in the training split with it.
        unique_paths = [path for path in class_paths if hash_counts[content_hashes[path]] == 1]
        test_paths = set(unique_paths[: round(len(class_paths) * TEST_FRACTION)])
        for path in class_paths:
            split = "test" if path in test_paths else "train"
            destination = output_directory / split / class_directory.name
            destination.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, destination)
    return output_directory


def _compute_shuffle_key(path: Path) -> bytes:
    return hashlib.sha256(f"{SEED}:{path.parent.name}/{path.name}".encode()).digest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    print(ensure_test_split(options.data, options.out))


if __name__ == "__main__":
    main()
