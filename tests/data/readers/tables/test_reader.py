import csv
import io
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dnnpipe.data.dataset import open_dataset
from dnnpipe.errors import DatasetError
from tests.data.helpers import list_samples, read_directory, write_tree
from tests.helpers import write_file

EXPECTED_ROWS = [("pics/a 1.jpg", "cat"), ("pics/b, é.png", "dog, 猫"), ("pics/c.jpg", "cat")]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    directory = tmp_path_factory.mktemp("table")
    for name, _ in EXPECTED_ROWS:
        write_file(directory / name, b"listing a dataset decodes nothing")
    return directory


def read_table_text(root, text, name="labels.csv"):
    table = write_file(root / name, text if isinstance(text, bytes) else text.encode())
    try:
        return {
            split: [(sample.name, sample.label) for sample in samples]
            for split, samples in open_dataset(table).items()
        }
    finally:
        table.unlink()


@given(
    delimiter=st.sampled_from(",;\t|"),
    line_ending=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    header=st.sampled_from([None, ("path", "label"), (" File Name", "CLASS "), ("Bild", "Art")]),
    title=st.sampled_from([[], [["My images"], []], [["Labels", "2024"], ["", ""]]]),
    spelling=st.sampled_from(["{}", "./{}", "C:\\Users\\me\\{}", "bare", "stem", "upper", "nfd"]),
    **dict.fromkeys(
        ["has_bom", "is_swapped", "has_blank_rows", "is_padded", "has_backslashes"], st.booleans()
    ),
)
def test_spreadsheet_variants_give_the_same_samples(
    root,
    delimiter,
    line_ending,
    quoting,
    header,
    title,
    spelling,
    has_bom,
    is_swapped,
    has_blank_rows,
    is_padded,
    has_backslashes,
):
    def spell_path(path):
        file_name = path.removeprefix("pics/")
        has_known_header = header and header[1] != "Art"
        spellings = {
            "bare": file_name,
            "stem": Path(path).stem if has_known_header else path,
            "upper": path.upper(),
            "nfd": unicodedata.normalize("NFD", path),
        }
        path = spellings.get(spelling, spelling.format(path))
        return path.replace("/", "\\") if has_backslashes else path

    rows = [[spell_path(path), label] for path, label in EXPECTED_ROWS]
    if header:
        rows.insert(0, list(header))
    text = io.StringIO()
    if has_bom:
        text.write("\ufeff")
    writer = csv.writer(text, delimiter=delimiter, lineterminator=line_ending, quoting=quoting)
    writer.writerows(title)
    for row in rows:
        cells = row[::-1] if is_swapped else row
        if is_padded:
            cells += ["", ""]
        writer.writerow(cells)
        if has_blank_rows:
            writer.writerows([[""] * len(cells), []])
    assert read_table_text(root, text.getvalue()) == {"all": EXPECTED_ROWS}


@given(
    st.lists(st.sampled_from([*'",;\n\r\t \0', "path", "label", "split", "pics/c.jpg", "x", "val"]))
)
def test_any_text_gives_a_dataset_or_an_error_that_names_the_table(root, tokens):
    try:
        assert all(
            label for rows in read_table_text(root, "".join(tokens)).values() for _, label in rows
        )
    except DatasetError as error:
        assert "labels.csv" in str(error)


def test_split_and_group_columns_are_read(root):
    text = 'id,Split,image,note,label,group\n1,Train,c.jpg,,x,g\n2,valid,a 1.jpg,"two\nlines",y,\n'
    table = write_file(root / "t.tsv", text.encode())
    splits = open_dataset(table)
    table.unlink()
    samples = {split: (s.name, s.label, s.group) for split, [s] in splits.items()}
    assert samples == {"train": ("pics/c.jpg", "x", "g"), "validation": ("pics/a 1.jpg", "y", "")}


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("", "no header"),
        ("id,filename\n1,c.jpg", "no header"),
        ("".join(f"c.jpg,caption {n}\n" for n in range(9)), "no header"),
        ("path,group\nc.jpg,7", "no header"),
        ("path,label\n", "no row"),
        ("id,label\nc,1\nTotal,3", "line 3: .*'Total'"),
        ("c.jpg,x,y\na 1.jpg,z,w", "no header"),
        ("path,label\nc.jpg,é".encode("cp1252"), "line 2: not UTF-8"),
        ("path,label\nc.jpg,x".encode("utf-16"), "line 1: not UTF-8"),
        ("path,label\nc.jpg,x\npics/b, é.png,y", "line 3: expected 2 cells, got 3"),
        ('path,label\nc.jpg,"x\na 1.jpg,y\n', "line 2: .*quote"),
        ("path,label\nc.jpg,x\nTotal,1", "line 3: .*'Total'"),
        (
            "path,label\nc.jpg,Cat\na 1.jpg,cat",
            "line 3: .*'cat'.*'Cat'",
        ),
        ("path,label\nc.jpg,1\na 1.jpg,1.0", "line 3: .*'1.0'"),
        ("path,label,split\nc.jpg,x,train\na 1.jpg,x,", "line 3: .*split=none"),
        (
            "path,class,category\nc.jpg,x,y",
            "line 1: .*column 2",
        ),
        ("path,label\nc.jpg,\x1b[2J", "line 2: .* control character"),
        ("path,label\nother/c.jpg,x", "other/c.jpg on line 2"),
    ],
)
def test_an_invalid_table_names_the_line_and_cause(root, text, expected_text):
    with pytest.raises(DatasetError, match=expected_text):
        read_table_text(root, text)


