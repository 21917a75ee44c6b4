import json

import pytest

import dnnpipe
from dnnpipe.errors import ModelFileError
from dnnpipe.reporting.inspection import format_inspection_table
from tests.export.helpers import ExternalNet, raises_invalid_argument, save_external_onnx
from tests.helpers import run_cli


def test_table_shows_labels_input_and_operators(model):
    table = format_inspection_table(dnnpipe.inspect_model(model))
    assert table.startswith("size ")
    for fact in ("blue | green | red", "image Nx3x32x40, BGR", "40x32 color, stretch", "Conv 6"):
        assert fact in table


def test_command_prints_each_format(model):
    result = dnnpipe.inspect_model(model)
    assert run_cli("inspect", model).stdout == format_inspection_table(result) + "\n"
    assert run_cli("inspect", model, "--program", "python").stdout == result.program("python")
    document = json.loads(run_cli("inspect", model, "--format", "json").stdout)
    assert (document["labels"], document["precision"]) == (["blue", "green", "red"], "fp32")
    assert (document["size"], document["operators"]["Softmax"]) == (model.stat().st_size, 1)
    assert document["input"]["mode"] == "stretch"


def test_external_file_has_a_graph_but_no_program(tmp_path):
    path = save_external_onnx(ExternalNet(), tmp_path / "net.onnx", dynamic_axes=(0,))
    result = dnnpipe.inspect_model(path)
    assert (result.metadata, result.inputs) == (None, {"image": [None, 3, 24, 32]})
    with pytest.raises(ModelFileError, match="dnnpipe export"):
        result.program("cpp")


def test_unknown_language_is_rejected(model):
    with raises_invalid_argument("language"):
        dnnpipe.inspect_model(model).program("rust")
