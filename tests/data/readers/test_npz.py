import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dnnpipe.data.dataset import open_dataset
from dnnpipe.errors import DatasetError
from tests.data.helpers import CLASS_NAMES, IMAGES, list_samples
from tests.helpers import write_file


@given(
    keys=st.sampled_from(
        [("x", "y"), ("images", "labels"), ("arr_0", "arr_1"), ("X_train", "trainY")]
    ),
    convert=st.sampled_from([np.uint8, np.int64, np.float64, lambda x: np.float32(x) / 255]),
    is_channels_first=st.booleans(),
    label_form=st.sampled_from(["indices", "column", "one_hot", "names"]),
)
def test_common_keys_dtypes_and_layouts_are_read(keys, convert, is_channels_first, label_form):
    indices, rgb = np.arange(6) % 3, convert(IMAGES[..., ::-1])
    labels = {
        "indices": indices,
        "column": indices[:, None].astype(float),
        "one_hot": np.eye(3)[indices],
        "names": np.array(CLASS_NAMES)[indices],
    }[label_form]
    arrays = {keys[0]: rgb.transpose(0, 3, 1, 2) if is_channels_first else rgb, keys[1]: labels}
    with tempfile.TemporaryDirectory() as directory:
        np.savez(Path(directory, "data.npz"), **arrays, class_names=CLASS_NAMES)
        [samples] = open_dataset(Path(directory, "data.npz")).values()
    assert [sample.label for sample in samples] == CLASS_NAMES * 2
    np.testing.assert_array_equal([sample.source for sample in samples], IMAGES)


def test_splits_and_multi_hot_labels_are_read(tmp_path):
    gray, multi_hot = IMAGES[:2, ..., 0], [[1, 1], [0, 0]]
    np.savez(
        tmp_path / "d.npz",
        train_images=gray,
        train_labels=multi_hot,
        x_val=gray,
        y_val=multi_hot,
        x_test=gray,
    )
    assert list_samples(tmp_path) == {
        split: [(f"{split}#0", ("0", "1")), (f"{split}#1", ())] for split in ("train", "validation")
    }


@pytest.mark.parametrize(
    ("arrays", "expected_text"),
    [
        ({"x": IMAGES, "y": np.array([{}] * 6)}, "Python objects"),
        ({"x": IMAGES / 64 - 2, "y": range(6)}, "normalized"),
        ({"x": IMAGES, "y": range(5)}, "shape \\(5,\\)"),
        ({"x": IMAGES, "y": np.arange(6) / 4}, "whole numbers"),
        ({"x": IMAGES.reshape(6, -1), "y": range(6)}, "3072 values"),
        ({"photos": IMAGES}, "x and y"),
    ],
)
def test_invalid_arrays_name_the_cause(arrays, expected_text, tmp_path):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(DatasetError, match=expected_text):
        open_dataset(tmp_path / "d.npz")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_corrupted_array_is_reported_as_damage(save, tmp_path):
    path = tmp_path / "d.npz"
    save(path, x=IMAGES, y=range(6))
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0xFF
    with pytest.raises(DatasetError, match="damaged"):
        open_dataset(write_file(path, data))
