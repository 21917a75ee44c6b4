"""The role that each column of a table gets."""

import json

import pytest
from typer.testing import CliRunner

import dnnpipe
from dnnpipe.cli import app
from dnnpipe.data.dataset import open_dataset
from dnnpipe.errors import DatasetError, InvalidArgumentError
from dnnpipe.runs.split_record import open_splits
from tests.helpers import create_color_image, write_file

ROW_COUNT = 48
SPLITS = ["train", "train", "validation", "test"] * (ROW_COUNT // 4)
LABELS = ["red", "green", "blue"] * (ROW_COUNT // 3)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    directory = tmp_path_factory.mktemp("columns")
    for index, label in enumerate(LABELS):
        write_file(directory / f"{index}.png", create_color_image(label, index))
    return directory


def write_table(root, columns):
    columns = {"image": [f"{index}.png" for index in range(ROW_COUNT)], **columns}
    rows = [columns, *zip(*columns.values(), strict=True)]
    return write_file(
        root / "t.csv", "".join(",".join(map(str, row)) + "\n" for row in rows).encode()
    )


def read_samples(root, columns, **column_names):
    """Each row's split and sample."""
    splits = open_dataset(write_table(root, columns), columns=column_names)
    pairs = [(split, sample) for split, samples in splits.items() for sample in samples]
    return zip(*sorted(pairs, key=lambda pair: int(pair[1].source.stem)), strict=True)


def create_flags(split):
    return [name == split for name in SPLITS]


def create_group_ids(size, prefix=""):
    return [f"{prefix}{index // size}" for index in range(ROW_COUNT)]


@pytest.mark.parametrize("label_name", ["label", "level"])
@pytest.mark.parametrize(
    "columns",
    [
        {"data_split": SPLITS},
        {"Verwendung": [split.title() for split in SPLITS]},
        {"is_test": create_flags("test"), "is_valid": list(map(int, create_flags("validation")))},
        {"IsTrain": create_flags("train"), "is_test": create_flags("test")},
    ],
    ids=str,
)
def test_a_split_column_is_detected_by_its_values(root, columns, label_name, logs):
    splits, samples = read_samples(root, {label_name: LABELS, **columns})
    assert (list(splits), [sample.label for sample in samples]) == (SPLITS, LABELS)
    assert f"path: image; label: {label_name}; split: {', '.join(columns)}" in logs.text


def test_a_split_flag_beside_one_hot_columns_is_not_a_class(root):
    classes = {"bus": [1, 0] * 24, "train": [0, 1] * 24}
    splits, samples = read_samples(root, classes | {"is_test": create_flags("test")})
    assert (splits.count("test"), {sample.label for sample in samples}) == (12, set(classes))


@pytest.mark.parametrize(
    ("columns", "group_count"),
    [
        ({"patient_id": create_group_ids(16)}, 3),
        ({"lesion_id": create_group_ids(2), "Patient ID": create_group_ids(4)}, 12),
        ({"wafer_id": create_group_ids(4)}, 12),
        ({"Proband": create_group_ids(4, "P-")}, 12),
        ({"camera_id": create_group_ids(24)}, 0),
        ({"age": create_group_ids(4)}, 0),
        ({"annotator_id": create_group_ids(4)}, 0),
        ({"patient_id": create_group_ids(1)}, 0),
        ({"subject": [label.upper() for label in LABELS]}, 0),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else None,
)
def test_a_group_column_is_detected_by_its_name_and_values(root, columns, group_count, logs):
    _, samples = read_samples(root, {"label": LABELS, **columns})
    assert len({sample.group for sample in samples} - {""}) == group_count
    assert f"{'group' if group_count else 'not used'}: {list(columns)[-1]}" in logs.text


@pytest.mark.parametrize(
    ("columns", "role", "name"),
    [
        ({"level": LABELS, "quality": create_group_ids(24)}, "label", "level"),
        ({"class": LABELS, "category": create_group_ids(24)}, "label", "class"),
        ({"label": LABELS, "old_split": SPLITS[::-1], "new_split": SPLITS}, "split", "new_split"),
        ({"label": LABELS, "split": create_group_ids(16)}, "split", "none"),
        ({"label": LABELS, "valid": [1] * 47 + [0]}, "split", "none"),
        (
            {"label": LABELS, "video": create_group_ids(4), "person": create_group_ids(3)},
            "group",
            "person",
        ),
    ],
)
def test_an_ambiguous_role_requires_columns(root, columns, role, name):
    with pytest.raises(DatasetError, match=f"`columns` to {role}="):
        read_samples(root, columns)
    splits, samples = read_samples(root, columns, **{role: name})
    assert [sample.label for sample in samples] == LABELS
    assert list(splits) == (SPLITS if name == "new_split" else ["all"] * ROW_COUNT)


@pytest.mark.parametrize("role", ["label", "group"])
def test_a_column_that_the_table_lacks_is_named(root, role):
    with pytest.raises(DatasetError, match="'missing'"):
        read_samples(root, {"label": LABELS}, **{role: "missing"})


def test_an_unknown_role_is_an_invalid_argument(root):
    with pytest.raises(InvalidArgumentError, match="lable=x") as raised:
        read_samples(root, {"label": LABELS}, lable="x")
    assert raised.value.parameter == "columns"


def test_a_run_records_the_columns_of_the_command_line(root, tmp_path):
    def invoke_command(*arguments):
        arguments = [*map(str, arguments), "--column", "label=shade"]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0
        return result.stdout

    table = write_table(root, {"shade": LABELS, "size_class": create_group_ids(24)})
    run = tmp_path / "run"
    invoke_command("train", table, "--out", run, "--model", "mlp:48-3", "--epochs", 30)
    assert dnnpipe.train_model(table, run, resume=True).stopped_by == "epochs"
    model = dnnpipe.export_model(run, tmp_path / "m.onnx").path
    assert dnnpipe.evaluate(model, run).count == 6
    assert json.loads(invoke_command("eval", model, table, "--format", "json"))["accuracy"] == 1


def test_a_run_opens_after_its_table_becomes_ambiguous(root, tmp_path):
    table = write_table(root, {"label": LABELS})
    run = dnnpipe.train_model(table, tmp_path, model="mlp:48-3", epochs=1).path
    expected = open_splits(run)
    write_table(root, {"label": LABELS, "cv_split": create_group_ids(16)})
    assert open_splits(run) == expected
