import os
import subprocess
import sys

import pytest
from typer.main import get_command

from dnnpipe.cli import app
from dnnpipe.cli.messages import show_parameters_as_flags
from tests.helpers import run_cli

COMMANDS = get_command(app).commands
FAILING_SCRIPT = """
import dnnpipe.cli

@dnnpipe.cli.app.command()
def fail():
    raise KeyError("unforeseen")

dnnpipe.cli.main("fail")
"""


@pytest.mark.parametrize(
    ("command", "message", "expected"),
    [
        ("classify", "expected `top_k` of 1", "expected --top-k of 1"),
        ("classify", "use `force=True`", "use --force"),
        ("classify", "set `address`", "set --ray"),
        ("export", 'use `precision="fp16"`', "use --precision fp16"),
        ("export", "cannot read a`out`.jpg", "cannot read a`out`.jpg"),
        ("export", "give `data`", "give --data"),
        ("train", "check `data`", "check DATA"),
        ("train", "try `flip=False` or `columns`", "try --no-flip or --column"),
        (
            "train",
            "see `dnnpipe backends` or `first_scale`",
            "see `dnnpipe backends` or first-scale",
        ),
    ],
)
def test_parameters_are_shown_as_flags(command, message, expected):
    assert show_parameters_as_flags(message, [COMMANDS[command]]) == expected


@pytest.mark.parametrize(("setting", "has_traceback"), [("", False), ("1", True)])
def test_the_traceback_of_an_unexpected_error_is_printed_on_request(setting, has_traceback):
    environment = os.environ | {"DNNPIPE_TRACEBACK": setting}
    command = [sys.executable, "-c", FAILING_SCRIPT]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 2
    assert result.stderr.splitlines()[-1].startswith("error: unexpected KeyError")
    assert ("in fail" in result.stderr) == has_traceback


@pytest.mark.parametrize("name", ["my `out` file.jpg", "s3://key:SEC`out`RET@localhost/x"])
def test_backticks_in_an_argument_are_neither_translated_nor_unredacted(model, name, tmp_path):
    stderr = run_cli("classify", name, model, cwd=tmp_path).stderr
    assert "--out" not in stderr
    assert "RET" not in stderr
    assert ("s3://localhost" if "://" in name else name) in stderr
