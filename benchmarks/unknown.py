"""Measure the out-of-distribution score in cv2.dnn, beside softmax and pytorch-ood's detectors.

Usage: unknown.py detection BEANS TRASHNET PHOTOS... --out DIR | cost BEANS --out DIR

`detection` needs `pip install pytorch-ood`, and reuses the runs that DIR holds.
"""

import argparse
import logging
import shutil
import statistics
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import cv2
import numpy as np
import onnx
import torch
from common import measure_seconds, print_header, print_row
from splits import ensure_test_split

import dnnpipe
from dnnpipe.data.discovery import walk_images
from dnnpipe.export.importers.image_classifier import import_image_classifier
from dnnpipe.metrics.statistics import compute_auroc
from dnnpipe.runs.split_record import open_splits
from dnnpipe.train import tasks
from dnnpipe.train.checkpoint import load_classifier

SEEDS = (0, 1, 2)
HELD_OUT_CLASSES = ("cardboard", "metal")
OUTLIER_COUNT = 300
FRAME_COUNT = 75
CROPS_PER_PHOTO = 3
MIN_CROP_FRACTION = 0.5
MAX_CROP_SIDE = 640
NOISE_SIGMA = 40
DEFOCUS_RADIUS_PER_SIDE = 0.03
OVEREXPOSURE_GAIN = 3
# The other methods get the threshold that rejects this fraction of the test images themselves.
PEER_REJECTION_RATE = 0.03
VIM_DIMENSIONS = 512
LATENCY_INSTANCE_COUNT = 4
LATENCY_ROUND_COUNT = 25
CALLS_PER_ROUND = 8


class Outputs(NamedTuple):
    ood_scores: np.ndarray
    logits: torch.Tensor
    features: torch.Tensor
    stages: list[torch.Tensor]


class NetworkProbe:
    """A model file in cv2.dnn, with its pooled stages as further outputs."""

    def __init__(self, path):
        self.resize_config = dnnpipe.inspect_model(path).metadata.input
        proto = onnx.load(path)
        head_nodes = [node for node in proto.graph.node if node.name.startswith("ood/")]
        pools = [node for node in head_nodes if node.op_type == "GlobalAveragePool"]
        self.stage_names = [node.output[0] for node in pools[:-1]]  # The last is the contrast.
        for name in self.stage_names:
            proto.graph.output.append(onnx.helper.make_tensor_value_info(name, 1, None))
        self.net = cv2.dnn.readNetFromONNX(np.frombuffer(proto.SerializeToString(), np.uint8))

    def run(self, sources):
        names = self.net.getUnconnectedOutLayersNames()
        rows = defaultdict(list)
        for source in sources:
            self.net.setInput(cv2.dnn.blobFromImage(self.resize_config.preprocess(source)))
            for name, tensor in zip(names, self.net.forward(names), strict=True):
                if name != "feature_map":
                    rows[name].append(tensor.flatten())
        tensors = {name: torch.from_numpy(np.array(values)) for name, values in rows.items()}
        stages = [tensors[name] for name in self.stage_names]
        scores = tensors["ood_score"].numpy().ravel()
        return Outputs(scores, tensors["logits"], tensors["features"], stages)


def fit_baseline_detectors(train, labels, head):
    """For each detector, a function from `Outputs` to scores."""
    from pytorch_ood import detector

    feature_detectors = {
        "Mahalanobis": detector.Mahalanobis(None),
        "RMD": detector.RMD(None),
        "KNN": detector.KNN(None, k=5),
        "ViM": detector.ViM(None, VIM_DIMENSIONS, head.weight.detach(), head.bias.detach()),
        "NCI": detector.NCI(None, head),
        "fDBD": detector.fDBD(None, head),
        "NNGuide": detector.NNGuide(None, head),
        "SHE": detector.SHE(None, head),
    }
    peers = {}
    for name, peer in feature_detectors.items():
        peer.fit_features(train.features, labels)
        peers[name] = lambda outputs, peer=peer: peer.predict_features(outputs.features)
    for name, peer in {"Energy": detector.EnergyBased(None), "GEN": detector.GEN(None)}.items():
        peers[name] = lambda outputs, peer=peer: peer.predict_logits(outputs.logits)
    layers = [torch.nn.Identity() for _ in range(len(train.stages) + 1)]
    multi_layer = detector.MultiMahalanobis(layers)
    multi_layer.fit_structured([*train.stages, train.features], labels)
    peers["MultiMahalanobis"] = lambda outputs: multi_layer.predict_structured(
        [*outputs.stages, outputs.features]
    )
    return peers


