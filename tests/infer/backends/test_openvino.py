import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from dnnpipe import Classifier
from dnnpipe.infer.backends import openvino
from tests.helpers import COLORS, create_color_image, write_file

CPU_INFO = Path("/proc/cpuinfo")
IMAGES = [create_color_image(name, seed) for seed in range(50) for name in COLORS]
AUDITED_SCRIPT = """
import sys
def watch(event, arguments):
    if event.startswith(("socket.", "urllib.", "os.fork", "subprocess.")):
        print(event, flush=True)
        raise OSError("refused")
import dnnpipe
dnnpipe.Classifier
sys.addaudithook(watch)
dnnpipe.Classifier(sys.argv[1], "openvino")
print("openvino_telemetry" in sys.modules)
"""


def predict_scores(classifier):
    return [result.probabilities for result in classifier.classify_many(IMAGES)]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("auto", 0.02)])
def test_it_agrees_with_opencv(model, precision, tolerance):
    classifier, expected = (
        Classifier(model, "openvino", precision=precision),
        predict_scores(Classifier(model)),
    )
    np.testing.assert_allclose(predict_scores(classifier), expected, atol=tolerance)
    single_scores = [classifier.classify(image).probabilities for image in IMAGES[:9]]
    np.testing.assert_allclose(single_scores, expected[:9], atol=tolerance)


def test_bf16_is_named_and_can_be_turned_off(model):
    if not (CPU_INFO.exists() and "_bf16" in CPU_INFO.read_text()):
        pytest.skip("this processor has no BF16")
    assert Classifier(model, "openvino").precision == "bf16"
    assert Classifier(model, "openvino", precision="fp32").precision == "fp32"
    tie = np.full((32, 40, 3), 128, np.uint8)
    assert Classifier(model, "openvino").classify(tie).runtime.precision == "fp32"


def test_the_labels_are_those_of_fp32_where_scores_nearly_tie(model):
    red, blue = create_color_image("red"), create_color_image("blue")
    blends = [np.uint8(red * weight + blue * (1 - weight)) for weight in np.linspace(0, 1, 999)]
    labels = [result.label for result in Classifier(model, "openvino").classify_many(blends)]
    assert labels == [result.label for result in Classifier(model).classify_many(blends)]


def test_it_sends_nothing_and_writes_only_its_cache(model, tmp_path):
    # OpenVINO stays silent under CI, which would hide the fault.
    env = {k: v for k, v in os.environ.items() if k not in ("CI", "XDG_CACHE_HOME")}
    command = [sys.executable, "-c", AUDITED_SCRIPT, model]
    assert subprocess.check_output(command, env=env | {"HOME": str(tmp_path)}) == b"False\n"
    assert any(tmp_path.glob(".cache/dnnpipe/openvino/*.blob"))
    assert [path.name for path in tmp_path.iterdir()] == [".cache"]  # Its settings are in ~/intel.


def test_the_cache_evicts_its_oldest_files(model, tmp_path):
    cache_directory = tmp_path / "dnnpipe" / "openvino"
    for age in (1, 2, 3):
        path = write_file(cache_directory / f"old-{age}", b"")
        os.truncate(path, int(0.4 * openvino.MAX_CACHE_BYTES))  # A sparse file.
        os.utime(path, (0, 100 - age))
    script = "import sys, dnnpipe; dnnpipe.Classifier(sys.argv[1], 'openvino')"
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script, model], env=environment, check=True)
    assert sorted(path.name for path in cache_directory.glob("old-*")) == ["old-1", "old-2"]
