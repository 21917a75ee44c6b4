import os
import time

from dnnpipe.data.archive_cache import MAX_CACHE_BYTES, extract_to_cache
from dnnpipe.data.dataset import open_dataset
from tests.data.helpers import encode_zip
from tests.helpers import write_file


def test_an_archive_is_extracted_again_only_if_it_changes(tmp_path, logs):
    path = write_file(tmp_path / "d.zip", encode_zip({"é/1.jpg": b"1", "猫/2.jpg": b"2"}))
    first_sample = open_dataset(path)["all"][0]
    assert open_dataset(path)["all"][0] == first_sample
    assert logs.text.count("unpacking") == 1
    assert first_sample.display_name == f"{path}: é/1.jpg"

    write_file(path, encode_zip({"a/1.jpg": b"", "b/1.jpg": b""}))
    assert [sample.label for sample in open_dataset(path)["all"]] == ["a", "b"]
    assert not first_sample.source.exists()


def test_only_idle_entries_beyond_the_size_limit_are_evicted(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def create_entry(name, byte_count):
        return extract_to_cache(write_file(tmp_path / name, b""), lambda directory: byte_count)

    idle_hours = {"newest": 1, "recent": 2, "idle": 25}
    entries = {name: create_entry(name, MAX_CACHE_BYTES) for name in idle_hours}
    for name, hours in idle_hours.items():
        last_use_time = time.time() - 3600 * hours
        os.utime(entries[name], (last_use_time, last_use_time))

    new_entry = create_entry("new", 0)
    assert set(new_entry.parent.iterdir()) == {entries["newest"], entries["recent"], new_entry}
