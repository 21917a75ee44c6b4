import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from dnnpipe.data.dataset import open_dataset
from dnnpipe.data.readers.idx import read_idx
from dnnpipe.errors import DatasetError
from tests.helpers import SHARED, encode_idx, needs_shared, write_file

IMAGE_ARRAYS = arrays(np.uint8, array_shapes(min_dims=3, max_dims=3))


@pytest.fixture
def directory(tmp_path):
    write_file(tmp_path / "train-images.idx3-ubyte", encode_idx(np.zeros((3, 4, 5))))
    write_file(
        tmp_path / "train-labels-idx1-ubyte.gz", encode_idx(np.array([2, 0, 1]), packed=True)
    )
    return tmp_path


@given(IMAGE_ARRAYS, st.booleans())
def test_encoded_images_are_read_back(tmp_path_factory, images, packed):
    path = write_file(tmp_path_factory.getbasetemp() / "idx", encode_idx(images, packed))
    assert np.array_equal(read_idx(path, 3), images)


@given(IMAGE_ARRAYS, st.booleans(), st.floats(0, 0.99))
def test_any_truncation_is_rejected(tmp_path_factory, images, packed, fraction):
    data = encode_idx(images, packed)
    path = write_file(tmp_path_factory.getbasetemp() / "idx", data[: int(len(data) * fraction)])
    with pytest.raises(DatasetError, match=r"truncated|not an IDX file"):
        read_idx(path, 3)


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        (None, ["2", "0", "1"]),
        (b"a\nb\nc", ["c", "a", "b"]),
        ("\ufeffé \r\n\r\nb\r\nc\r\n".encode(), ["c", "é", "b"]),
    ],
)
def test_class_names_come_from_classes_txt(directory, text, labels):
    if text:
        write_file(directory / "classes.txt", text)
    assert [sample.label for sample in open_dataset(directory)["train"]] == labels


@pytest.mark.parametrize(
    ("name", "data", "expected_text"),
    [
        ("classes.txt", b"a\nb", "names 2 classes"),
        ("classes.txt", b"a\nb\na", "twice"),
        ("classes.txt", "a\nb\nc".encode("utf-16"), "not UTF-8"),
        ("t10k-images-idx3-ubyte", b"", "no labels file"),
        ("train-labels-idx1-ubyte.gz", encode_idx(np.zeros(2)), "3 images, but .* 2 labels"),
        ("train-images.idx3-ubyte", b"\0\0\x08\x03" + b"\xff" * 12, "4 GiB"),
    ],
)
def test_bad_files_name_their_cause(directory, name, data, expected_text):
    write_file(directory / name, data)
    with pytest.raises(DatasetError, match=expected_text):
        open_dataset(directory)


@needs_shared
def test_mnist_is_read():
    splits = open_dataset(SHARED / "mnist")
    assert (len(splits["train"]), len(splits["test"])) == (60_000, 10_000)
    assert [sample.label for sample in splits["test"][:3]] == ["7", "2", "1"]
