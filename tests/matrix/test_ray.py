"""A real Ray, in a network namespace that has only loopback."""

import shutil
import sys
from pathlib import Path

import pytest
from pyarrow import parquet

from tests.matrix.namespace import run_in_namespace
from tests.test_docs import RAY_EXAMPLE

pytestmark = pytest.mark.matrix

SCENARIO_SCRIPT = Path(__file__).with_name("ray_scenarios.py")
TIMEOUT_SECONDS = 480


@pytest.mark.parametrize("scenario", ["worker_crash", "resume_after_kill", "two_nodes"])
def test_ray_scenario(scenario, model, colors, tmp_path):
    command = [sys.executable, SCENARIO_SCRIPT, scenario, model, colors / "train", tmp_path]
    result = run_in_namespace(command, timeout=TIMEOUT_SECONDS)
    assert result.returncode == 0, result.stderr


def test_documented_example(model, colors, tmp_path):
    shutil.copy(model, tmp_path / "model.onnx")
    shutil.copytree(colors / "test", tmp_path / "photos")
    script = f"import os; os.chdir({str(tmp_path)!r})\n{RAY_EXAMPLE.code}"
    result = run_in_namespace([sys.executable, "-c", script], timeout=TIMEOUT_SECONDS)
    assert result.returncode == 0, result.stderr
    assert len(parquet.read_table(tmp_path / "labels")) == 15
