import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dnnpipe import Classifier, ModelFileError
from dnnpipe.models.model_file import MissingMetadataError, read_model_file
from tests.helpers import edit_model, write_file


@pytest.mark.parametrize(
    ("change", "expected_term"),
    [
        (lambda metadata: metadata.update(format_version=99), "format version 99.*upgrade"),
        (lambda metadata: metadata.pop("format_version"), "format_version"),
        (lambda metadata: metadata["labels"].pop(), "2 labels for 3 outputs"),
        (lambda metadata: metadata["input"].update(mode="warp"), "input mode"),
        (lambda metadata: metadata["input"].update(width=10**6), "input width"),
        (lambda metadata: metadata["self_check"]["logits"][1].pop(), "rows differ"),
    ],
)
def test_invalid_metadata_names_the_field(color_model, tmp_path, change, expected_term):
    with pytest.raises(ModelFileError, match=expected_term):
        read_model_file(
            edit_model(color_model, tmp_path / "m.onnx", lambda graph, metadata: change(metadata))
        )


def test_an_external_model_has_no_metadata(color_model, tmp_path):
    proto = onnx.load(color_model)
    proto.ClearField("metadata_props")
    with pytest.raises(MissingMetadataError):
        read_model_file(write_file(tmp_path / "m.onnx", proto.SerializeToString()))


@given(fraction=st.floats(0, 0.9999))
def test_any_truncation_is_refused(color_model, fraction):
    data = color_model.read_bytes()
    with pytest.raises(ModelFileError):
        read_model_file(
            write_file(color_model.with_name("cut.onnx"), data[: int(len(data) * fraction)])
        )


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=2)
    ),
    max_leaves=5,
)


@given(st.data(), VALUES)
def test_any_value_under_any_key_gives_metadata_or_an_error(color_model, data, value):
    def change(graph, metadata):
        part = data.draw(st.sampled_from([metadata, metadata["input"], metadata["self_check"]]))
        part[data.draw(st.sampled_from(sorted(part)))] = value

    path = edit_model(color_model, color_model.with_name("any.onnx"), change)
    try:
        metadata = read_model_file(path).metadata
    except ModelFileError as error:
        assert str(path) in str(error)
    else:
        assert type(metadata).model_validate_json(metadata.to_json()) == metadata


@given(junk=st.binary(max_size=40))
def test_any_other_file_is_refused(color_model, junk):
    with pytest.raises(ModelFileError):
        Classifier(write_file(color_model.with_name("junk.onnx"), junk))
