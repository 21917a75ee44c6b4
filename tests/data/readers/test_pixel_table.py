import pytest

from dnnpipe.data.dataset import open_dataset
from dnnpipe.errors import DatasetError
from tests.data.helpers import encode_zip, list_samples, write_tree
from tests.helpers import write_file


def test_a_kaggle_table_is_read(tmp_path):
    header = "pixel0,pixel1,pixel2,pixel3\r\n"
    write_tree(
        tmp_path, {"train.csv": f"label,{header}7,0,1,2,255\r\n", "test.csv": f"{header}0,0,0,0"}
    )
    [sample] = open_dataset(tmp_path)["all"]
    assert (sample.label, sample.source.tolist()) == ("7", [[0, 1], [2, 255]])


def test_a_pixel_out_of_range_names_its_line(tmp_path):
    table = write_file(
        tmp_path / "t.csv", b"Digits\npixel0;pixel1;pixel2;pixel3;Label\n0;0;0;256;1"
    )
    with pytest.raises(DatasetError, match="line 3:"):
        open_dataset(table)


def test_a_table_in_the_top_directory_of_an_archive_is_read(tmp_path):
    files = {"digits/train.csv": "label,pixel0,pixel1,pixel2,pixel3\n7,0,1,2,255\n"}
    archive_path = write_file(tmp_path / "digits.zip", encode_zip(files))
    assert list_samples(archive_path) == {"all": [("train#0", ("7",))]}
