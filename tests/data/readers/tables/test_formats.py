"""Label tables as tools export them."""

import csv
import io
import json
import tempfile
from pathlib import Path
from xml.sax.saxutils import quoteattr

import openpyxl
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from dnnpipe.data.dataset import open_dataset
from dnnpipe.errors import DatasetError
from tests.data.helpers import CLASS_NAMES, list_samples, write_tree
from tests.helpers import write_file


def write_json_lines(root, rows):
    lines = [json.dumps({"file_name": path, "label": label}) for path, label in rows]
    write_file(root / "metadata.jsonl", "\r\n".join([*lines, "", ""]).encode("utf-8-sig"))


def create_annotation(*choices, **fields):
    return {"result": [{"from_name": "animal", "value": {"choices": choices}}], **fields}


def write_label_studio_json(root, rows):
    tasks = [
        {
            "data": {"image": f"/data/upload/3/{index:08x}-{Path(path).name}"},
            "annotations": [
                create_annotation("wrong", was_cancelled=True),
                create_annotation(label),
            ],
            "predictions": [create_annotation("wrong")],
        }
        for index, (path, label) in enumerate(rows)
    ]
    write_file(root / "project-3.json", json.dumps(tasks, indent=1).encode())


def write_label_studio_json_min(root, rows):
    tasks = [
        {"image": f"s3://bucket/data/{path}", "id": 7, "choice": label} for path, label in rows
    ]
    write_file(root / "project-3.json", json.dumps(tasks).encode())


def write_label_studio_csv(root, rows):
    text = io.StringIO()
    csv.writer(text).writerow(["annotation_id", "annotator", "animal", "id", "image", "lead_time"])
    for index, (path, label) in enumerate(rows):
        url = f"/data/local-files/?d=data/{path}".replace(" ", "%20")
        for annotator, choice in enumerate(["wrong", label, label]):
            csv.writer(text).writerow([3 * index + annotator, annotator, choice, index, url, 1.5])
    return write_file(root / "project-3.csv", text.getvalue().encode())


def write_cvat(root, rows):
    images = [
        f"<image name={quoteattr(path)} subset='default'><tag label={quoteattr(label)}/></image>"
        for path, label in rows
    ]
    write_file(root / "annotations.xml", f"<annotations>{''.join(images)}</annotations>".encode())


def write_index_list(root, rows):
    lines = [f"{path} {CLASS_NAMES.index(label)}\n" for path, label in rows]
    write_file(
        root / "label_list.txt",
        "".join(f"{index} {name}\n" for index, name in enumerate(CLASS_NAMES)).encode(),
    )
    return write_file(root / "train_list.txt", "".join(lines).encode())


def write_workbook(path, sheets):
    workbook = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def write_excel(root, rows):
    sheets = {"Notes": [["Checked in May"]], "Data": [["My images"], [], ["File", "Class"], *rows]}
    return write_workbook(root / "labels.xlsx", sheets)


def write_parquet_of_paths(root, rows):
    table = pyarrow.Table.from_pylist([{"path": path, "label": label} for path, label in rows])
    parquet.write_table(table, root / "labels.parquet")


@pytest.mark.parametrize(
    "write_table",
    [
        write_json_lines,
        write_label_studio_json,
        write_label_studio_json_min,
        write_label_studio_csv,
        write_cvat,
        write_index_list,
        write_excel,
        write_parquet_of_paths,
    ],
)
@settings(max_examples=8)
@given(labels=st.lists(st.sampled_from(CLASS_NAMES), min_size=1, max_size=12))
def test_every_table_format_gives_the_same_samples(write_table, labels):
    rows = [
        (f"batch{index % 2}/é {index}.jpg", label)
        for index, label in enumerate([*CLASS_NAMES, *labels, CLASS_NAMES[0]])
    ]
    rows.append(("batch0/last.jpg", rows[0][1]))
    with tempfile.TemporaryDirectory() as directory:
        root = write_tree(Path(directory), {path: b"" for path, _ in rows})
        # The directory serves for the formats that only tools write.
        dataset = write_table(root, rows) or root
        assert list_samples(dataset) == {"all": [(path, (label,)) for path, label in rows]}


@pytest.mark.parametrize("suffix", [".json", ".jsonl", ".xml", ".xlsx", ".parquet", ".npz", ".txt"])
@settings(max_examples=25)
@given(
    parts=st.lists(
        st.sampled_from(
            [
                *'[]{},:"\n 0',
                "[{",
                '"annotations"',
                '"data"',
                '"label"',
                "a.jpg",
                "<annotations>",
                "PAR1",
            ]
        )
    )
)
def test_any_content_gives_a_dataset_or_an_error_that_names_the_file(suffix, parts):
    with tempfile.TemporaryDirectory() as directory:
        root = write_tree(Path(directory), {"a.jpg": b"", f"table{suffix}": "".join(parts)})
        try:
            assert open_dataset(root / f"table{suffix}")
        except DatasetError as error:
            assert f"table{suffix}" in str(error)


def test_label_studio_choices_are_parsed_and_tied_votes_skipped(tmp_path, logs):
    table = 'annotator,image,choice\n1,a.jpg,"{""choices"": [""x"", ""y""]}"\n'
    table += "1,b.jpg,x\n1,c.jpg,x\n2,c.jpg,y"
    write_tree(tmp_path, {"a.jpg": b"", "b.jpg": b"", "c.jpg": b"", "export.csv": table})
    assert list_samples(tmp_path) == {"all": [("a.jpg", ("x", "y")), ("b.jpg", ("x",))]}
    assert "evenly split, such as c.jpg" in logs.text


def test_a_workbook_may_have_a_sheet_for_each_split(tmp_path):
    write_tree(tmp_path, {"1.jpg": b"", "2.jpg": b""})
    sheets = {"Train": [["id", "label"], [1, 3.0]], "Test": [["id", "label"], [2, 4]]}
    expected = {"train": [("1.jpg", ("3",))], "test": [("2.jpg", ("4",))]}
    assert list_samples(write_workbook(tmp_path / "t.xlsx", sheets)) == expected
    sheets = dict(zip(["May", "June"], sheets.values(), strict=True))
    with pytest.raises(DatasetError, match=r"which sheet .* May, June"):
        open_dataset(write_workbook(tmp_path / "t.xlsx", sheets))


def test_an_annotation_overrides_the_fields_of_its_task(tmp_path):
    data = {"image": "a.jpg", "label": "old", "category": "old"}
    taxonomy = {"result": [{"from_name": "animal", "value": {"taxonomy": [["mammal", "cat"]]}}]}
    tasks = [
        {"data": data, "annotations": [entry]} for entry in (create_annotation("cat"), taxonomy)
    ]
    write_tree(tmp_path, {"a.jpg": b"", "export.json": json.dumps(tasks)})
    assert list_samples(tmp_path) == {"all": [("a.jpg", ("cat",))]}


def test_a_list_may_have_multi_hot_labels(tmp_path):
    files = {"train_list.txt": "a.jpg\t1,0,1\nb.jpg\t0,1,0", "pets_label_list.txt": "x\ny\nz"}
    write_tree(tmp_path, {"a.jpg": b"", "b.jpg": b""} | files)
    assert list_samples(tmp_path) == {"all": [("a.jpg", ("x", "z")), ("b.jpg", ("y",))]}
