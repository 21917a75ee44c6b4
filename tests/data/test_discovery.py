import os
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dnnpipe import Classifier, Failure
from dnnpipe.data.discovery import find_images, get_natural_sort_key
from dnnpipe.errors import PictureError
from tests.helpers import create_color_image, write_file


@pytest.fixture
def directory(tmp_path):
    root = tmp_path / "photos [2024]"
    for name in ("10.JPG", "2.png", "bare", "sub/1.png", "._2.png", "__MACOSX/2.png", ".git/1.png"):
        write_file(root / name, create_color_image("red"))
    write_file(root / "notes.txt", b"text")
    write_file(root / "Thumbs.db", b"\xd0\xcf")
    return root


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("", ["2.png", "10.JPG", "bare", "sub/1.png"]),
        ("*", ["2.png", "10.JPG", "bare", "sub/1.png"]),
        ("**", ["2.png", "10.JPG", "bare", "sub/1.png"]),
        ("*.png", ["2.png"]),
        ("**/*.png", ["2.png", "sub/1.png"]),
        ("notes.txt", ["notes.txt"]),
    ],
)
def test_files_directories_and_globs_are_expanded(directory, pattern, expected):
    paths = find_images(str(directory / pattern))
    assert [Path(path).relative_to(directory).as_posix() for path in paths] == expected


def test_symlink_loops_terminate(directory):
    (directory / "sub" / "up").symlink_to(directory)
    (directory / "self").symlink_to(directory / "self")
    (directory / "sub" / "again").symlink_to(directory)
    assert len(list(find_images(directory))) == 4
    assert len(list(find_images(f"{directory}/**/*.png"))) == 2


def test_finding_nothing_is_an_error(directory):
    (directory / "empty").mkdir()
    with pytest.raises(PictureError, match="directory"):
        list(find_images(directory / "empty"))
    with pytest.raises(PictureError, match="pattern"):
        list(find_images(str(directory / "*.gif")))


@given(st.lists(st.text("aB0 19._", max_size=6)))
def test_natural_order_compares_numbers_as_numbers(names):
    def get_reference_key(name):
        parts = re.split(r"([0-9]+)", name.casefold())
        return [int(part) if index % 2 else part for index, part in enumerate(parts)], name

    assert sorted(names, key=get_natural_sort_key) == sorted(names, key=get_reference_key)


def test_an_unlistable_directory_is_one_failure(color_model, directory, monkeypatch):
    def scan_with_denial(path, scandir=os.scandir):  # Permissions do not bind root.
        if Path(path).name == "sub":
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scan_with_denial)
    *predictions, failure = Classifier(color_model).classify_many(directory)
    assert (len(predictions), failure) == (3, Failure(str(directory / "sub"), "Permission denied"))
