import sys

import pytest

from dnnpipe.utils.cache import get_cache_directory


def test_xdg_cache_home_sets_the_cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert get_cache_directory("pictures") == tmp_path / "dnnpipe" / "pictures"


@pytest.mark.skipif(sys.platform != "linux", reason="other platforms have other defaults")
def test_the_default_cache_directory_is_in_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert get_cache_directory("archives") == tmp_path / ".cache" / "dnnpipe" / "archives"
    assert not list(tmp_path.iterdir())
