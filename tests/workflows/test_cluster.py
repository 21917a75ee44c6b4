import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import dnnpipe
from dnnpipe import cluster_pictures
from dnnpipe.cli import app
from dnnpipe.errors import DatasetError, InvalidArgumentError, OutputError, OutputExistsError
from dnnpipe.utils.manifest import UserFileError
from dnnpipe.workflows import cluster
from dnnpipe.workflows.cluster_directory import MANIFEST_FILE
from tests.helpers import (
    COLORS,
    create_color_image,
    encode_image,
    write_classes,
    write_file,
    write_video,
)
from tests.workflows.test_cluster_directory import (
    edit_keeping_size_and_mtime,
    read_files_with_mtimes,
)

TRAINING_OPTIONS = {"model": "mlp:192-8-3", "epochs": 1}


@pytest.fixture
def images(tmp_path):
    """Eight images of each of three colors. The colors share their file names."""
    return write_classes(tmp_path / "images", 8)


def test_features_are_the_input_of_the_classifier_layer(run, model):
    from dnnpipe.export.importers.image_classifier import compute_reference_outputs
    from dnnpipe.train.checkpoint import load_classifier

    classifier = dnnpipe.Classifier(model)
    arrays = [create_color_image(name) for name in COLORS] * 20
    batch = np.array([classifier.metadata.input.preprocess(array) for array in arrays])
    expected = compute_reference_outputs(load_classifier(run.path), batch).features
    features = [result.features for result in classifier.classify_many(arrays, features=True)]
    np.testing.assert_allclose(features, expected, atol=1e-4)
    np.testing.assert_allclose(classifier.features(arrays[1]), expected[1], atol=1e-4)
    assert classifier.classify(arrays[0]).features is None


def test_renamed_directories_are_a_dataset(color_model, images, tmp_path):
    write_file(images / "broken.jpg", b"no")
    originals = read_files_with_mtimes(images)
    out = tmp_path / "groups"
    result = CliRunner().invoke(app, ["cluster", str(color_model), str(images), "--out", str(out)])
    assert result.exit_code == 1
    assert "broken.jpg" in result.stderr
    assert read_files_with_mtimes(images) == originals

    groups = json.loads((out / "groups.json").read_text())
    assert list(groups) == ["group-1", "group-2", "group-3"]
    for name, sources in groups.items():
        [color] = {Path(source).parent.name for source in sources.values()}
        assert len(sources) == 8
        for file_name, source in sources.items():
            assert (out / name / file_name).read_bytes() == (images / source).read_bytes()
        (out / name).rename(out / color)
    assert (out / "index.html").read_text().count("data:image/jpeg") == 24
    assert dnnpipe.train_model(out, tmp_path / "run", **TRAINING_OPTIONS).skipped == []


def test_every_source_type_is_copied_and_names_are_escaped(color_model, tmp_path):
    markup_file = tmp_path / '.<img src=x onerror="1">.png'
    write_file(markup_file, create_color_image("red", 9))
    sources = [
        markup_file,
        write_video(tmp_path / "video.avi", ["red", "blue"] * 2),
        create_color_image("blue"),
        encode_image(create_color_image("red")),
        markup_file,
    ]
    result = cluster_pictures(color_model, sources, tmp_path / "<b>", clusters=2)
    assert [len(group.members) for group in result.groups] == [4, 3]
    assert not list(result.path.glob("*/.*"))
    html = result.page.read_text()
    for text in ("<img src=x", "<b>", str(tmp_path)):
        assert text not in html


def test_force_replaces_a_result_inside_the_input_directory(color_model, images):
    out = images / "groups"
    cluster_pictures(color_model, images, out)
    with pytest.raises(OutputExistsError):
        cluster_pictures(color_model, images, out)
    with pytest.raises(InvalidArgumentError) as raised:
        cluster_pictures(color_model, out / "group-1", out, force=True)
    assert raised.value.parameter == "out"
    result = cluster_pictures(color_model, images, out, clusters=2, force=True)
    assert sum(len(group.members) for group in result.groups) == 24
    assert sorted(path.name for path in out.glob("group-*")) == ["group-1", "group-2"]


@pytest.mark.parametrize("has_clusters", [False, True])
def test_force_never_replaces_a_run(color_model, run, images, tmp_path, has_clusters):
    out = tmp_path / "out"
    if has_clusters:
        cluster_pictures(color_model, images, out, clusters=2)
        dnnpipe.train_model(images, out, **TRAINING_OPTIONS)
    else:
        shutil.copytree(run.path, out)
    expected = read_files_with_mtimes(out)
    with pytest.raises(UserFileError):
        cluster_pictures(color_model, images, out, force=True)
    assert read_files_with_mtimes(out) == expected


def test_write_failure_leaves_only_the_earlier_result(color_model, images, tmp_path, monkeypatch):
    cluster_pictures(color_model, images, tmp_path / "out")
    expected = read_files_with_mtimes(tmp_path)

    def raise_disk_full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    with pytest.raises(OutputError, match="No space left"):
        cluster_pictures(color_model, images, tmp_path / "out", force=True)
    assert read_files_with_mtimes(tmp_path) == expected
    assert sorted(path.name for path in tmp_path.iterdir()) == ["images", "out"]


def test_without_a_manifest_the_copies_are_compared_with_originals(color_model, images, tmp_path):
    out = cluster_pictures(color_model, images, tmp_path / "out", clusters=2).path
    (out / MANIFEST_FILE).unlink()  # Release 0.3.1 wrote none.
    cluster_pictures(color_model, images, out, clusters=3, force=True)
    (out / MANIFEST_FILE).unlink()
    edit_keeping_size_and_mtime(next(out.glob("group-1/*")))
    with pytest.raises(UserFileError):
        cluster_pictures(color_model, images, out, force=True)


@pytest.mark.parametrize("cluster_count", [1, 1001])
def test_cluster_count_out_of_range_is_an_error(color_model, tmp_path, cluster_count):
    with pytest.raises(InvalidArgumentError) as raised:
        cluster_pictures(color_model, [], tmp_path / "out", clusters=cluster_count)
    assert raised.value.parameter == "clusters"


def test_fewer_images_than_clusters_is_an_error(color_model, images, tmp_path):
    with pytest.raises(DatasetError, match=r"25 .* 24"):
        cluster_pictures(color_model, images, tmp_path / "out", clusters=25)
    assert not (tmp_path / "out").exists()


def test_too_many_images_is_an_error(color_model, images, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "MAX_IMAGE_COUNT", 10)
    with pytest.raises(InvalidArgumentError, match="10") as raised:
        cluster_pictures(color_model, images, tmp_path / "out")
    assert raised.value.parameter == "inputs"
    assert not (tmp_path / "out").exists()
