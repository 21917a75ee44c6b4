import huggingface_hub
import pytest

from dnnpipe.errors import (
    InvalidArgumentError,
    ModelFileError,
)
from dnnpipe.models import timm_backbone


@pytest.mark.parametrize(
    ("name", "expected_text"),
    [
        ("resnett18", "Did you mean .*resnet18"),
        ("resnet18.nothing", "no weights 'nothing'.*resnet18.a1_in1k"),
        ("hf-hub:someone/model", "unknown model"),
        ("vit_small_patch14_dinov2", "without class names"),
    ],
)
def test_names_that_cannot_be_exported_unchanged(name, expected_text):
    with pytest.raises(InvalidArgumentError, match=expected_text):
        timm_backbone.create_pretrained_model_config(name)


def test_the_pretrained_transform_becomes_the_resize_config():
    model_config = timm_backbone.create_pretrained_model_config("resnet18")
    assert model_config.architecture == "resnet18.a1_in1k"
    assert (model_config.input.filter, model_config.input.frame) == ("bicubic", (235, 235))
    assert model_config.labels[281] == "tabby, tabby cat"


def test_a_download_is_logged_and_its_failure_points_to_weights(tmp_path, monkeypatch, logs):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelFileError, match=r"timm/resnet18\.a1_in1k.*`weights`"):
        timm_backbone.resolve_pretrained_weights("resnet18", None)
    assert "downloading timm/resnet18.a1_in1k" in logs.text
