import pytest

from dnnpipe.data.dataset import open_dataset
from dnnpipe.errors import DatasetError, InvalidArgumentError
from tests.data.helpers import encode_zip
from tests.helpers import write_file


@pytest.mark.parametrize("name", ["missing", "data.h5"])
def test_a_missing_or_unknown_dataset_lists_the_file_formats(name, tmp_path):
    write_file(tmp_path / "data.h5", b"")
    with pytest.raises(DatasetError, match=rf"{name}.*zip.*\.csv.*\.npz"):
        open_dataset(tmp_path / name)


def test_columns_requires_a_table_and_the_error_names_the_archive(tmp_path):
    archive_path = write_file(tmp_path / "d.zip", encode_zip({"a/1.jpg": b"", "b/1.jpg": b""}))
    with pytest.raises(InvalidArgumentError, match=r"d\.zip") as raised:
        open_dataset(archive_path, columns={"label": "breed"})
    assert raised.value.parameter == "columns"
