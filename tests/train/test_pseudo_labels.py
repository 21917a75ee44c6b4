from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dnnpipe.train.label_propagation import propagate_labels
from tests.helpers import write_file
from tests.train.helpers import run_train


def draw_arc_point(position, ring):
    """An image on one of two curves, which lie near each other all along."""
    angle, radius = 3 * position, (110, 60)[ring]
    levels = np.array([128 + radius * np.cos(angle), 128 + radius * np.sin(angle), 255])
    return np.tile(levels.round().astype(np.uint8), (2, 2, 1))


def test_labels_propagate_along_chains_of_similar_images():
    positions = np.tile(np.linspace(0, 1, 150), 2)
    rings = np.repeat([0, 1], 150)
    features = np.array(
        [draw_arc_point(*point)[0, 0] for point in zip(positions, rings, strict=True)], "f"
    )
    # One label at each end: by distance alone, half of each curve would get the other's.
    labeled_indices = [0, 299]
    probabilities, _ = propagate_labels(
        np.concatenate([features[labeled_indices], features]), np.array([0, 1]), 2
    )
    assert (probabilities.argmax(1) == rings).mean() > 0.95


@settings(max_examples=25)
@given(st.integers(2, 5), st.integers(1, 40), st.integers(1, 9), st.sampled_from([0, 1e-9, 1, 1e6]))
def test_pseudo_labels_are_probabilities_whatever_the_features(
    class_count, unlabeled_count, width, scale
):
    features = (
        np.random.default_rng(unlabeled_count).normal(size=(class_count + unlabeled_count, width))
        * scale
    )
    probabilities, weights = propagate_labels(
        features.astype("f"), np.arange(class_count), class_count
    )
    assert probabilities.shape == (unlabeled_count, class_count)
    assert (probabilities >= 0).all() and (weights >= 0).all() and weights.mean() < 1.001
    # An image that no label reaches counts for nothing.
    np.testing.assert_allclose(probabilities.sum(1)[weights > 0], 1, atol=1e-5)


@pytest.mark.parametrize(
    "options", [{}, {"head": "sigmoid", "loss": "mse"}, {"freeze": True}], ids=str
)
def test_pseudo_labels_move_the_decision_boundary(tmp_path, options):
    """The classes are parallel lines in color space, which are labeled at opposite ends only."""
    generator = np.random.default_rng(0)
    for label, green, labeled_position in (("a", 90, 20), ("b", 160, 235)):
        positions_by_directory = {
            f"data/train/{label}": range(labeled_position, labeled_position + 2),
            f"data/val/{label}": range(26, 232, 40),
            f"data/test/{label}": range(30, 232, 20),
            f"unlabeled/{label}": range(23, 235, 2),
        }
        for directory, positions in positions_by_directory.items():
            for position in positions:
                # Without the noise, every image would be a near-duplicate of a test image.
                noise = generator.integers(-15, 16, (4, 4, 3))
                image = np.add(noise, (position, green, 240)).astype(np.uint8)
                write_file(tmp_path / directory / f"{position}.png", image)
    data = tmp_path / "data"
    base_options = {"model": "mlp:48-2", "pixels": "unit", "lr": 0.05, "epochs": 15}
    supervised = run_train(data, tmp_path / "supervised", **base_options)
    options = base_options | options | {"unlabeled": tmp_path / "unlabeled"}
    if "freeze" in options:
        options["init"] = supervised.path
    assert supervised.test_accuracy < 0.7
    assert run_train(data, tmp_path / "run", **options).test_accuracy > 0.9


def test_each_guide_sees_each_image_once(
    colors, unlabeled_directory, backbone, tmp_path, monkeypatch, logs
):
    weights = {backbone["model"]: backbone["weights"], "test_vit": tmp_path / "vit.safetensors"}
    torch.manual_seed(0)
    safetensors.torch.save_file(timm.create_model("test_vit").state_dict(), weights["test_vit"])
    monkeypatch.setattr("dnnpipe.train.guides.TRANSFORMER_BACKBONE", "test_vit")
    monkeypatch.setattr(
        "dnnpipe.models.timm_backbone.resolve_pretrained_weights", lambda name, _: weights[name]
    )
    options = {
        "size": 12,
        "epochs": 6,
        "unlabeled": unlabeled_directory,
        "guide": "+".join(weights),
    }
    result = run_train(colors, tmp_path / "run", seed=[0, 1], **options)
    assert result.test_accuracy == 1
    assert logs.text.count("with the guide") == 2


def test_few_validation_images_do_not_choose_the_epoch(
    colors, unlabeled_directory, backbone, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "dnnpipe.train.trainer.Trainer._validate",
        lambda trainer: SimpleNamespace(loss=trainer.step, accuracy=1),
    )
    options = {"model": "mlp:48-3", "size": 4, "epochs": 3, "unlabeled": unlabeled_directory}
    assert run_train(colors, tmp_path / "tuned", **backbone | {"epochs": 2}).best.epoch == 2
    assert run_train(colors, tmp_path / "last", **options).best.epoch == 3
    assert run_train(colors, tmp_path / "ranked", patience=5, **options).best.epoch == 1
