import pytest

from dnnpipe.data.dataset import open_dataset
from dnnpipe.errors import DatasetError
from tests.data.helpers import write_tree
from tests.helpers import write_file


def list_labels(root, *names):
    for name in names:
        write_file(root / name, b"listing a dataset decodes nothing")
    return {
        split: [sample.label for sample in samples] for split, samples in open_dataset(root).items()
    }


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["10/a.jpg", "2/a.jpg", "2/deep/b.JPG"], {"all": ["2", "2", "10"]}),
        (["not_valid/a.jpg", "valid/a.jpg"], {"all": ["not_valid", "valid"]}),
        (["bus/a.jpg", "train/a.jpg"], {"all": ["bus", "train"]}),
        (["é, 猫/a.jpg", ".ipynb_checkpoints/a.jpg", "__MACOSX/x/a.jpg"], {"all": ["é, 猫"]}),
        (
            ["Train/x/a.jpg", "Train/y/a.jpg", "valid/y/a.jpg", "seg_test/x/a.jpg"],
            {"train": ["x", "y"], "validation": ["y"], "test": ["x"]},
        ),
        (
            ["kaggle/seg_train/seg_train/x/a.jpg", "kaggle/dev/y/a.jpg"],
            {"train": ["x"], "validation": ["y"]},
        ),
        (["x/train/a.jpg", "x/test/a.jpg", "y/train/a.jpg"], {"train": ["x", "y"], "test": ["x"]}),
        (["dog/indoors/a.jpg", "dog/outdoors/a.jpg"], {"all": ["dog", "dog"]}),
        (["train/x/a.jpg", "test/unlabelled.jpg", "docs/a.txt"], {"train": ["x"]}),
    ],
)
def test_directory_layouts_give_splits_and_labels(tmp_path, names, expected):
    assert list_labels(tmp_path, *names) == expected


@pytest.mark.parametrize(
    ("names", "expected_text"),
    [
        (["a.jpg"], "no labeled images"),
        (["train/a.jpg", "test/a.jpg"], "no class directories"),
        (["train/x/a.jpg", "extra/x/a.jpg"], "splits or classes"),
        (["goods_train/day/a.jpg", "night_train/day/a.jpg"], "both are named like a train"),
        (["two\nlines/a.jpg"], "control character"),
    ],
)
def test_ambiguous_layouts_are_rejected(tmp_path, names, expected_text):
    with pytest.raises(DatasetError, match=expected_text):
        list_labels(tmp_path, *names)


def test_skipped_files_and_directories_are_logged(tmp_path, logs):
    list_labels(tmp_path, "x/a.jpg", "loose.jpg", "empty/a.txt")
    assert "empty: it holds no images" in logs.text
    assert "1 image(s) directly in" in logs.text


@pytest.mark.parametrize(
    ("prefix", "directory"),
    [
        ("", "no_label"),
        ("", "test1"),
        ("", "Unlabelled"),
        ("", "runs/classify/exp"),
        ("train/", "test1"),
        ("train/", "test/unknown"),
        ("train/", "train/no_label"),
        ("train/", "runs/classify"),
        ("seg_train/seg_train/", "seg_pred/seg_pred"),
    ],
)
def test_an_unlabeled_directory_is_reported_and_left_out(prefix, directory, tmp_path, logs):
    names = [f"{prefix}cat/1.jpg", f"{prefix}runs/1.jpg" if prefix else "dog/1.jpg"]
    [samples] = open_dataset(
        write_tree(tmp_path, dict.fromkeys([*names, f"{directory}/1.jpg"], b""))
    ).values()
    assert [sample.name for sample in samples] == names
    assert f"left out {tmp_path / directory.split('/')[0]}" in logs.text


def test_no_label_is_a_class_beside_other_label_classes(tmp_path):
    write_tree(tmp_path, {"no_label/1.jpg": b"", "torn_label/1.jpg": b""})
    assert [sample.label for sample in open_dataset(tmp_path)["all"]] == ["no_label", "torn_label"]
