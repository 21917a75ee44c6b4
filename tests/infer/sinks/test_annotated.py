import re
import resource
import signal
import subprocess
import sys

import cv2
import pytest

from dnnpipe import Classifier, InvalidArgumentError, OutputError, OutputExistsError
from dnnpipe.data.video import read_frames
from dnnpipe.infer.sinks.canvas import Canvas
from dnnpipe.infer.sinks.destination import Destination
from dnnpipe.infer.sinks.video import DrawnFrame, VideoSink
from tests.helpers import COLORS, create_color_image, run_cli, write_file, write_video


def test_images_and_videos_into_a_directory(model, tmp_path):
    large_path = write_file(tmp_path / "a" / "p.png", create_color_image("red", size=(600, 400)))
    small_path, video = (
        write_file(tmp_path / "b" / "p.png", create_color_image("blue")),
        write_video(tmp_path / "v.avi", [*COLORS] * 4),
    )
    assert (
        run_cli(
            "classify",
            model,
            large_path,
            video,
            small_path,
            "--every",
            2,
            "--save",
            tmp_path / "out",
        ).returncode
        == 0
    )
    first, second, saved_video = sorted(
        (tmp_path / "out").iterdir(), key=lambda p: (p.suffix, len(p.name))
    )
    assert (first.name, second.name[:2], saved_video.name) == ("p.jpg", "p-", "v.mp4")
    image = cv2.imread(str(first))
    assert (image.shape, cv2.imread(str(second)).shape) == ((400, 600, 3), (256, 320, 3))
    assert image[:30, :60].min(2).max() > 200 > image[50:].min(2).max()  # White letters.
    saved = list(read_frames(saved_video, 1))
    assert [frame.pixels[-1].mean(0).argmax() for frame in saved] == [0, 2, 1, 0, 2, 1]
    assert saved[0].rate == 5


def test_one_input_to_a_file(model, colors, tmp_path):
    classifier, photo = Classifier(model), write_file(tmp_path / "p.png", create_color_image("red"))
    out, video = tmp_path / "out.png", write_video(tmp_path / "v.avi", ["red"] * 3)
    list(classifier.classify_many(photo, save=out))
    list(classifier.classify_many(video, save=tmp_path / "out.mp4"))
    assert out.read_bytes().startswith(b"\x89PNG")
    assert len(list(read_frames(tmp_path / "out.mp4", 1))) == 3
    with pytest.raises(OutputExistsError):
        list(classifier.classify_many(photo, save=out))
    for source, path, expected_term in [
        (photo, photo, "is an input"),
        (colors, tmp_path / "new.png", "one input"),
        ([out, photo], photo, "is an input"),
        (tmp_path, tmp_path, "is an input"),
        (photo, tmp_path / "new.mp4", "one video"),
        (video, tmp_path / "new.webm", ".avi"),
        (photo, tmp_path / "labels.csv", "--format csv"),
    ]:
        with pytest.raises(InvalidArgumentError, match=expected_term) as raised:
            list(classifier.classify_many(source, save=path, force=True))
        assert raised.value.parameter == "save"


def test_dropped_frames_keep_the_speed_of_a_recording(tmp_path):
    destination = Destination(tmp_path / "out.avi", "save", force=False)
    with VideoSink(destination, Canvas.draw_labels, every=1) as sink:
        for number in (3, 4, 9):
            sink.write(DrawnFrame("camera 0", number, 10, create_color_image("red")))
    assert len(list(read_frames(tmp_path / "out.avi", 1))) == 7


@pytest.mark.parametrize("stop_method", [signal.SIGINT, signal.SIGTERM])
def test_being_stopped_leaves_a_video_that_plays(model, tmp_path, stop_method):
    video, out = write_video(tmp_path / "v.avi", ["red"] * 3000), tmp_path / "out"
    command = [
        sys.executable,
        "-m",
        "dnnpipe",
        "classify",
        model,
        video,
        "--save",
        out,
        "--format",
        "jsonl",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline(), process.stdout.readline()
        process.send_signal(stop_method)
        process.stdout.read()
    assert (process.returncode, [path.name for path in out.iterdir()]) == (130, ["v.mp4"])
    assert 2 <= len(list(read_frames(out / "v.mp4", 1))) < 3000


def test_a_full_disk_leaves_no_broken_video(model, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    video, out = write_video(tmp_path / "v.avi", [*COLORS] * 30), tmp_path / "out"
    result = run_cli("classify", model, video, "--save", out, preexec_fn=limit_file_size)
    assert (result.returncode, list(out.iterdir())) == (2, [])
    assert "disk is full" in result.stderr


@pytest.mark.skipif(not re.search("GUI: +NONE", cv2.getBuildInformation()), reason="it has windows")
def test_show_says_how_to_get_windows(model, colors):
    result = run_cli("classify", model, colors, "--show")
    assert (result.returncode, result.stdout) == (2, "")
    assert "pip install opencv-python" in result.stderr


@pytest.mark.parametrize("suffix", [".png", ".mp4"])
def test_of_two_jobs_that_save_to_one_file_the_later_is_refused(model, tmp_path, suffix):
    source, output_path = tmp_path / f"in{suffix}", tmp_path / f"out{suffix}"
    if suffix == ".png":
        write_file(source, create_color_image("red"))
    else:
        write_video(source, ["red"] * 3)
    first, second = (Classifier(model).classify_many(source, save=output_path) for _ in range(2))
    next(first)
    with pytest.raises(OutputError):
        next(second)
    list(first)
    assert output_path.is_file()