def test_unicode_normalization_forms_are_one_class(root):
    rows = read_table_text(root, "c.jpg,caf\u00e9\na 1.jpg,cafe\u0301")["all"]
    assert [label for _, label in rows] == ["caf\u00e9"] * 2


def test_repeated_and_unlabeled_rows_are_skipped(root, logs):
    text = "path,label\nc.jpg,x\nc.jpg,x\npath,label\n# a note\na 1.jpg,#N/A\nc.jpg,y\ngone.jpg,y\n"
    expected = [("pics/c.jpg", "x"), ("pics/c.jpg (2)", "y"), ("gone.jpg", "y")]
    assert read_table_text(root, text) == {"all": expected}
    assert "1 row(s)" in logs.text
    assert "with no label, on line 6" in logs.text


def test_a_competition_layout_uses_only_its_train_table(tmp_path):
    files = {"train/1.jpg": "", "train/2.jpg": "", "test/1.jpg": "", "test.csv": "id\n1\n"}
    files |= {"train.csv": "id,label\n1,x\n2,y\n", "sample_submission.csv": "id,label\n1,x\n"}
    assert read_directory(tmp_path, files) == {"all": [("train/1.jpg", "x"), ("train/2.jpg", "y")]}


@pytest.mark.parametrize(
    "text",
    ["path,label\ntrain/1.jpg,#1\ntest/2.jpg,y", "label,path,phase\n#1,1.jpg,train\ny,2.jpg,test"],
)
def test_splits_come_from_paths_or_a_phase_column(tmp_path, text):
    samples = read_directory(tmp_path, {"train/1.jpg": "", "test/2.jpg": "", "t.csv": text})
    assert samples == {"train": [("train/1.jpg", "#1")], "test": [("test/2.jpg", "y")]}


def test_an_ambiguous_split_table_is_not_skipped(tmp_path):
    files = {"1.jpg": "", "train.csv": "1.jpg,x\n", "test.csv": "path,class,category\n1.jpg,x,y\n"}
    with pytest.raises(DatasetError, match=r"test\.csv, line 1"):
        read_directory(tmp_path, files)


def test_each_split_directory_may_have_a_table(tmp_path):
    files = {"train/1.jpg": "", "train/metadata.csv": "file_name,label\n1.jpg,x"}
    files |= {"test/1.jpg": "", "test/metadata.csv": "file_name,label\n1.jpg,y"}
    assert read_directory(tmp_path, files) == {
        "train": [("train/1.jpg", "x")],
        "test": [("test/1.jpg", "y")],
    }


def test_an_ambiguous_file_name_is_rejected(tmp_path):
    write_file(tmp_path / "a/1.jpg", b"")
    write_file(tmp_path / "b/1.jpg", b"")
    assert read_table_text(tmp_path, "1.jpg,b") == {"all": [("b/1.jpg", "b")]}
    with pytest.raises(DatasetError, match=r"line 1: .* 1\.jpg"):
        read_table_text(tmp_path, "1.jpg,x")


def test_a_feature_of_a_test_table_is_not_taken_for_labels(tmp_path):
    tables = {"train.csv": "id,label\n1,x", "test.csv": "id,location\n2,here"}
    write_tree(tmp_path, {"1.jpg": b"", "2.jpg": b""} | tables)
    assert list_samples(tmp_path) == {"all": [("1.jpg", ("x",))]}
