"""The ridge classifier and its folds, on Gaussian features of many dimensions."""

from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dnnpipe.data.sample import Sample
from dnnpipe.data.splits import NO_FOLD, assign_folds
from dnnpipe.train.ridge import fit_ridge_classifier

FEATURE_COUNT = 200


def draw_samples(class_sizes, generator):
    targets = np.repeat(range(len(class_sizes)), class_sizes)
    features = generator.normal(size=(len(targets), FEATURE_COUNT))
    return features + 4 * np.eye(FEATURE_COUNT)[targets], targets


def fit_classifier(features, targets):
    samples = [Sample(str(index), str(target), b"") for index, target in enumerate(targets)]
    folds = assign_folds(samples, range(len(samples)), range(len(samples)), 10)
    return fit_ridge_classifier(features, targets, np.array(folds), balance=True)


@pytest.mark.parametrize("class_sizes", [(3, 3), (5, 5, 5), (6, 3), (20, 5), (20, 3, 12)])
def test_the_estimate_is_unbiased_and_every_class_is_predicted(class_sizes):
    generator = np.random.default_rng(0)
    estimates = []
    recalls = []
    for _ in range(20):
        features, targets = draw_samples(class_sizes, generator)
        ridge = fit_classifier(features, targets)
        estimates.append(np.mean(ridge.out_of_fold_logits.argmax(1) == targets))
        features, targets = draw_samples([100] * len(class_sizes), generator)
        is_correct = (features @ ridge.weight.T + ridge.bias).argmax(1) == targets
        recalls.append(is_correct.reshape(-1, 100).mean(1))
    assert np.mean(estimates) == pytest.approx(np.mean(recalls), abs=0.12)
    assert np.mean(recalls, 0).min() > 0.7


@given(st.floats(1e-3, 1e3), st.floats(-100, 100))
def test_the_logits_do_not_depend_on_the_scale_of_the_features(scale, offset):
    features, targets = draw_samples((2, 2, 1), np.random.default_rng(0))
    expected = fit_classifier(features, targets).out_of_fold_logits
    actual = fit_classifier(scale * features + offset, targets).out_of_fold_logits
    assert expected.shape == (4, 3)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 12)), min_size=1))
def test_a_fold_has_whole_groups_and_never_a_whole_class(rows):
    samples = [
        Sample(str(index), label, b"", group=f"group {group}")
        for index, (label, group) in enumerate(rows)
    ]
    folds = assign_folds(samples, range(len(rows)), range(len(rows)), 4)
    folds_by_group = defaultdict(set)
    folds_by_label = defaultdict(set)
    for (label, group), fold in zip(rows, folds, strict=True):
        folds_by_group[group].add(fold)
        folds_by_label[label].add(fold)
    assert all(len(each) == 1 for each in folds_by_group.values())
    assert all(len(each) > 1 or each == {NO_FOLD} for each in folds_by_label.values())


def test_exact_duplicates_of_one_scene_share_a_fold():
    samples = [Sample(str(index), "a", b"") for index in range(6)]
    assert assign_folds(samples, "xxyyzz", [0] * 6, 10) == [0, 0, 1, 1, 2, 2]
