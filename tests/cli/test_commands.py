import json
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import cv2
import pytest

from tests.helpers import create_color_image, encode_image, run_cli, write_file


def test_the_main_job_through_the_entry_modules(colors, tmp_path):
    options = ["--model", "mlp:240-16-3", "--size", "10x8", "--epochs", 20]
    train_result = run_cli(
        colors, "--out", "my run", *options, module="dnnpipe.train", cwd=tmp_path
    )
    assert train_result.returncode == 0, train_result.stderr
    assert "epoch 20/20" in train_result.stderr
    assert "\x1b" not in train_result.stderr
    assert "leaked" not in train_result.stderr
    suggested = shlex.split(train_result.stderr.splitlines()[-1])
    assert suggested[:3] == ["next:", "dnnpipe", "export"]
    assert run_cli(*suggested[3:], module="dnnpipe.export", cwd=tmp_path).returncode == 0
    model = tmp_path / "my run.onnx"
    assert "red" in run_cli(model, colors / "test/red/100.png", module="dnnpipe.infer").stdout
    result = json.loads(run_cli("eval", model, colors, "--format", "json").stdout)
    expected = {"accuracy": 1, "count": 15, "backend": "opencv", "target": "cpu"}
    assert {key: result[key] for key in expected} == expected


def test_the_demo(tmp_path):
    result = run_cli("demo", cwd=tmp_path)
    assert (result.returncode, "leaked" in result.stderr) == (0, False), result.stderr
    commands = [shlex.split(line)[2:] for line in result.stdout.splitlines() if line[:1] == "$"]
    assert [command[0] for command in commands] == ["train", "export", "eval", "classify"]
    assert (
        json.loads(run_cli(*commands[2], "--format", "json", cwd=tmp_path).stdout)["accuracy"] > 0.8
    )
    assert cv2.imread(str(tmp_path / "dnnpipe-demo" / "predictions.png")).std() > 20
    assert "--force" in run_cli("demo", cwd=tmp_path).stderr
    user_file = write_file(tmp_path / "dnnpipe-demo" / "pictures" / "1.png", b"mine")
    assert "did not write" in run_cli("demo", "--force", cwd=tmp_path).stderr
    assert user_file.read_bytes() == b"mine"


def test_an_unreadable_image_is_named_and_the_rest_go_on(model, tmp_path):
    write_file(tmp_path / "1.png", create_color_image("red"))
    broken = write_file(tmp_path / "2.jpg", encode_image(create_color_image("red"), "JPEG")[:-40])
    write_file(tmp_path / "3.png", create_color_image("blue"))
    result = run_cli("classify", model, tmp_path, "missing.png", "--format", "jsonl", "--top-k", 2)
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert result.returncode == 1
    assert [row.get("label") for row in rows] == ["red", None, "blue", None]
    assert rows[1] == {"source": str(broken), "error": "truncated: the JPEG has no end marker"}
    assert len(rows[0]["top"]) == 2
    assert str(broken) in result.stderr


def test_eval_exits_1_if_an_image_is_unreadable(model, tmp_path):
    write_file(tmp_path / "red" / "1.png", create_color_image("red"))
    write_file(tmp_path / "red" / "2.png", b"")
    result = run_cli("eval", model, tmp_path)
    assert result.returncode == 1
    assert "100.00%" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "expected_term"),
    [
        (["classify", "missing.onnx", "x.png"], "missing.onnx"),
        (["classify", "broken.onnx", "x.png"], "truncated or damaged"),
        (["classify", ".", "x.png"], "is a directory"),
        (["classify", "photo.png", "MODEL"], "name the model first"),
        (["classify", "MODEL", "x.png", "--backend", "cuda"], "cuda"),
        (["classify", "MODEL", "x.png", "--threads", "0"], "--threads"),
        (["eval", "MODEL", "nowhere"], "does not exist"),
    ],
)
def test_an_error_is_one_line_and_exit_2(model, tmp_path, arguments, expected_term):
    write_file(tmp_path / "broken.onnx", model.read_bytes()[:500])
    write_file(tmp_path / "photo.png", create_color_image("red"))
    result = run_cli(*(model if word == "MODEL" else word for word in arguments), cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    [line] = result.stderr.splitlines()
    assert line.startswith("error: ")
    assert expected_term in line


@pytest.mark.parametrize(("stop_method", "code"), [("ctrl-c", 130), ("closed pipe", 1)])
def test_stopping_early_is_quiet(model, colors, stop_method, code):
    command = [sys.executable, "-m", "dnnpipe", "classify", model, *[colors] * 500]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        if stop_method == "ctrl-c":
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        process.stdout.close()
        assert process.stderr.read().strip() == b""
    assert process.returncode == code


def test_classifying_loads_neither_torch_nor_onnx(model, colors):
    script = (
        "import sys, dnnpipe.cli; assert 'cv2' not in sys.modules;"
        "dnnpipe.evaluate(*sys.argv[1:]); print({'torch', 'onnx'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, model, colors], text=True)
    assert output == "set()\n"


def test_backends_and_bench(model):
    rows = json.loads(run_cli("backends", "--format", "json").stdout)
    assert {key: rows[0][key] for key in ("backend", "target", "works", "precision")} == {
        "backend": "opencv",
        "target": "cpu",
        "works": True,
        "precision": "fp32",
    }
    assert all(row["works"] or row["reason"] for row in rows)
    assert re.search(r"(?m)^openvino +cpu +yes", run_cli("backends").stdout)
    bench_result = run_cli("bench", model)
    assert re.search(r"(?m)^opencv +cpu +fp32", bench_result.stdout)
    assert "next: dnnpipe classify" in bench_result.stderr


@pytest.mark.parametrize("arch", ["6.1", "nine", "9.0;reboot"])
def test_build_cuda_refuses_a_wrong_architecture_before_any_download(tmp_path, arch):
    result = run_cli("build-cuda", "--arch", arch, cwd=tmp_path)
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])


def test_a_full_disk_under_the_results_is_one_error(model, colors):
    with Path("/dev/full").open("w") as full_device:
        command = [sys.executable, "-m", "dnnpipe", "classify", model, colors]
        result = subprocess.run(command, stdout=full_device, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
    assert "No space left" in result.stderr
