import json
import struct

import cv2
import pytest

from dnnpipe import Failure, PictureError
from dnnpipe.data.video import read_frames
from tests.helpers import (
    COLORS,
    SHARED,
    create_color_image,
    needs_shared,
    run_cli,
    write_file,
    write_video,
)

LABELS = [*COLORS] * 10


@pytest.mark.parametrize("name", ["é, 12:30 %d.mp4", "a.avi", "a.mkv", "no suffix"])
def test_every_frame_in_order(classifier, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / f"x{name[-4:] if '.' in name else '.mp4'}", LABELS).rename(name)
    results = [(r.source, r.frame, r.label) for r in classifier.classify_many(name)]
    assert results == [(name, number, label) for number, label in enumerate(LABELS)]


def test_every_nth_frame_among_images(model, tmp_path):
    video, photo = (
        write_video(tmp_path / "v.mp4", LABELS),
        write_file(tmp_path / "a.png", create_color_image("red")),
    )
    arguments = "classify", model, photo, tmp_path / "*.mp4", "--every", 13, "--format"
    rows = [json.loads(line) for line in run_cli(*arguments, "jsonl").stdout.splitlines()]
    assert [(r.get("frame"), r["label"]) for r in rows] == [
        (None, "red"),
        (0, "blue"),
        (13, "green"),
        (26, "red"),
    ]
    assert [line.split(",")[-1] for line in run_cli(*arguments, "csv").stdout.splitlines()] == [
        "frame",
        "",
        "0",
        "13",
        "26",
    ]
    assert f"{video}, frame 13" in run_cli(*arguments, "table").stdout
    assert "--every" in run_cli("classify", model, video, "--every", 0).stderr


def test_videos_in_a_directory_are_excluded(classifier, tmp_path):
    (
        write_video(tmp_path / "v.mp4", LABELS),
        write_file(tmp_path / "a.png", create_color_image("red")),
    )
    assert len(list(classifier.classify_many(tmp_path))) == 1
    with pytest.raises(PictureError, match="a video; expected JPEG"):
        classifier.classify(tmp_path / "v.mp4")


def test_a_rotated_video_is_turned_upright(tmp_path):
    data = bytearray(write_video(tmp_path / "v.mp4", LABELS).read_bytes())
    matrix = data.index(b"tkhd") + 44
    struct.pack_into(">5i", data, matrix, 0, 0x10000, 0, -0x10000, 0)
    assert next(read_frames(write_file(tmp_path / "v.mp4", data), 1)).pixels.shape == (64, 48, 3)


@pytest.mark.parametrize("suffix", [".mp4", ".avi", ".mkv"])
def test_a_truncated_video_is_named_after_what_it_has(model, suffix, tmp_path):
    path = write_video(tmp_path / f"v{suffix}", LABELS * 3)
    write_file(path, path.read_bytes()[: path.stat().st_size // 2])
    result = run_cli("classify", model, path, "--format", "jsonl")
    assert result.returncode == 1
    assert "damaged or truncated" in json.loads(result.stdout.splitlines()[-1])["error"]
    assert len(result.stderr.splitlines()) == 2  # Ours, and nothing of FFmpeg's.


def test_a_playlist_is_not_followed(classifier, tmp_path):
    write_video(tmp_path / "other.avi", LABELS)
    playlist = write_file(tmp_path / "v.mp4", b"ffconcat version 1.0\nfile other.avi\n")
    [result] = classifier.classify_many(playlist)
    assert "not an image" in result.error


def test_a_camera_by_its_number(classifier, tmp_path, monkeypatch):
    """No camera is to be had, so a file stands behind number 3."""
    video, capture = write_video(tmp_path / "v.avi", ["green"] * 30), cv2.VideoCapture
    monkeypatch.setattr(cv2, "VideoCapture", lambda n: capture(str(video)) if n == 3 else capture())
    monkeypatch.chdir(tmp_path)
    for name in (3, "3", "/dev/video3"):
        *_, last, ended = classifier.classify_many([name])
        assert "stopped sending after 30" in ended.error
        assert (last.source, last.frame, last.label) == ("camera 3", 29, "green")
    [result] = classifier.classify_many(4)
    assert isinstance(result, Failure)
    assert "no such camera" in result.error
    write_file(tmp_path / "3", create_color_image("red"))
    assert [r.label for r in classifier.classify_many("3")] == ["red"]


@needs_shared
def test_a_real_video(classifier):
    results = classifier.classify_many(SHARED / "formats" / "video" / "cup.mp4")
    assert [result.frame for result in results] == list(range(217))


def overstate_length(path, factor):
    """As a longer sound track does: only the container's duration grows."""
    data = bytearray(path.read_bytes())
    offset = data.index(b"\x44\x89\x88") + 3  # Matroska's Duration, as a double.
    struct.pack_into(">d", data, offset, factor * struct.unpack_from(">d", data, offset)[0])
    return write_file(path, data)


def test_a_healthy_video_whose_container_overstates_its_length(tmp_path, logs):
    path = overstate_length(write_video(tmp_path / "v.mkv", LABELS), 2)
    assert cv2.VideoCapture(str(path)).get(cv2.CAP_PROP_FRAME_COUNT) == 2 * len(LABELS)
    assert (len(list(read_frames(path, 1))), logs.text) == (len(LABELS), "")


def test_an_edit_list_that_trims_frames(tmp_path):
    data = bytearray(write_video(tmp_path / "v.mp4", LABELS).read_bytes())
    struct.pack_into(">I", data, data.index(b"elst") + 12, 1500)  # Its duration, in milliseconds.
    assert len(list(read_frames(write_file(tmp_path / "v.mp4", data), 1))) == 15


@pytest.mark.parametrize("filler", [b"\0", b"\xff"])
@pytest.mark.parametrize("suffix", [".avi", ".mkv", ".mp4"])
def test_a_video_of_full_size_with_a_damaged_half_is_reported(suffix, filler, tmp_path):
    data = write_video(tmp_path / f"v{suffix}", LABELS * 3).read_bytes()
    end = data.rindex(b"moov") - 4 if suffix == ".mp4" else len(data)
    path = write_file(tmp_path / f"v{suffix}", data[: end // 2].ljust(end, filler) + data[end:])
    with pytest.raises(PictureError, match="damaged"):
        list(read_frames(path, 1))
