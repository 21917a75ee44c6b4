import os
import shutil

import numpy as np
import pytest

from dnnpipe import PictureError
from dnnpipe.data.dataset import open_dataset
from dnnpipe.data.image.decode import read_file
from dnnpipe.data.image.resize import ResizeConfig
from dnnpipe.errors import OutputError
from dnnpipe.train.image_cache import load_cached_images
from tests.helpers import create_color_image, encode_image, write_classes, write_file

RESIZE_CONFIG = ResizeConfig(width=8, height=6)


@pytest.fixture
def load_images(tmp_path, monkeypatch):
    """Checks the cache against direct decoding, and returns the names of the files it read."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    data = write_classes(tmp_path / "data", 30)
    read_names = set()

    def record_read(path):
        read_names.add(path.relative_to(data).as_posix())
        return read_file(path)

    monkeypatch.setattr("dnnpipe.train.image_cache.read_file", record_read)

    def load_and_check(resize_config=RESIZE_CONFIG, **options):
        read_names.clear()
        samples = open_dataset(data)["all"]
        cache, results = load_cached_images(
            samples, resize_config, data, tmp_path / "run", **options
        )
        for sample, result in zip(samples, results, strict=True):
            assert isinstance(result, PictureError) == ("broken" in sample.name)
            if isinstance(result, int):
                expected = resize_config.preprocess(sample.source)
                np.testing.assert_array_equal(cache[[result]][0], expected)
        return set(read_names)

    return load_and_check


def test_only_new_and_changed_files_are_decoded(load_images, tmp_path):
    changed = write_file(
        tmp_path / "data/red/3.png", encode_image(create_color_image("red"), "BMP")
    )
    assert len(load_images()) == 90
    assert load_images() == set()
    # The same size, in place, and with its time put back.
    before = changed.stat()
    changed.write_bytes(encode_image(create_color_image("blue"), "BMP"))
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    write_file(tmp_path / "data/red/broken.png", b"")
    write_file(tmp_path / "data/blue/new.png", create_color_image("blue", 77))
    (tmp_path / "data/green/0.png").unlink()
    assert load_images() == {"red/3.png", "red/broken.png", "blue/new.png"}
    (tmp_path / "data/blue/0.png").unlink()
    assert load_images() == {"red/broken.png"}


@pytest.mark.parametrize("truncated_bytes", [1, 8 * 6 * 3 + 48])
def test_a_truncated_cache_is_built_again(load_images, tmp_path, truncated_bytes):
    load_images()
    [file] = tmp_path.glob("cache/**/*.pixels")
    os.truncate(file, file.stat().st_size - truncated_bytes)
    assert len(load_images()) == 90


def test_old_caches_are_evicted(load_images, tmp_path):
    for width in (6, 7, 8):
        assert (
            len(load_images(ResizeConfig(width=width, height=6), max_other_cache_bytes=20_000))
            == 90
        )
    assert len(list(tmp_path.glob("cache/**/*.pixels"))) == 2
    assert load_images(ResizeConfig(width=7, height=6)) == set()
    assert (tmp_path / "cache/dnnpipe/pictures").stat().st_mode & 0o077 == 0


def test_without_a_cache_directory_nothing_is_left_behind(load_images, tmp_path):
    write_file(tmp_path / "cache", b"a file")
    assert len(load_images()) == len(load_images()) == 90
    assert not list((tmp_path / "run").iterdir())


def test_a_disk_that_is_too_small_is_detected_before_decoding(load_images, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda directory: usage)
    with pytest.raises(OutputError, match="XDG_CACHE_HOME"):
        load_images()
