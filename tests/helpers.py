"""Generated images, datasets and models, and a way to run the real command line."""

import gzip
import io
import json
import struct
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
from PIL import Image

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared/data is absent")

# BGR. Only the channel order tells red from blue, so swapping it anywhere fails the tests.
COLORS = {"blue": (200, 40, 40), "green": (40, 200, 40), "red": (40, 40, 200)}


def create_color_image(name, seed=0, size=(40, 32)):
    noise = np.random.default_rng(seed).integers(-35, 35, (size[1], size[0], 3))
    return (np.array(COLORS[name]) + noise).astype(np.uint8)


def create_scene(width, height, seed=0):
    """An image with detail at every scale, like a photo."""
    generator = np.random.default_rng(seed)
    layers = [
        cv2.resize(
            generator.uniform(0, 1, (n, n, 3)), (width, height), interpolation=cv2.INTER_CUBIC
        )
        * weight
        for n, weight in ((4, 150), (16, 70), (96, 35))
    ]
    return sum(layers).clip(0, 255).astype(np.uint8)


def encode_image(image, format="PNG", **options):
    """A Pillow image or a BGR array as a file's bytes."""
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image[..., ::-1] if image.ndim == 3 else image)
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def write_file(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_image(data) if isinstance(data, np.ndarray) else data)
    return path


def read_tree(directory):
    """The content of every file below `directory`, hidden ones too, by relative path."""
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def write_classes(root, count, first=0, size=(40, 32)):
    for name in COLORS:
        for i in range(first, first + count):
            write_file(root / name / f"{i}.png", create_color_image(name, i, size))
    return root


def write_stripes(root, count=300, classes=3):
    """An IDX dataset of noisy 6x6 images, in which the class is the row that is bright."""
    labels = np.arange(count) % classes
    images = np.random.default_rng(0).integers(0, 100, (count, 6, 6))
    images[np.arange(count), labels] += 150
    return write_idx(root, images, labels)


def write_idx(root, images, labels, split="train"):
    write_file(root / f"{split}-images-idx3-ubyte.gz", encode_idx(images, packed=True))
    write_file(root / f"{split}-labels-idx1-ubyte.gz", encode_idx(labels, packed=True))
    return root


def read_weights(run):
    return (run.path / "weights.safetensors").read_bytes()


def encode_idx(array, packed=False):
    header = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape)
    data = header + array.astype(np.uint8).tobytes()
    return gzip.compress(data) if packed else data


def edit_model(model, out, change):
    """A copy of a model file after `change(graph, metadata)`."""
    proto = onnx.load(model)
    metadata = json.loads(proto.metadata_props[0].value)
    change(proto.graph, metadata)
    proto.metadata_props[0].value = json.dumps(metadata)
    onnx.save(proto, out)
    return out


def run_cli(*arguments, python=sys.executable, module="dnnpipe", **options):
    command = [python, "-m", module, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", **options)


def read_documented_script(heading):
    """The Python block under a heading of docs/opencv.md."""
    page = (ROOT / "docs" / "opencv.md").read_text("utf-8")
    return page.split(f"## {heading}\n")[1].split("```python\n")[1].split("```")[0]


def write_video(path, names, size=(64, 48)):
    """A frame of each named color, at 10 frames per second."""
    path.parent.mkdir(parents=True, exist_ok=True)
    codec = cv2.VideoWriter.fourcc(*("MJPG" if path.suffix == ".avi" else "mp4v"))
    writer = cv2.VideoWriter(str(path), codec, 10, size)
    for number, name in enumerate(names):
        writer.write(create_color_image(name, number, size))
    writer.release()
    return path
