import hashlib

import numpy as np
import pytest

from dnnpipe.models.outputs import NetworkOutputs, softmax
from dnnpipe.models.self_check import TOLERANCE, SelfCheck, create_synthetic_images

LOGITS = np.array([[90, 0, -40], [-10, 70, 5]], np.float32)
OUTPUTS = NetworkOutputs(softmax(LOGITS), LOGITS, np.arange(1200, dtype=np.float32).reshape(2, -1))
SELF_CHECK = SelfCheck.from_outputs(1, OUTPUTS)


def test_the_synthetic_images_never_change():
    digest = hashlib.sha256(create_synthetic_images(2027, (30, 41, 3), 2)).hexdigest()
    assert digest[:16] == "f6f2f7e6393e2fd3"


def test_the_recorded_outputs_pass_at_any_batch_size():
    assert SELF_CHECK.measure_error(OUTPUTS.select_rows(np.array([0, 1, 1, 0, 1]))) < 1e-5


def test_a_fault_shows_where_softmax_saturates():
    faulty_outputs = LOGITS * 0.8
    assert np.allclose(softmax(faulty_outputs), OUTPUTS.probabilities)
    assert SELF_CHECK.measure_error(OUTPUTS._replace(logits=faulty_outputs)) > TOLERANCE["fp16"]


@pytest.mark.parametrize(
    "faulty_outputs",
    [
        OUTPUTS.select_rows(np.array([1, 0])),
        OUTPUTS._replace(probabilities=softmax(OUTPUTS.probabilities)),
        OUTPUTS._replace(features=OUTPUTS.features * 1.2),
        OUTPUTS._replace(logits=LOGITS * np.nan),
        OUTPUTS._replace(logits=LOGITS[:, :2]),
    ],
    ids=["rows swapped", "softmax twice", "features", "not a number", "shape"],
)
def test_faults_fail(faulty_outputs):
    assert SELF_CHECK.measure_error(faulty_outputs) > TOLERANCE["fp16"]
