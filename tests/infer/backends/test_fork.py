"""A `Classifier` in other processes. Each scenario is a program, so that it forks no test."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

from dnnpipe import Classifier
from tests.helpers import create_color_image, write_file

POOL_SCRIPT = """
import multiprocessing, sys, dnnpipe
if __name__ == "__main__":
    model, backend, method, *paths = sys.argv[1:]
    classifier = dnnpipe.Classifier(model, backend)
    classifier.classify(paths[0])
    with multiprocessing.get_context(method).Pool(2) as pool:
        try:
            print(*(prediction.label for prediction in pool.map(classifier.classify, paths)))
        except dnnpipe.DnnpipeError as error:
            print(error)
"""
# The parent is in the middle of a stream, and the child ends through the interpreter's shutdown.
FORK_SCRIPT = """
import os, signal, sys, dnnpipe
model, backend, path = sys.argv[1:]
classifier = dnnpipe.Classifier(model, backend)
stream = classifier.classify_many([path] * 200)
next(stream)
if not os.fork():
    signal.alarm(60)
    try:
        print(classifier.classify(path).label, len(list(classifier.classify_many([path] * 99))))
    except dnnpipe.DnnpipeError as error:
        print(error)
    sys.exit()
print(os.wait()[1], len(list(stream)))
"""


def run_script(script, tmp_path, *arguments):
    command = [sys.executable, write_file(tmp_path / "script.py", script.encode()), *arguments]
    return subprocess.check_output(command, text=True, timeout=120).splitlines()


@pytest.mark.parametrize("backend", ["opencv", "openvino"])
def test_a_pickled_copy_needs_no_file_and_keeps_its_options(model, backend, tmp_path):
    path, image = write_file(tmp_path / "m.onnx", model.read_bytes()), create_color_image("red")
    classifier = Classifier(path, backend, precision="fp32", threads=1)
    expected = classifier.explain(image)[0]
    path.unlink()
    copy = pickle.loads(pickle.dumps(classifier))
    assert (copy.runtime, copy.labels) == (classifier.runtime, classifier.labels)
    np.testing.assert_allclose(copy.classify(image).probabilities, expected.probabilities, 1e-5)


@pytest.mark.parametrize(
    ("backend", "method", "expected"),
    [
        ("opencv", "fork", "red blue"),
        ("openvino", "forkserver", "red blue"),
        ("openvino", "fork", "'spawn' or 'forkserver'"),
    ],
)
def test_a_process_pool(model, colors, tmp_path, backend, method, expected):
    paths = [colors / "test" / name / "100.png" for name in ("red", "blue")]
    [output] = run_script(POOL_SCRIPT, tmp_path, model, backend, method, *paths)
    assert expected in output


@pytest.mark.parametrize(("backend", "expected"), [("opencv", "red 99"), ("openvino", "forked")])
def test_an_inherited_classifier_works_or_raises(model, colors, tmp_path, backend, expected):
    path = colors / "test" / "red" / "100.png"
    child_output, parent_output = run_script(FORK_SCRIPT, tmp_path, model, backend, path)
    assert expected in child_output
    assert parent_output == "0 199"