def sample_items(items, count):
    return [items[index] for index in np.random.default_rng(0).permutation(len(items))[:count]]


def load_photos(directories):
    """Random square crops of every JPEG."""
    generator = np.random.default_rng(0)
    crops = []
    paths = (path for directory in directories for path in walk_images(directory))
    for photo in (cv2.imread(path) for path in paths if path.endswith(".jpg")):
        height, width = photo.shape[:2]
        for _ in range(CROPS_PER_PHOTO):
            side = int(min(height, width) * generator.uniform(MIN_CROP_FRACTION, 1))
            top, left = generator.integers([height - side + 1, width - side + 1])
            crop = photo[top : top + side, left : left + side]
            size = [min(side, MAX_CROP_SIDE)] * 2
            crops.append(cv2.resize(crop, size, interpolation=cv2.INTER_AREA))
    return crops


def create_corrupted_frames(paths):
    generator = np.random.default_rng(0)
    frames = defaultdict(list)
    for index, image in enumerate(
        cv2.imread(str(path)) for path in sample_items(paths, FRAME_COUNT)
    ):
        is_even = index % 2 == 0
        color = generator.integers(0, 256, 1 if is_even else 3)
        frames["flat"].append(np.zeros(image.shape) + color)
        static = generator.uniform(0, 255, image.shape)
        frames["noisy"].append(static if is_even else generator.normal(image, NOISE_SIGMA))
        diameter = 2 * round(DEFOCUS_RADIUS_PER_SIDE * max(image.shape)) + 1
        disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (diameter, diameter))
        frames["defocused"].append(cv2.filter2D(image, -1, disc / disc.sum()))
        frames["overexposed"].append(image * float(OVEREXPOSURE_GAIN))
    return {
        f"{kind} frames": [frame.clip(0, 255).astype(np.uint8) for frame in images]
        for kind, images in frames.items()
    }


@torch.no_grad()
def measure_run(run_path, outliers):
    """The rejection rate on the test split, and by outliers and method the AUROC and the rate."""
    model_path = dnnpipe.export_model(run_path, run_path.with_suffix(".onnx"), force=True).path
    probe = NetworkProbe(model_path)
    network = load_classifier(run_path)
    splits = open_splits(run_path)
    labels = torch.tensor([network.config.labels.index(each.label) for each in splits["train"]])
    train = probe.run(sample.source for sample in splits["train"])
    methods = fit_baseline_detectors(train, labels, network.body.get_classifier())
    methods["softmax"] = lambda outputs: -outputs.logits.softmax(1).max(1).values
    methods["dnnpipe"] = lambda outputs: outputs.ood_scores

    test_paths = [sample.source for sample in splits["test"]]
    test = probe.run(test_paths)
    results = {}
    for name, sources in (outliers | create_corrupted_frames(test_paths)).items():
        outputs = probe.run(sources)
        for method, compute_scores in methods.items():
            own_scores, scores = (np.asarray(compute_scores(each)) for each in (test, outputs))
            threshold = (
                1 if method == "dnnpipe" else np.quantile(own_scores, 1 - PEER_REJECTION_RATE)
            )
            results[name, method] = compute_auroc(own_scores, scores), np.mean(scores > threshold)
    return np.mean(test.ood_scores > 1), results


