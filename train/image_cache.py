"""Decoded and resized images, cached on disk from one run to the next.

A cache file holds the pixels of every image; then, for each image, its file signature, a digest of
its pixels and a digest of its file's content; and last the number of images. The file is never
modified, only replaced, so a run that has it open is safe from other runs.
"""

import hashlib
import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import BinaryIO, NamedTuple

import cv2
import filelock
import numpy as np
import PIL

from dnnpipe.data.image.decode import ImageArray, read_file
from dnnpipe.data.image.resize import ResizeConfig
from dnnpipe.data.sample import Sample, hash_content
from dnnpipe.errors import OutputError, PictureError
from dnnpipe.utils.cache import evict_least_recently_used, get_cache_directory
from dnnpipe.utils.files import create_staging_directory
from dnnpipe.utils.logging import logger
from dnnpipe.utils.parallel import get_core_count, map_in_order
from dnnpipe.utils.progress import track_progress

# Increment it with any change to the file format, or to the result of `ResizeConfig.preprocess`.
_CACHE_VERSION = 2
# What the cache files of other datasets and sizes may take in total.
_MAX_OTHER_CACHE_BYTES = 8 * 2**30
_FILE_SUFFIX = ".pixels"
_DIGEST_BYTES = 16
_DIGESTS_PER_IMAGE = 3
_IMAGE_COUNT_BYTES = 8
_IMAGES_PER_READ = 256
# The size of one worker's job.
_MAX_CHUNK_BYTES = 2**21
_MAX_CHUNK_IMAGES = 64


class ImageCache:
    """An open cache file. A truncated one has no images.

    Attributes:
        shape: N x H x W x C.
        indices_by_signature: The index of the image that has each file signature.
        pixel_digests: For each image, a digest that its exact copies share.
        content_digests: For each image, a digest that does not depend on its name or resizing.
    """

    def __init__(self, file: BinaryIO, image_shape: tuple[int, int, int]):
        self._file = file
        file_size = file.seek(0, os.SEEK_END)
        file.seek(max(file_size - _IMAGE_COUNT_BYTES, 0))
        image_count = int.from_bytes(file.read(), "little")
        entry_bytes = _DIGESTS_PER_IMAGE * _DIGEST_BYTES
        if file_size != image_count * (math.prod(image_shape) + entry_bytes) + _IMAGE_COUNT_BYTES:
            image_count = 0
        self.shape = (image_count, *image_shape)

        file.seek(math.prod(self.shape))
        table = file.read(image_count * entry_bytes)
        offsets = range(0, len(table), _DIGEST_BYTES)
        digests = [table[offset : offset + _DIGEST_BYTES] for offset in offsets]
        signatures = digests[::_DIGESTS_PER_IMAGE]
        self.indices_by_signature = {signature: i for i, signature in enumerate(signatures)}
        self.pixel_digests = digests[1::_DIGESTS_PER_IMAGE]
        self.content_digests = digests[2::_DIGESTS_PER_IMAGE]

    def __getitem__(self, indices: Sequence[int]) -> ImageArray:
        # Mapped again for each read: every page of a lasting map would count as resident memory.
        return np.asarray(np.memmap(self._file, np.uint8, "r", shape=self.shape)[indices])

    def iterate_batches(self, indices: Sequence[int]) -> Iterator[ImageArray]:
        for start in range(0, len(indices), _IMAGES_PER_READ):
            yield self[indices[start : start + _IMAGES_PER_READ]]

    def iterate_images(self, indices: Sequence[int]) -> Iterator[ImageArray]:
        return chain.from_iterable(self.iterate_batches(indices))

    def __del__(self) -> None:
        self._file.close()


class CachedImages(NamedTuple):
    cache: ImageCache
    results: list[int | PictureError]
    """For each sample, its index in `cache`, or the error from reading it."""


class _DecodedImage(NamedTuple):
    pixels: ImageArray
    content_digest: bytes


def load_cached_images(
    samples: list[Sample],
    resize_config: ResizeConfig,
    dataset_path: Path,
    fallback_directory: Path,
    max_other_cache_bytes: int = _MAX_OTHER_CACHE_BYTES,
) -> CachedImages:
    """Open the cache of `samples`, and decode only the files that are new or have changed.

    If the cache directory cannot be written, an unnamed file in `fallback_directory` is used.
    """
    writer = _CacheWriter(samples, resize_config)
    key = ascii([dataset_path, resize_config, cv2.__version__, PIL.__version__, _CACHE_VERSION])
    try:
        path = get_cache_directory("pictures") / f"{_hash_bytes(key.encode()).hex()}{_FILE_SUFFIX}"
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        lock = filelock.FileLock(path.with_suffix(".lock")).acquire()
    except (OSError, RuntimeError):  # Containers often have no home directory, or a read-only one.
        fallback_directory.mkdir(parents=True, exist_ok=True)
        temporary_file = tempfile.TemporaryFile(dir=fallback_directory)  # noqa: SIM115
        results = writer.write(temporary_file, fallback_directory)
        return CachedImages(ImageCache(temporary_file, resize_config.shape), results)
    with lock:
        path.touch()
        old_cache = ImageCache(path.open("rb"), resize_config.shape)
        if (cached_results := writer.look_up(old_cache)) is not None:
            return CachedImages(old_cache, cached_results)
        other_paths = (other for other in path.parent.glob(f"*{_FILE_SUFFIX}") if other != path)
        evict_least_recently_used(other_paths, max_other_cache_bytes, _remove_unlocked_file)
        # The pixels may not fit in memory, so they are streamed and not given to `write_files`.
        with create_staging_directory(path.parent) as staging_directory:
            staged_path = staging_directory / path.name
            with staged_path.open("w+b") as file:
                results = writer.write(file, path.parent, old_cache)
            del old_cache  # Windows cannot replace an open file.
            staged_path.replace(path)
        return CachedImages(ImageCache(path.open("rb"), resize_config.shape), results)


