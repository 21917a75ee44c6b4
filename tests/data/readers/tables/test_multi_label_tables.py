"""The forms in which a label table gives an image multiple labels."""

from itertools import product

import pytest

from dnnpipe.data.dataset import open_dataset
from dnnpipe.errors import DatasetError
from tests.helpers import COLORS, write_file


def read_samples(directory, table_text):
    return open_dataset(write_file(directory / "table.csv", table_text.encode()))["all"]


@pytest.mark.parametrize(
    "table_text",
    [
        "path,label\n1.jpg,a;b c\n2.jpg,a\n3.jpg,\n4.jpg,b c",
        "path;label\n1.jpg;b c | a\n2.jpg;a|a\n3.jpg;\n4.jpg;b c",
        'path,label\n1.jpg,"a, b c"\n2.jpg,a\n3.jpg,\n4.jpg,b c',
        "path,tags\n1.jpg,\"['a', 'b c']\"\n2.jpg,['a']\n3.jpg,[]\n4.jpg,['b c']",
        "path,label\n1.jpg,['a' 'b c']\n2.jpg,a\n3.jpg,[]\n4.jpg,b c;nan",
        "path,label 1,label 2\n1.jpg,a,b c\n2.jpg,,a\n3.jpg\n4.jpg,b c",
        "filename, a, b c\n1.jpg, 1, 1\n2.jpg, 1, 0\n3.jpg, 0, 0\n4.jpg, 0, 1",
    ],
)
def test_every_form_gives_the_same_labels(table_text, tmp_path):
    write_file(tmp_path / "1.jpg", b"")
    samples = read_samples(tmp_path, table_text)
    assert [sample.labels for sample in samples] == [("a", "b c"), ("a",), (), ("b c",)]


@pytest.mark.parametrize(
    ("cells", "is_multi_label"),
    [
        (["haze primary", "primary", "haze"], True),
        (["golden retriever", "labrador retriever", "pug"], False),
        (["0,5", "1", "0", "5", "1,5", "5,1"], False),
        (["Paris, France", "Paris, Texas", "salt &amp; pepper"], False),
        (["hot dog", "not hot dog"], False),
        (["tench, Tinca tinca", "crane"], False),
        ([" ".join(pair) for pair in product(COLORS, ["car", "bus", "van"])], False),
    ],
)
def test_space_or_comma_separates_only_parts_that_combine_freely(cells, is_multi_label, tmp_path):
    write_file(tmp_path / "0.jpg", b"")
    rows = [f'{index}.jpg,"{cell}"\n' for index, cell in enumerate(cells)]
    first_sample = read_samples(tmp_path, "path,label\n" + "".join(rows))[0]
    assert first_sample.classes == (tuple(cells[0].split()) if is_multi_label else (cells[0],))


@pytest.mark.parametrize(
    ("table_text", "cause"),
    [
        ("path,animal,blurry,checked\n1.jpg,cat,0,1\n2.jpg,dog,1,1", "header"),
        ("path,cat,dog\n1.jpg,1,0\n2.jpg,0,1\n3.jpg,1,?", "line 4"),
        ('path,label\n1.jpg,"[1, 0, 0]"', "column"),
    ],
)
def test_table_that_only_resembles_multi_label_is_an_error(table_text, cause, tmp_path):
    with pytest.raises(DatasetError, match=cause):
        read_samples(tmp_path, table_text)


def test_column_named_class_is_never_split(tmp_path):
    write_file(tmp_path / "1.jpg", b"")
    [sample] = read_samples(tmp_path, "path,class\n1.jpg,a;b")
    assert (sample.label, sample.labels) == ("a;b", None)
