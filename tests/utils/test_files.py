import os

import pytest

from dnnpipe.errors import OutputError
from dnnpipe.utils.files import write_files


def test_a_failed_write_leaves_every_old_file_and_no_staged_file(tmp_path, monkeypatch):
    old_path = tmp_path / "old"
    old_path.write_bytes(b"old")
    calls = []

    def fail_second_sync(descriptor):
        calls.append(descriptor)
        if len(calls) == 2:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_second_sync)
    with pytest.raises(OutputError, match=r"new: No space left"):
        write_files({old_path: b"replaced", tmp_path / "new": b"new"})
    assert list(tmp_path.iterdir()) == [old_path]
    assert old_path.read_bytes() == b"old"