class _CacheWriter:
    def __init__(self, samples: list[Sample], resize_config: ResizeConfig):
        self._entries = [(sample, _compute_signature(sample)) for sample in samples]
        self._resize_config = resize_config
        self._image_bytes = math.prod(resize_config.shape)

    def look_up(self, cache: ImageCache) -> list[int | PictureError] | None:
        """The result for each sample, or None if `cache` lacks an image that can be read."""
        results: list[int | PictureError] = []
        for sample, signature in self._entries:
            if signature in cache.indices_by_signature:
                results.append(cache.indices_by_signature[signature])
            elif isinstance(error := self._decode_sample(sample), PictureError):
                results.append(error)
            else:
                return None
        return results

    def write(
        self, file: BinaryIO, directory: Path, old_cache: ImageCache | None = None
    ) -> list[int | PictureError]:
        """Write every readable image to `file`, which is in `directory`."""
        self._validate_disk_space(directory)
        old_indices = old_cache.indices_by_signature if old_cache else {}
        new_samples = [
            sample for sample, signature in self._entries if signature not in old_indices
        ]
        if len(new_samples) < len(self._entries):
            logger.info(f"reading {len(new_samples)} new or changed image(s)")
        new_images = self._decode_in_parallel(new_samples)

        results: list[int | PictureError] = []
        table: list[bytes] = []
        image: _DecodedImage | PictureError
        for _, signature in track_progress(self._entries, len(self._entries), "reading"):
            if old_cache and signature in old_indices:
                index = old_indices[signature]
                image = _DecodedImage(old_cache[[index]], old_cache.content_digests[index])
            else:
                image = next(new_images)
            if isinstance(image, PictureError):
                results.append(image)
                continue
            pixel_bytes = image.pixels.tobytes()
            file.write(pixel_bytes)
            results.append(len(table))
            table.append(signature + _hash_bytes(pixel_bytes) + image.content_digest)
        next(new_images, None)  # Exhausting the iterator stops its workers.
        file.write(b"".join(table) + len(table).to_bytes(_IMAGE_COUNT_BYTES, "little"))
        file.flush()
        os.fsync(file.fileno())
        return results

    def _validate_disk_space(self, directory: Path) -> None:
        required_bytes = len(self._entries) * self._image_bytes
        if required_bytes > shutil.disk_usage(directory).free:
            raise OutputError(
                f"the decoded images need {required_bytes / 1e9:.1f} GB in {directory}, which has "
                f"less free space. Free some, set XDG_CACHE_HOME to a larger disk, "
                f"or use a smaller `size`"
            )

    def _decode_in_parallel(self, samples: list[Sample]) -> Iterator[_DecodedImage | PictureError]:
        chunk_size = min(max(_MAX_CHUNK_BYTES // self._image_bytes, 1), _MAX_CHUNK_IMAGES)

        def decode_chunk(start: int) -> list[_DecodedImage | PictureError]:
            return [self._decode_sample(sample) for sample in samples[start : start + chunk_size]]

        starts = range(0, len(samples), chunk_size)
        return chain.from_iterable(map_in_order(decode_chunk, starts, get_core_count()))

    def _decode_sample(self, sample: Sample) -> _DecodedImage | PictureError:
        try:
            source = read_file(sample.source) if isinstance(sample.source, Path) else sample.source
            pixels = self._resize_config.preprocess(source)
        except PictureError as error:
            return PictureError(str(error))  # Without the traceback, which holds the file's bytes.
        return _DecodedImage(pixels, hash_content(source)[:_DIGEST_BYTES])


def _compute_signature(sample: Sample) -> bytes:
    """A digest that changes when the image may have. Tools can restore an mtime, not a ctime."""
    if isinstance(sample.source, np.ndarray):
        return hash_content(sample.source)[:_DIGEST_BYTES]
    assert isinstance(sample.source, Path)
    try:
        status = sample.source.stat()
    except OSError:
        return b""
    fields = sample.name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return _hash_bytes(ascii(fields).encode())


def _hash_bytes(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:_DIGEST_BYTES]


def _remove_unlocked_file(path: Path) -> None:
    with filelock.FileLock(path.with_suffix(".lock"), timeout=0):
        path.unlink()
