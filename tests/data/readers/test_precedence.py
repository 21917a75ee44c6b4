import json
import sys

import pytest

from dnnpipe.data.dataset import open_dataset
from dnnpipe.errors import DatasetError, MissingExtraError
from tests.data.helpers import list_samples, read_directory, write_tree
from tests.helpers import write_file

CLASS_DIRECTORIES = [f"{name}/{name}_{index}.jpg" for name in ("walk", "run") for index in range(4)]


def serialize_rows(paths, **columns):
    rows = [
        {"image": path, **{key: values[index % 2] for key, values in columns.items()}}
        for index, path in enumerate(paths)
    ]
    return "\n".join(map(json.dumps, rows))


def test_class_directories_take_their_split_from_a_table_beside_them(tmp_path):
    for name in ("cat/1.jpg", "dog/2.jpg", "dog/3.jpg"):
        write_file(tmp_path / name, b"")
    write_file(tmp_path / "train.txt", b"cat/1.jpg 0\ndog/2.jpg 1\n")
    write_file(tmp_path / "test.txt", b"dog/3.jpg 1\n")
    labels = {
        split: [sample.label for sample in samples]
        for split, samples in open_dataset(tmp_path).items()
    }
    assert labels == {"train": ["cat", "dog"], "test": ["dog"]}


@pytest.mark.parametrize(
    "text", ["picture,kind\n1.jpg,Cat\n2.jpg,dog\n3.jpg,cat", "image_id,dx\n1,x\n2,y\n3,x"]
)
def test_a_table_that_contradicts_the_directories_is_ambiguous(tmp_path, text):
    with pytest.raises(DatasetError, match=r"directories.*t\.csv"):
        read_directory(tmp_path, {"a/1.jpg": "", "a/2.jpg": "", "b/3.jpg": "", "t.csv": text})


def test_class_directories_override_a_table_with_the_same_classes(tmp_path):
    files = {"a/1.jpg": "", "a/2.jpg": "", "b/3.jpg": "", "t.csv": "path,label\n1.jpg,b\n2.jpg,a\n"}
    assert [label for _, label in read_directory(tmp_path, files)["all"]] == ["a", "a", "b"]
    with pytest.raises(DatasetError, match=r"directories.*t\.csv"):
        read_directory(tmp_path, {"t.csv": "path,label\n1.jpg,x\n2.jpg,y\n3.jpg,x\n"})


@pytest.mark.parametrize(
    "content",
    [
        serialize_rows(CLASS_DIRECTORIES, label="xy", confidence=[0.5, 0.9]),
        serialize_rows(CLASS_DIRECTORIES, license=["cc0", "mit"]),
        serialize_rows(CLASS_DIRECTORIES[:2], label="xy"),
        '{"epoch": 1}\n{"epo',
    ],
)
def test_a_stray_file_does_not_override_class_directories(content, tmp_path):
    write_tree(tmp_path, dict.fromkeys(CLASS_DIRECTORIES, b"") | {"metadata.jsonl": content})
    assert sorted(list_samples(tmp_path)["all"]) == sorted(
        (path, (path.split("/")[0],)) for path in CLASS_DIRECTORIES
    )


def test_a_table_whose_extra_is_missing_does_not_hide_class_directories(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    write_tree(tmp_path, {"a/1.jpg": b"", "b/1.jpg": b"", "notes.xlsx": b""})
    assert [sample.label for sample in open_dataset(tmp_path)["all"]] == ["a", "b"]
    with pytest.raises(MissingExtraError):
        open_dataset(tmp_path / "notes.xlsx")
