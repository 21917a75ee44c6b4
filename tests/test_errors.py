import pickle
from pathlib import Path

import pytest

import dnnpipe


@pytest.mark.parametrize(
    "error",
    [
        dnnpipe.PictureError("damaged"),
        dnnpipe.InvalidArgumentError("top_k", "expected `top_k` of 1 or more"),
        dnnpipe.OutputExistsError(Path("model.onnx"), "model.onnx exists"),
        dnnpipe.MissingExtraError("torch"),
    ],
)
def test_an_error_crosses_a_process_boundary_unchanged(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
