"""The statistics of the fit, on a small stand-in for a network."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dnnpipe.models.ood import OodDetector, OodFeatures, select_stages
from dnnpipe.models.ood_fitting import TrainImages, estimate_threshold, fit_ood_detector

SHAPE = (8, 8, 3)
PROJECTION = np.random.default_rng(0).normal(size=(192, 48)).astype(np.float32) / 500


def extract_features(images):
    pixels = images.astype(np.float32)
    means = pixels.mean((1, 2))
    contrasts = abs(pixels - means[:, None, None]).mean((1, 2))
    embedding = ((pixels.reshape(len(images), -1) - 128) @ PROJECTION).clip(0)
    return OodFeatures([contrasts, means], embedding)


def create_images(generator, count):
    colors = generator.normal((90, 120, 150), 12, (count, 1, 1, 3))
    return generator.normal(colors, 25, (count, *SHAPE)).clip(0, 255).astype(np.uint8)


def fit_detector(pixels, held_out_images, groups=None, **options):
    train_images = TrainImages(pixels, [""] * len(pixels), groups or range(len(pixels)))
    return fit_ood_detector((), extract_features, train_images, held_out_images, 10**6, **options)


def measure_rejection_rate(detector, images):
    return (detector.compute_scores(extract_features(images)) > 1).mean()


@pytest.mark.parametrize(
    ("train_count", "held_out_count", "min_rate", "max_rate"),
    [(6, 2, 0, 0.05), (30, 4, 0.002, 0.03), (400, 100, 0.01, 0.03)],
)
def test_about_2_percent_of_new_images_are_rejected(
    train_count, held_out_count, min_rate, max_rate
):
    generator = np.random.default_rng(0)
    new_images = create_images(generator, 2000)
    rates = []
    for _ in range(20):
        images = create_images(generator, train_count + held_out_count)
        detector = fit_detector(images[:train_count], images[train_count:])
        rates.append(measure_rejection_rate(detector, new_images))
    assert min_rate <= np.mean(rates) < max_rate


def test_one_blank_image_in_each_split_does_not_disable_the_detector():
    images = create_images(np.random.default_rng(0), 70)
    images[[0, -1]] = 255
    detector = fit_detector(images[:60], images[60:])
    assert measure_rejection_rate(detector, images[1:-1, ..., ::-1]) > 0.9


def test_near_duplicates_do_not_tighten_the_threshold():
    generator = np.random.default_rng(0)
    rates = []
    for _ in range(10):
        copies = create_images(generator, 20).repeat(10, 0)
        detector = fit_detector(copies, create_images(generator, 5), [i // 10 for i in range(200)])
        rates.append(measure_rejection_rate(detector, create_images(generator, 500)))
    assert np.mean(rates) < 0.05


@pytest.mark.parametrize("count", [3, 10, 48, 49, 500])
def test_the_threshold_is_unbiased_for_an_exponential_tail(count):
    samples = np.random.default_rng(0).exponential(size=(4000, count))
    rates = np.exp([-estimate_threshold(scores) for scores in samples])
    assert rates.mean() == pytest.approx(0.02, abs=0.003)


@settings(max_examples=25)
@given(st.integers(2, 12), st.integers(1, 3), st.sampled_from([0, 1, 255]), st.integers(0, 99))
def test_any_images_give_finite_scores_that_survive_storage(
    train_count, held_out_count, spread, seed
):
    generator = np.random.default_rng(seed)
    images = generator.integers(0, spread + 1, (train_count + held_out_count, *SHAPE), np.uint8)
    detector = fit_detector(images[:train_count], images[train_count:])
    features = extract_features(create_images(generator, 5))
    scores = detector.compute_scores(features)
    assert abs(scores).max() < 30_000  # The range of FP16.
    restored = OodDetector.from_tensors((), detector.to_tensors())
    np.testing.assert_array_equal(restored.compute_scores(features), scores)


def test_the_components_cannot_span_the_features_of_the_images():
    images = create_images(np.random.default_rng(0), 12)
    copies = fit_detector(images[:10].repeat(4, 0), images[10:], [i // 4 for i in range(40)])
    assert copies.signal_model.embedding.components.shape == (48, 5)
    assert fit_detector(images[:10], images[10:]).signal_model.embedding.components.shape == (48, 5)


def test_the_stages_of_a_mobilenet():
    shapes = [(16, 112, 112), (24, 56, 56), (24, 56, 56), (160, 7, 7), (960, 7, 7), (40, 1, 1)]
    assert select_stages(dict(enumerate(shapes)), 1280) == [2, 3]


def test_with_untrained_features_a_few_typical_held_out_images_do_not_lower_the_threshold():
    generator = np.random.default_rng(0)
    pixels = create_images(generator, 30)
    new_images = create_images(generator, 500)
    scores = fit_detector(pixels, new_images).compute_scores(extract_features(new_images))
    typical_images = new_images[scores.ravel().argsort()[:3]]
    rates = [
        measure_rejection_rate(
            fit_detector(pixels, typical_images, has_trained_features=is_trained), new_images
        )
        for is_trained in (False, True)
    ]
    assert rates[0] < 0.02 < rates[1]
