"""Installing dnnpipe into fresh environments, from a wheel, a checkout and a git URL."""

import subprocess
import sys
from functools import partial

import pytest

from tests.export.helpers import ExternalNet, save_external_onnx
from tests.helpers import ROOT, run_cli

pytestmark = pytest.mark.matrix

FIND_TORCH_SCRIPT = "from importlib.util import find_spec; print(find_spec('torch'))"
LIST_FILES_SCRIPT = """
from importlib.metadata import files
print(sorted(str(file) for file in files("dnnpipe") if file.parts[0] == "dnnpipe"))
"""
WINDOWS_GIT_OPTIONS = ("-c", "core.symlinks=false", "-c", "core.autocrlf=true")


def assert_succeeded(result):
    assert result.returncode == 0, result.stderr


def assert_needs_extra(result, extra):
    assert result.returncode == 2
    assert f'pip install ".[{extra}]"' in result.stderr


def assert_demo_runs(environment, output_directory, cwd):
    command = [environment.bin_directory / "dnnpipe", "demo", "--out", output_directory]
    subprocess.run(command, cwd=cwd, check=True)
    assert (output_directory / "predictions.png").is_file()
    assert b"\r" not in (output_directory / "model.labels.txt").read_bytes()


def test_base_install_from_a_wheel(create_environment, wheel, run, model, colors, tmp_path):
    environment = create_environment()
    run_installed_cli = partial(environment.run_cli, cwd=tmp_path)
    environment.run_pip("install", wheel)

    assert environment.run_script(FIND_TORCH_SCRIPT) == "None"
    assert "accuracy 100.00%" in run_installed_cli("eval", model, colors).stdout
    assert_needs_extra(run_installed_cli("train", colors, "--out", "run"), "train")
    assert_needs_extra(run_installed_cli("export", run.path, "--out", "model.onnx"), "train")
    assert_needs_extra(run_installed_cli("demo"), "train")
    assert_needs_extra(run_installed_cli("serve", model), "serve")

    # Without ONNX Runtime, an external file is checked against the onnx package's evaluator.
    external_model = save_external_onnx(ExternalNet(), tmp_path / "external.onnx")
    classify = ["classify", external_model, colors / "test" / "red" / "100.png", "--scale", "0.01"]
    expected_stdout = run_cli(*classify).stdout
    assert expected_stdout
    assert run_installed_cli(*classify).stdout == expected_stdout

    export = ["export", external_model, "--scale", "0.01"]
    assert_succeeded(run_installed_cli(*export, "--out", "fp32.onnx"))
    export_int8 = [*export, "--out", "int8.onnx", "--precision", "int8", "--data", colors]
    assert_needs_extra(run_installed_cli(*export_int8), "tools")
    environment.run_pip("install", f"{wheel}[tools]")
    assert_succeeded(run_installed_cli(*export_int8))


def test_python_3_15_from_a_windows_checkout_a_wheel_and_git(
    create_environment, wheel, colors, tmp_path
):
    environment = create_environment(python_version="3.15")
    run_installed_cli = partial(environment.run_cli, cwd=tmp_path)
    checkout = tmp_path / "checkout"
    subprocess.run(["git", "clone", "--quiet", *WINDOWS_GIT_OPTIONS, ROOT, checkout], check=True)
    assert (checkout / "src" / "dnnpipe" / "infer").is_file()  # It is a symlink in the repository.

    git_url = f"git+{ROOT.as_uri()}".replace("//", "//localhost", 1)  # pip needs a host after "@".
    requirements = [f"{checkout}[train]", f"{wheel}[train]", f"dnnpipe[train] @ {git_url}"]
    installed_files = set()
    for requirement in requirements:
        environment.run_pip("uninstall", "--yes", "dnnpipe")
        environment.run_pip("install", requirement)
        installed_files.add(environment.run_script(LIST_FILES_SCRIPT))
        if requirement == requirements[0]:
            assert_demo_runs(environment, tmp_path / "demo", cwd=checkout)
    assert len(installed_files) == 1

    assert_succeeded(run_installed_cli("train", colors, "--out", "run", "--epochs", 12))
    assert_succeeded(
        run_installed_cli("export", "run", "--out", "model.onnx", "--precision", "fp16")
    )
    assert "accuracy 100.00%" in run_installed_cli("eval", "model.onnx", colors).stdout

    unsupported_commands = {
        "ONNX Runtime": ["export", "run", "--out", "unsupported.onnx", "--precision", "int8"],
        "Ray": ["classify", "model.onnx", colors, "--ray", "--out", "unsupported"],
    }
    for library, arguments in unsupported_commands.items():
        result = run_installed_cli(*arguments)
        assert result.returncode == 2
        [message] = result.stderr.splitlines()
        assert library in message
        assert "Python 3.15" in message
    assert not list(tmp_path.glob("unsupported*"))

    result = run_installed_cli("shrink", "run", "--out", "small.onnx", "--max-drop", 50)
    assert_succeeded(result)
    first_message = result.stderr.splitlines()[0]
    assert "skipping" in first_message
    assert "INT8" in first_message


@pytest.mark.parametrize(
    "platform_tags",
    [
        ["manylinux_2_28_aarch64", "manylinux2014_aarch64"],
        ["macosx_14_0_arm64"],
        ["win_amd64"],
    ],
    ids=lambda platform_tags: platform_tags[0],
)
def test_base_install_resolves_on_other_platforms(platform_tags, wheel, tmp_path):
    command = [sys.executable, "-m", "pip", "download", "-q", "--only-binary=:all:"]
    command += [f"--platform={tag}" for tag in platform_tags]
    subprocess.run([*command, "--dest", tmp_path, wheel], check=True)
    assert any(tmp_path.glob("opencv_python_headless-*.whl"))
