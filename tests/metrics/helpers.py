"""Evaluating given scores, with no model."""

import numpy as np

from dnnpipe.data.sample import Sample
from dnnpipe.metrics.evaluation import EvaluationResult
from dnnpipe.metrics.evaluator import Evaluator
from dnnpipe.models.runtime import Runtime

RUNTIME = Runtime("opencv", "cpu", "fp32", "OpenCV")


def create_sample(name, target):
    """`target` is one class name, or a tuple of them for a multi-label sample."""
    if isinstance(target, str):
        return Sample(name, target, "")
    return Sample(name, "", "", labels=target)


def create_records(labels, targets, scores, thresholds=None, name_format="{}"):
    samples = [create_sample(name_format.format(i), target) for i, target in enumerate(targets)]
    evaluator = Evaluator(labels, thresholds, samples)
    for sample, row in zip(samples, scores, strict=True):
        evaluator.add(sample, np.array(row, np.float32))
    return evaluator.create_records()


def evaluate_records(records, **options):
    return EvaluationResult.from_records(records, "test", RUNTIME, [], **options)


def create_single_label_records():
    """Seven samples, of which four are correct. The model lacks the class "c"."""
    scores = [[0.9, 0.1], [0.9, 0.1], [0.7, 0.3], [0.4, 0.6], [0.7, 0.3], [0.2, 0.8], [0.4, 0.6]]
    return create_records("ab", "aaaabbc", scores)


def create_multi_label_records():
    """Four samples. Class "a" has one of each verdict, and "b" two true positives."""
    scores = [[0.9, 0.4], [0.6, 0.8], [0.3, 0.1], [0.1, 0.1]]
    return create_records("ab", [("a", "b"), ("b",), ("a",), ()], scores, thresholds=(0.5, 0.3))
