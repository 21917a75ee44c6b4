"""Change some labels, and count how many of them `audit` and cleanlab rank on top.

Both get the same features. cleanlab (`pip install cleanlab`) gets out-of-sample probabilities
from a logistic regression, as its tutorials teach. The best of four settings counts.
"""

import argparse
import statistics
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from common import print_header, print_row
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.preprocessing import scale

from dnnpipe.auditing.checks import find_issues
from dnnpipe.auditing.extractor import FeatureExtractor, create_resize_config
from dnnpipe.auditing.scan import ListedSample, ScannedDataset, scan_dataset
from dnnpipe.data.dataset import open_dataset
from dnnpipe.train.statistics import measure_dataset

NOISE_FRACTION = 0.05
# For features of about unit length.
PENALTIES = (1, 0.1)


def scan_directory(data: Path) -> ScannedDataset:
    splits = open_dataset(data)
    entries = [ListedSample(sample, split) for split in splits for sample in splits[split]]
    resize_config = create_resize_config(measure_dataset([e.sample for e in entries]), None)
    with closing(FeatureExtractor(resize_config, None, torch.device("cpu"))) as extractor:
        return scan_dataset(entries, extractor)


def change_labels(
    dataset: ScannedDataset, noise: str, fraction: float, seed: int
) -> ScannedDataset:
    """`similar` noise gives an image the class whose mean features are nearest to its class's."""
    names, targets = np.unique([sample.label for sample in dataset.samples], return_inverse=True)
    generator = np.random.default_rng(seed)
    indices = generator.choice(len(targets), round(fraction * len(targets)), replace=False)
    if noise == "similar":
        features = scale(dataset.features.astype(float))
        means = np.array([features[targets == index].mean(0) for index in range(len(names))])
        nearest = np.linalg.norm(means[:, None] - means, axis=2).argsort(1)[:, 1]
        targets[indices] = nearest[targets[indices]]
    else:
        targets[indices] += generator.integers(1, len(names), len(indices))
    labels = names[targets % len(names)].tolist()
    samples = [s._replace(label=label) for s, label in zip(dataset.samples, labels, strict=True)]
    return replace(dataset, samples=samples)


def rank_with_dnnpipe(dataset: ScannedDataset) -> list[int]:
    indices = {sample.display_name: index for index, sample in enumerate(dataset.samples)}
    return [indices[issue.source] for issue in find_issues(dataset) if issue.kind == "label"]


def rank_with_cleanlab(dataset: ScannedDataset) -> list[list[int]]:
    from cleanlab.rank import get_label_quality_scores

    targets = np.unique([sample.label for sample in dataset.samples], return_inverse=True)[1]
    features = scale(dataset.features.astype(float)) / dataset.features.shape[1] ** 0.5
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    rankings = []
    for penalty in PENALTIES:
        model = LogisticRegression(alpha=penalty, max_iter=400)
        scores = cross_val_predict(model, features, targets, cv=folds, method="predict_proba")
        rankings += [
            get_label_quality_scores(targets, scores, method=method).argsort().tolist()
            for method in ("self_confidence", "normalized_margin")
        ]
    return rankings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, default=3, help="the number of seeds")
    options = parser.parse_args()

    print_header("Data", "Noise", "Wrong labels", "Found by dnnpipe", "Mean", "By cleanlab", "Mean")
    for data in options.data:
        clean = scan_directory(data)
        for noise in ("random", "similar"):
            our_rates, cleanlab_rates = [], []
            for seed in range(options.seeds):
                noisy = change_labels(clean, noise, NOISE_FRACTION, seed)
                is_wrong = np.array(
                    [a != b for a, b in zip(clean.samples, noisy.samples, strict=True)]
                )
                count = is_wrong.sum()
                rankings = [rank_with_dnnpipe(noisy), *rank_with_cleanlab(noisy)]
                rates = [is_wrong[ranking[:count]].sum() / count for ranking in rankings]
                our_rates.append(rates[0])
                cleanlab_rates.append(max(rates[1:]))
            cells = [
                cell
                for rates in (our_rates, cleanlab_rates)
                for cell in (", ".join(f"{r:.1%}" for r in rates), f"{statistics.mean(rates):.1%}")
            ]
            print_row(data.name, noise, count, *cells)


if __name__ == "__main__":
    main()
