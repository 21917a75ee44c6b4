"""Sample images and dataset writers that the data tests share."""

import io
import struct
import zipfile
import zlib

import numpy as np
from PIL import ExifTags, Image

from dnnpipe.data.dataset import open_dataset
from tests.helpers import create_scene, write_file

PNG_HEADER_BYTES = 33
SCENE = create_scene(48, 32)
IMAGE_FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM"]
CLASS_NAMES = ["bird", "it's a cat", "dog, 猫 & <co>"]
IMAGES = np.array([create_scene(32, 32, seed) for seed in range(6)])
PILLOW_SCENE = Image.fromarray(SCENE[..., ::-1])


def get_mean_error(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual.astype(int) - expected).mean()


def insert_chunk(png, chunk_type, body, checksum=None):
    checksum = zlib.crc32(chunk_type + body) if checksum is None else checksum
    chunk = struct.pack(">I4s", len(body), chunk_type) + body + struct.pack(">I", checksum)
    return png[:PNG_HEADER_BYTES] + chunk + png[PNG_HEADER_BYTES:]


def read_directory(root, files):
    write_tree(root, files)
    return {
        split: [(sample.name, sample.label) for sample in samples]
        for split, samples in open_dataset(root).items()
    }


def encode_zip(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive_file:
        for name, content in files.items():
            archive_file.writestr(name, content)
    return data.getvalue()


def list_samples(path, **options):
    splits = open_dataset(path, **options)
    return {
        split: [(sample.name, sample.classes) for sample in samples]
        for split, samples in splits.items()
    }


def write_tree(root, files):
    for name, content in files.items():
        write_file(root / name, content.encode() if isinstance(content, str) else content)
    return root


def create_rotation_exif():
    """The EXIF block of an image that viewers rotate clockwise."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return exif.tobytes()
