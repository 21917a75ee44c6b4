import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dnnpipe
from dnnpipe import Classifier, ModelFileError
from dnnpipe.data.image.resize import ResizeConfig, to_blob
from dnnpipe.infer.heatmap import upsample_activation_map
from tests.helpers import COLORS, create_scene, edit_model, run_cli, write_file, write_video
from tests.programs import RESIZE_SETTINGS
from tests.torch_helpers import build_model, create_random_classifier


def create_spot_image(name, seed, width=96, height=64):
    """A colored square on gray noise, inside what a crop keeps; and its corner."""
    generator = np.random.default_rng(seed)
    image = generator.integers(90, 160, (height, width, 1), np.uint8).repeat(3, 2)
    x, y = generator.integers(16, 60), generator.integers(0, 44)
    image[y : y + 20, x : x + 20] = COLORS[name]
    return image, (x, y)


@pytest.mark.parametrize("resize", ["crop", "stretch", "letterbox"])
def test_the_heatmap_peaks_on_the_object(resize, tmp_path):
    for seed, name in enumerate([*COLORS] * 40):
        write_file(tmp_path / "data" / name / f"{seed}.png", create_spot_image(name, seed)[0])
    options = {"model": "cnn", "size": 40, "resize": resize, "epochs": 12}
    run = dnnpipe.train_model(tmp_path / "data", tmp_path / "run", **options)
    classifier, hits = Classifier(dnnpipe.export_model(run.path, tmp_path / "m.onnx").path), 0
    for seed, name in enumerate([*COLORS] * 10, 1000):
        image, (x, y) = create_spot_image(name, seed)
        prediction, heatmap = classifier.explain(image)
        row, column = np.unravel_index(heatmap.argmax(), (64, 96))
        hits += prediction.label == name and x <= column < x + 20 and y <= row < y + 20
    assert hits >= 27


@given(
    st.sampled_from(RESIZE_SETTINGS),
    st.integers(60, 400),
    st.integers(60, 400),
    st.floats(0.4, 0.6),
)
def test_a_cell_lands_where_its_pixels_came_from(settings, width, height, fraction):
    frame = {"frame": (70, 50)} if "frame" in settings else {}
    resize_config = ResizeConfig(width=60, height=40, **settings | frame)
    x, y = round(width * fraction), height // 2
    spot = cv2.GaussianBlur(
        cv2.circle(np.zeros((height, width), np.uint8), (x, y), 9, 255, -1), (0, 0), 3
    )
    visible = (resize_config.preprocess(spot)[..., 0] > 130).astype(np.float32)
    if visible.any() and not (visible[:, [0, -1]].any() or visible[[0, -1]].any()):
        heatmap = upsample_activation_map(
            visible, resize_config.get_visible_window(width, height), width, height
        )
        rows, columns = np.nonzero(heatmap > 0.5)
        assert np.hypot(columns.mean() - x, rows.mean() - y) < 1 + max(width / 60, height / 40)


@pytest.mark.parametrize("backend", ["opencv", "openvino"])
def test_for_a_linear_head_it_is_the_evidence_for_the_class(backend, tmp_path):
    network, image = create_random_classifier("resnet18", 96, 64), create_scene(96, 64)
    classifier = Classifier(
        write_file(tmp_path / "m.onnx", build_model(network)[0].data), backend, precision="fp32"
    )
    *_, prediction = classifier.classify_many([image] * 40, explain=tmp_path / "out")
    with torch.no_grad():
        feature_map = network.body.forward_features(
            network.normalize(torch.from_numpy(to_blob(image[None])))
        )
        weights = network.body.fc.weight - network.body.fc.weight.mean(0)
        expected = (weights[prediction.top[0].index, :, None, None] * feature_map[0]).relu().sum(0)
    np.testing.assert_allclose(prediction.activation_maps[0], expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "side", "precision"),
    [
        ("mobilenetv3_small_050", 96, "fp16"),
        ("test_convnext", 96, "fp32"),
        ("cnn", 48, "int8"),
        ("swin_tiny_patch4_window7_224", 224, "fp32"),
    ],
)
def test_other_heads_and_precisions(name, side, precision, tmp_path):
    for seed in range(8):
        write_file(tmp_path / "photos" / f"{seed}.png", create_scene(side, side, seed))
    fp32_path = write_file(
        tmp_path / "plain.onnx", build_model(create_random_classifier(name, side, side))[0].data
    )
    options = {"precision": precision, "data": tmp_path / "photos", "max_drop": 100}
    classifier = Classifier(dnnpipe.export_model(fp32_path, tmp_path / "m.onnx", **options).path)
    heatmap = classifier.explain(create_scene(200, 100))[1]
    assert (heatmap.shape, heatmap.max(), heatmap[:, :45].max()) == ((100, 200), 1, 0)


def test_the_command_saves_images_and_videos(model, tmp_path):
    model = edit_model(
        model, tmp_path / "m.onnx", lambda _, metadata: metadata["input"].update(mode="crop")
    )
    photo, video = (
        write_file(tmp_path / "p.png", create_scene(640, 400)),
        write_video(tmp_path / "v.avi", ["red"] * 3),
    )
    result = run_cli("classify", model, photo, video, "--explain", tmp_path / "out")
    assert (result.returncode, result.stdout) == (
        0,
        run_cli("classify", model, photo, video).stdout,
    )
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["p.jpg", "v.mp4"]
    saved = cv2.imread(str(tmp_path / "out" / "p.jpg"))
    assert saved[100:, :60].mean() < 0.4 * create_scene(640, 400)[100:, :60].mean()  # Cropped away.


@pytest.mark.parametrize(
    ("name", "side", "expected_term"),
    [
        ("mlp:192-5", 8, "no feature map"),
        ("test_vit", 64, "no feature map"),
        ("resnet18", 32, "single cell"),
    ],
)
def test_without_a_feature_map_it_refuses_at_once(name, side, expected_term, tmp_path):
    model = write_file(
        tmp_path / "m.onnx", build_model(create_random_classifier(name, side, side))[0].data
    )
    with pytest.raises(ModelFileError, match=expected_term):
        Classifier(model).classify_many([], explain=tmp_path / "out")
