import json
import subprocess
import sys

import pytest

from tests.helpers import create_color_image, encode_image, write_file, write_video


def create_command(model):
    return [sys.executable, "-m", "dnnpipe", "classify", model, "-", "--format", "jsonl"]


def classify_stdin(model, data, **options):
    result = subprocess.run(create_command(model), input=data, capture_output=True, **options)
    actual = [json.loads(line) for line in result.stdout.splitlines()]
    return [(row["source"], row.get("label") or row["error"]) for row in actual]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP", "PPM", "TIFF"])
def test_the_bytes_of_an_image(model, format):
    assert classify_stdin(
        model, encode_image(create_color_image("red", size=(400, 300)), format)
    ) == [("-", "red")]


@pytest.mark.parametrize("form", ["{}\n{}\n", "{}\n{}", "\ufeff{}\r\n\r\n{}\r\n", "{}\0{}\0"])
def test_a_list_of_paths(model, form, tmp_path):
    expected = [("BMW [1], 猫.png", "red"), ("./P1 *.png", "blue")]
    for name, label in expected:
        write_file(tmp_path / name, create_color_image(label))
    assert classify_stdin(model, form.format(*dict(expected)).encode(), cwd=tmp_path) == expected


def test_a_listed_name_is_only_ever_a_path(model, tmp_path):
    write_file(tmp_path / "a.png", create_color_image("red"))
    actual = classify_stdin(model, b"0\n*.png\nfile://a.png\n", cwd=tmp_path)
    assert [error for _, error in actual[:2]] == ["No such file or directory"] * 2
    assert actual[2][1].startswith("expected a path, got a URL")


def test_each_prediction_comes_before_the_next_path(model, colors):
    with subprocess.Popen(create_command(model), stdin=-1, stdout=-1, text=True) as process:
        for name in ["red", "blue"] * 15:
            print(colors / "test" / name / "100.png", file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline())["label"] == name
    assert process.returncode == 0


def test_anything_else_is_one_error(model, tmp_path):
    video = write_video(tmp_path / "v.mp4", ["red"]).read_bytes()
    for data, expected_term in [
        (b"", "got nothing"),
        (video, "got a video"),
        ("a.png\r\n".encode("utf-16"), "got UTF-16"),
        (bytes(range(256)) * 99, "got other data"),
    ]:
        [(source, error)] = classify_stdin(model, data)
        assert (source, expected_term in error) == ("-", True)


@pytest.mark.parametrize("name", ["img/freeway.png", "img/mdata.png", "OggS.png"])
def test_a_path_that_starts_like_a_video_is_a_path(model, tmp_path, name):
    write_file(tmp_path / name, create_color_image("red"))
    assert classify_stdin(model, f"{name}\n".encode(), cwd=tmp_path) == [(name, "red")]
