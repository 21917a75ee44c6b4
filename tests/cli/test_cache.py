import json
import shutil
from typing import get_args

import pytest

import dnnpipe
from dnnpipe.utils.cache import CacheName, get_cache_directory
from dnnpipe.utils.files import create_staging_directory
from tests.helpers import read_weights, run_cli, write_file

OPTIONS = {"model": "mlp:192-8-3", "epochs": 1}


@pytest.fixture(autouse=True)
def cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def get_byte_counts():
    rows = json.loads(run_cli("cache", "info", "--format", "json").stdout)
    return {row["name"]: row["byte_count"] for row in rows}


def test_clear_removes_every_copy_and_nothing_else(colors, model, cache_root, tmp_path):
    assert run_cli("cache", "clear").returncode == 0
    assert not cache_root.exists()
    archive = shutil.make_archive(tmp_path / "data", "zip", colors)
    run = dnnpipe.train_model(archive, tmp_path / "a", **OPTIONS)
    run_cli("classify", model, colors / "test", "--backend", "openvino")
    other_file = write_file(cache_root / "other-program" / "file", b"theirs")
    (get_cache_directory("archives") / "link").symlink_to(other_file.parent)
    used_caches = {name for name, byte_count in get_byte_counts().items() if byte_count}
    assert used_caches == {"pictures", "archives", "openvino", "splits"}
    assert str(get_cache_directory("pictures")) in run_cli("cache", "info").stdout

    assert run_cli("cache", "clear").returncode == 0
    assert get_byte_counts() == dict.fromkeys(get_args(CacheName), 0)
    assert [path for path in cache_root.rglob("*") if not path.is_dir()] == [other_file]
    assert read_weights(dnnpipe.train_model(archive, tmp_path / "b", **OPTIONS)) == read_weights(
        run
    )


def test_clear_reports_what_a_running_command_is_writing():
    with create_staging_directory(get_cache_directory("archives")) as staging_directory:
        unpacked_file = write_file(staging_directory / "1.png", b"1234")
        result = run_cli("cache", "clear")
        assert (result.returncode, unpacked_file.exists()) == (1, True)
    assert "4 bytes remain" in result.stderr
