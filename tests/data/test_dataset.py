"""Training, export and evaluation on datasets that are not class directories."""

import json
import shutil
from pathlib import Path

import pyarrow
from pyarrow import parquet

import dnnpipe
from dnnpipe.data.dataset import open_dataset
from dnnpipe.data.image.decode import decode_image
from dnnpipe.runs.split_record import open_splits
from tests.helpers import COLORS, create_color_image, encode_image, write_file


def write_parquet_shard(path, images, labels):
    rows = [
        {
            "image_file_path": f"/gone/{index}.png",
            "image": {"bytes": encode_image(image), "path": None},
            "label": label,
        }
        for index, (image, label) in enumerate(zip(images, labels, strict=True))
    ]
    features = {"label": {"_type": "ClassLabel", "names": list(COLORS)}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pyarrow.Table.from_pylist(rows).replace_schema_metadata(metadata), path)


def test_a_run_directory_gives_its_own_split(run):
    splits = open_splits(run.path)
    assert {split: len(samples) for split, samples in splits.items()} == {
        "train": 54,
        "validation": 6,
        "test": 15,
    }


def test_every_command_takes_a_table_and_groups_stay_together(tmp_path, logs):
    lines = ["path;label;group"]
    for number in range(120):
        name = ["red", "blue"][number % 2]
        write_file(tmp_path / f"{number}.png", create_color_image(name, number))
        lines.append(f"{number}.png;{name};burst {number // 6}")
    table = write_file(tmp_path / "t.csv", "\n".join([*lines, "gone.png;red;"]).encode())
    run = dnnpipe.train_model(table, tmp_path / "run", model="mlp:48-2", epochs=10).path
    groups = [{sample.group for sample in samples} for samples in open_splits(run).values()]
    assert sorted(map(len, groups)) == [2, 2, 16]
    assert "gone.png: No such file" in logs.text
    export_result = dnnpipe.export_model(run, tmp_path / "m.onnx", precision="fp16", data=table)
    assert (export_result.drop.count, dnnpipe.evaluate(export_result.path, run).count) == (12, 12)
    assert dnnpipe.evaluate(export_result.path, table).accuracy == 1


def test_every_command_takes_an_archive(colors, tmp_path):
    data = shutil.make_archive(tmp_path / "data", "zip", colors.parent, colors.name)
    run = dnnpipe.train_model(data, tmp_path / "run", model="mlp:48-3", epochs=1).path
    export_result = dnnpipe.export_model(run, tmp_path / "m.onnx")
    assert export_result.real_pictures == 6
    assert dnnpipe.evaluate(export_result.path, run).count == 15
    assert dnnpipe.evaluate(export_result.path, data).count == 15


def test_hugging_face_parquet_shards_train_and_evaluate(tmp_path, logs):
    labels = [index % 3 for index in range(30)]
    for shard, name in enumerate(["train-00000", "train-00001", "validation-00000", "test-00000"]):
        images = [
            create_color_image([*COLORS][label], 30 * shard + index)
            for index, label in enumerate(labels)
        ]
        path = tmp_path / "repository" / "data" / f"{name}-of-00002.parquet"
        write_parquet_shard(path, images, [-1] * 30 if "test" in name else labels)
    for dataset in (
        tmp_path / "repository",
        shutil.make_archive(tmp_path / "a", "zip", path.parent),
    ):
        splits = open_dataset(Path(dataset))
        assert {split: len(samples) for split, samples in splits.items()} == {
            "train": 60,
            "validation": 30,
        }
        assert splits["train"][31].name.endswith("train-00001-of-00002.parquet#1")
        assert splits["train"][31].label == "green"
        assert (
            decode_image(splits["train"][31].source).pixels == create_color_image("green", 31)
        ).all()
    assert "test-00000-of-00002.parquet: it has no labels" in logs.text
    run = dnnpipe.train_model(
        tmp_path / "repository", tmp_path / "run", model="mlp:48-3", epochs=30
    )
    model = dnnpipe.export_model(run.path, tmp_path / "m.onnx", data=tmp_path / "repository")
    assert (model.real_pictures, dnnpipe.evaluate(model.path, run.path).accuracy) == (24, 1)
