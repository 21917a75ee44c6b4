import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dnnpipe import Classifier, Failure, OutputError
from dnnpipe.infer.loader import create_session
from dnnpipe.infer.predictor import Predictor
from dnnpipe.infer.sinks.canvas import Canvas
from dnnpipe.infer.sinks.class_directories import ClassDirectorySink
from dnnpipe.infer.sinks.destination import Destination
from dnnpipe.infer.sinks.file_names import create_directory_names
from dnnpipe.infer.sinks.images import ImageSink
from dnnpipe.infer.sinks.stream import predict_into_sinks
from tests.helpers import (
    create_color_image,
    edit_model,
    encode_image,
    read_tree,
    run_cli,
    write_file,
    write_video,
)


def test_it_copies_and_never_replaces(model, tmp_path):
    photos, out = tmp_path / "photos", tmp_path / "photos" / "sorted"
    for number, name in enumerate(["red", "red", "blue"]):
        write_file(photos / str(number) / "é 1.png", create_color_image(name, number))
    write_file(photos / "broken.png", b"")
    originals = read_tree(photos)
    write_file(out / "blue" / "é 1.png", b"mine")
    for _ in range(2):  # The second run finds nothing to add, and does not read its own results.
        result = run_cli("classify", model, photos, "--sort-into", out, "--format", "jsonl")
        assert (result.returncode, len(result.stdout.splitlines())) == (1, 4)
        actual = read_tree(out)
        assert sorted(name.split("/")[0] for name in actual) == ["blue", "blue", "red", "red"]
        assert (actual["blue/é 1.png"], actual["red/é 1.png"]) == (b"mine", originals["0/é 1.png"])
        assert set(actual.values()) == set(originals.values()) - {b""} | {b"mine"}
    assert originals.items() <= read_tree(photos).items()


def test_sorting_a_directory_into_itself_ends(model, tmp_path):
    for number in range(40):
        write_file(tmp_path / f"{number}.png", create_color_image("red", number))
    (tmp_path / "red").mkdir()
    assert len(list(Classifier(model).classify_many(tmp_path, sort_into=tmp_path))) == 40
    assert len(read_tree(tmp_path / "red")) == 40


def test_bytes_arrays_and_frames(model, tmp_path):
    video = write_video(tmp_path / "v.mp4", ["green"] * 3)
    sources = [encode_image(create_color_image("red"), "JPEG"), create_color_image("blue"), video]
    list(Classifier(model).classify_many(sources, every=2, sort_into=tmp_path / "out"))
    expected = ["blue/#1.png", "green/v-000000.jpg", "green/v-000002.jpg", "red/#0.jpg"]
    assert sorted(read_tree(tmp_path / "out")) == expected


def test_a_label_cannot_lead_outside(model, colors, tmp_path):
    labels = ["..", str(tmp_path / "root"), "a/../../b"]
    traversing_model = edit_model(
        model, tmp_path / "m.onnx", lambda graph, metadata: metadata.update(labels=labels)
    )
    out = tmp_path / "deep" / "out"
    list(Classifier(traversing_model).classify_many(colors / "test", sort_into=out))
    assert [len(read_tree(directory)) for directory in out.iterdir()] == [5, 5, 5]
    assert len(read_tree(tmp_path)) == 16


@given(st.lists(st.text() | st.sampled_from(["a", "A", "a.", "NUL", ".", "é" * 300]), unique=True))
def test_any_labels_get_directories_of_their_own(labels):
    names = create_directory_names(labels)
    assert len({name.casefold() for name in names}) == len(labels)
    for name in names:
        assert Path(name).parts == (name,)
        assert len(name.encode()) <= 255
        assert not name.startswith(".")
        assert name != "NUL"


def test_a_full_disk_leaves_no_part_of_a_file(model, colors, tmp_path, monkeypatch):
    def write_until_full(path, data, original=Path.write_bytes):
        original(path, b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_until_full)
    with pytest.raises(OutputError, match="No space left"):
        list(Classifier(model).classify_many(colors, sort_into=tmp_path))
    assert read_tree(tmp_path) == {}


@pytest.mark.parametrize(
    "change", [Path.unlink, lambda path: write_file(path, create_color_image("blue"))]
)
def test_the_copy_is_the_content_that_was_classified(model_file, tmp_path, change):
    source, output_directory = (
        write_file(tmp_path / "a.png", create_color_image("red")),
        tmp_path / "out",
    )
    os.utime(source, (1e9, 1e9))
    content = source.read_bytes()

    class SourceChangingPredictor(Predictor):
        def predict_batch(self, *arguments):
            change(source)
            return super().predict_batch(*arguments)

    predictor = SourceChangingPredictor(create_session(model_file))
    sources = [tmp_path / "missing.png", source]
    sinks = [
        ClassDirectorySink(output_directory, model_file.metadata.labels),
        ImageSink(Destination(tmp_path / "saved", "save", force=False), Canvas.draw_labels),
    ]
    failure, prediction = predict_into_sinks(predictor, sources, 1, sinks)
    assert (type(failure), prediction.label) == (Failure, "red")
    assert read_tree(output_directory) == {"red/a.png": content}
    assert (output_directory / "red" / "a.png").stat().st_mtime == 1e9


def test_a_rerun_after_a_kill_gives_the_result_of_an_unbroken_run(model, colors, tmp_path):
    script = (
        "import os, pathlib, dnnpipe.cli;"
        "pathlib.Path.replace = lambda *paths: os.kill(os.getpid(), 9);"
        "dnnpipe.cli.main('classify')"
    )
    arguments = [model, colors / "test", "--sort-into", tmp_path]
    assert subprocess.run([sys.executable, "-c", script, *arguments]).returncode == -signal.SIGKILL
    assert not list(tmp_path.rglob("*.png"))
    write_file(tmp_path / "red" / "100.png", b"")  # As a power cut leaves it.
    assert run_cli("classify", *arguments).returncode == 0
    assert read_tree(tmp_path) == read_tree(colors / "test")


def test_runs_at_once_neither_duplicate_nor_lose_a_file(model, tmp_path):
    for index in range(300):
        for offset, directory in enumerate("ab"):  # The same names, with other content.
            write_file(
                tmp_path / directory / f"{index}.png", create_color_image("red", 2 * index + offset)
            )
    command = [sys.executable, "-m", "dnnpipe", "classify", model, "--sort-into", tmp_path / "out"]
    processes = [
        subprocess.Popen([*command, tmp_path / directory], stdout=subprocess.DEVNULL)
        for directory in "aabb"
    ]
    assert [process.wait() for process in processes] == [0] * 4
    expected = [*read_tree(tmp_path / "a").values(), *read_tree(tmp_path / "b").values()]
    assert sorted(read_tree(tmp_path / "out").values()) == sorted(expected)