def print_detection(beans, trashnet, photo_directories, output_directory):
    six_classes = ensure_test_split(trashnet, output_directory / "six-classes")
    four_classes = output_directory / "four-classes"
    ignore = shutil.ignore_patterns(*HELD_OUT_CLASSES)
    shutil.copytree(six_classes, four_classes, ignore=ignore, dirs_exist_ok=True)
    photos = {"other photos": load_photos(photo_directories)}
    leaves, trash = (sample_items(list(walk_images(d)), OUTLIER_COUNT) for d in (beans, trashnet))
    other_classes = [path for name in HELD_OUT_CLASSES for path in walk_images(trashnet / name)]
    other_classes = sample_items(other_classes, OUTLIER_COUNT)
    cases = {
        "beans": (beans, {"trashnet": trash} | photos),
        "trashnet": (six_classes, {"beans": leaves} | photos),
        "four trashnet classes": (four_classes, {"the other two": other_classes} | photos),
    }

    print_header("Model", "Outliers", "dnnpipe", "Softmax", "Best of pytorch-ood")
    for case, (data, outliers) in cases.items():
        runs = []
        for seed in SEEDS:
            run_path = output_directory / f"{data.name}-{seed}"
            dnnpipe.train_model(data, run_path, seed=seed, resume=run_path.exists())
            runs.append(measure_run(run_path, outliers))
        print_row(case, "own test images", ", ".join(f"{rate:.1%}" for rate, _ in runs), "", "")
        cells = defaultdict(dict)
        for name, method in runs[0][1]:
            cells[name][method] = np.mean([results[name, method] for _, results in runs], 0)
        for name, means in cells.items():
            texts = {method: f"{auroc:.3f}, {rate:.1%}" for method, (auroc, rate) in means.items()}
            best = max(means.keys() - {"dnnpipe", "softmax"}, key=lambda method: means[method][0])
            print_row(case, name, texts["dnnpipe"], texts["softmax"], f"{texts[best]} ({best})")


def print_cost(beans, output_directory):
    fit_seconds = []
    fit_model_detector = tasks.fit_model_detector

    def fit_and_time(*arguments, **options):
        detectors = []
        fit_seconds.append(
            measure_seconds(lambda: detectors.append(fit_model_detector(*arguments, **options)))
        )
        return detectors[0]

    run_path = output_directory / "cost"
    with mock.patch.object(tasks, "fit_model_detector", fit_and_time):
        seconds = measure_seconds(lambda: dnnpipe.train_model(beans, run_path, force=True))
    network = load_classifier(run_path)
    paths = [output_directory / "with.onnx", output_directory / "without.onnx"]
    for path in paths:
        path.write_bytes(import_image_classifier(network).build_model_file().data)
        network.ood_detector = None

    def print_change(name, with_score, without_score):
        print_row(
            name,
            f"{without_score:.1f}",
            f"{with_score:.1f}",
            f"{with_score / without_score - 1:+.1%}",
        )

    print_header("", "Without the score", "With it", "Change")
    print_change("Training, s", seconds, seconds - fit_seconds[0])
    print_change("Model file, MB", *(path.stat().st_size / 1e6 for path in paths))
    image = cv2.imread(next(walk_images(beans / "test")))
    for backend in ("opencv", "openvino"):
        # Several instances of each, because one's placement in memory moves its time by 2%.
        instances = [
            (path, dnnpipe.Classifier(path, backend)) for path in paths * LATENCY_INSTANCE_COUNT
        ]
        times = defaultdict(list)
        for path, classifier in instances * LATENCY_ROUND_COUNT:
            for _ in range(CALLS_PER_ROUND):
                times[path].append(measure_seconds(lambda c=classifier: c.classify(image)))
        print_change(
            f"One photo on `{backend}`, ms", *(1e3 * statistics.median(times[p]) for p in paths)
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["detection", "cost"])
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    logging.getLogger("dnnpipe").setLevel(logging.ERROR)
    if arguments.mode == "cost":
        print_cost(*arguments.directories, arguments.out)
    else:
        beans, trashnet, *photos = arguments.directories
        print_detection(beans, trashnet, photos, arguments.out)


if __name__ == "__main__":
    main()
