import pickle

import numpy as np
import pytest

from dnnpipe.data.dataset import open_dataset
from dnnpipe.errors import DatasetError
from tests.data.helpers import CLASS_NAMES, IMAGES, write_tree
from tests.helpers import write_file


@pytest.mark.parametrize(
    ("coarse_label", "names"),
    [
        (b"", ["data_batch_1.bin", "test_batch.bin", "batches.meta.txt"]),
        (b"\7", ["train.bin", "test.bin", "fine_label_names.txt"]),
    ],
)
def test_binary_batches_are_read(coarse_label, names, tmp_path):
    planes = IMAGES[..., ::-1].transpose(0, 3, 1, 2)
    records = [coarse_label + bytes([index % 3]) + planes[index].tobytes() for index in range(6)]
    contents = [b"".join(records[:4]), b"".join(records[4:]), "\n".join([*CLASS_NAMES, "", ""])]
    write_tree(tmp_path / "cifar-bin", dict(zip(names, contents, strict=True)))
    splits = open_dataset(tmp_path)
    samples = [*splits["train"], *splits["test"]]
    assert ([sample.label for sample in samples], len(splits["test"])) == (CLASS_NAMES * 2, 2)
    np.testing.assert_array_equal([sample.source for sample in samples], IMAGES)
    write_file(tmp_path / "cifar-bin" / names[0], contents[0][:-1])
    with pytest.raises(DatasetError, match="truncated"):
        open_dataset(tmp_path)


def test_cifar_pickles_are_never_loaded(tmp_path):
    write_tree(tmp_path, dict.fromkeys(["data_batch_1", "batches.meta"], pickle.dumps({})))
    with pytest.raises(DatasetError, match="pickles"):
        open_dataset(tmp_path)
