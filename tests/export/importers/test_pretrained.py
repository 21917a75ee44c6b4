"""timm's pretrained models, with their real weights. The first run downloads 70 MB."""

import io
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import timm
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image, ImageCms

import dnnpipe
from dnnpipe.models import timm_backbone
from tests.helpers import SHARED, needs_shared, read_documented_script

PORTRAIT = get_sample_data("grace_hopper.jpg", asfileobj=False)


class PretrainedModel(NamedTuple):
    path: Path
    classifier: dnnpipe.Classifier
    classify_in_timm: Callable


@pytest.fixture(scope="module", params=["resnet18.a1_in1k", "mobilenetv3_large_100.ra_in1k"])
def pretrained(request, tmp_path_factory):
    name = request.param
    try:
        weights = timm_backbone.resolve_pretrained_weights(name, None)
    except dnnpipe.DnnpipeError as error:
        pytest.skip(str(error))
    path = tmp_path_factory.mktemp("pretrained") / "model.onnx"
    dnnpipe.export_model(f"timm/{name}", path)
    network = timm.create_model(name, pretrained=True, pretrained_cfg_overlay={"file": weights})
    network.eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))

    @torch.no_grad()
    def classify_in_timm(photo):
        image = Image.open(photo).convert("RGB")
        if profile := image.info.get("icc_profile"):  # The phones' is Display P3.
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb)
        return network(transform(image)[None]).softmax(1)[0].numpy()

    return PretrainedModel(path, dnnpipe.Classifier(path), classify_in_timm)


def test_prediction_matches_timm(pretrained):
    prediction = pretrained.classifier.classify(PORTRAIT)
    expected = pretrained.classify_in_timm(PORTRAIT)
    assert prediction.top[0].index == expected.argmax()
    np.testing.assert_allclose(prediction.probabilities, expected, atol=0.03)


def test_documented_script_matches_the_classifier(pretrained, monkeypatch):
    frame_width, _ = pretrained.classifier.metadata.input.frame
    script = read_documented_script("A pretrained model").replace("256", str(frame_width))
    shutil.copy(PORTRAIT, pretrained.path.with_name("photo.jpg"))
    monkeypatch.chdir(pretrained.path.parent)
    namespace = {}
    exec(script, namespace)
    expected = pretrained.classifier.classify(PORTRAIT).probabilities
    np.testing.assert_allclose(namespace["scores"], expected, atol=5e-3)


@needs_shared
def test_scores_match_timm_on_many_photos(pretrained):
    photos = [*sorted(SHARED.glob("beans/test/*/*"))[::8], *SHARED.glob("formats/phone/*.jpg")]
    for photo, prediction in zip(photos, pretrained.classifier.classify_many(photos), strict=True):
        expected = pretrained.classify_in_timm(photo)
        np.testing.assert_allclose(prediction.probabilities, expected, atol=0.06)
