"""What a release documents or stores stays as it is. tests/released.json lists it.

A later release may add names, flags and keys, so each pinned collection is a lower bound. This
file uses only the public interface, so that no refactoring has a reason to edit it.
"""

import csv
import inspect
import json
import re
import subprocess
import sys
from functools import reduce
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import safetensors.numpy
import tomllib

import dnnpipe

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())
CLASS_COLORS = {"blue": (150, 90, 90), "green": (90, 150, 90), "red": (90, 90, 150)}
# Other processors and thread counts round differently. Another seed, sample order, schedule or
# augmentation moves these values by far more.
TRAINING_TOLERANCE = 0.003
PROJECTION_COUNT = 4


def run_command(*arguments):
    command = [sys.executable, "-m", "dnnpipe", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8").stdout


def list_key_paths(document, prefix=""):
    """Every key of a JSON document, as `outer.inner`. The items of a list share its path."""
    if isinstance(document, list):
        return {path for item in document for path in list_key_paths(item, prefix)}
    paths = set()
    if isinstance(document, dict):
        for key, value in document.items():
            paths |= {prefix + key} | list_key_paths(value, f"{prefix}{key}.")
    return paths


def describe_parameters(name):
    function = reduce(getattr, name.split("."), dnnpipe)
    return {
        parameter.name: [
            index if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else None,
            "required" if parameter.default is parameter.empty else repr(parameter.default),
        ]
        for index, parameter in enumerate(inspect.signature(function).parameters.values())
        if parameter.kind is not parameter.VAR_KEYWORD
    }


def list_flags(command):
    option_lines = re.findall(r"(?m)^  (-\S.*?)(?:  |$)", run_command(*command.split(), "--help"))
    return set(re.findall(r"--[a-z][a-z-]*", " ".join(option_lines)))


def write_inputs(root):
    """A dataset with a test split, a multi-label table, unlabeled images and backbone weights."""
    import timm

    generator = np.random.RandomState(0)
    table_rows = ["path,labels"]
    for split, image_count in (("data/train", 20), ("data/test", 4), ("unlabeled", 6)):
        for label, color in CLASS_COLORS.items():
            directory = root / split / label
            directory.mkdir(parents=True)
            for index in range(image_count):
                blocks = generator.randint(-80, 80, (4, 4, 3)) + color
                image = blocks.repeat(4, 0).repeat(4, 1).astype(np.uint8)
                cv2.imwrite(str(directory / f"{index}.png"), image)
                if split == "data/train":
                    labels = f"{label};odd" if index % 2 else label
                    table_rows.append(f"{split}/{label}/{index}.png,{labels}")
    (root / "multi-label.csv").write_text("\n".join(table_rows))

    tensors = {}
    for name, tensor in timm.create_model("test_efficientnet").state_dict().items():
        tensors[name] = tensor.numpy()
        if tensor.ndim > 1:
            scale = (2 / tensor[0].numel()) ** 0.5
            tensors[name] = generator.normal(0, scale, tensor.shape).astype(np.float32)
        elif name == "classifier.bias" or ".se." in name:
            tensors[name] = np.zeros(tensor.shape, np.float32)
    safetensors.numpy.save_file(tensors, root / "backbone.safetensors")


def train_pinned_run(root, name):
    options = dict(RELEASED["training"][name]["options"])
    for key in options.keys() & {"weights", "unlabeled", "teacher", "init"}:
        options[key] = root / options[key]
    data = root / options.pop("data", "data")
    return dnnpipe.train_model(data, root / name, device="cpu", precision="fp32", **options)


def summarize_training(run):
    """The losses, and fixed random projections of the weights, scaled to a variance of about 1."""
    tensors = safetensors.numpy.load_file(run.path / "weights.safetensors")
    weights = np.concatenate([tensors[k].ravel() for k in sorted(tensors) if tensors[k].ndim > 1])
    directions = np.random.RandomState(0).normal(size=(PROJECTION_COUNT, len(weights)))
    return {
        "losses": [[epoch.train_loss, epoch.validation_loss] for epoch in run.epochs],
        "projections": (directions @ weights / np.linalg.norm(weights)).tolist(),
    }


def collect_results(root):
    run = train_pinned_run(root, "cnn")
    exported = dnnpipe.export_model(run.path, root / "model" / "model.onnx")
    image = root / "data/test/red/0.png"
    clusters = dnnpipe.cluster_pictures(exported.path, root / "unlabeled", root / "groups")
    classifier = dnnpipe.Classifier(exported.path)
    return {
        "run": run,
        "export": exported,
        "classifier": classifier,
        "prediction": classifier.classify(image),
        "failure": next(classifier.classify_many(root / "missing.png")),
        "evaluation": dnnpipe.evaluate(exported.path, root / "data"),
        "clusters": clusters,
        "group": clusters.groups[0],
        "inspection": dnnpipe.inspect_model(exported.path),
    }


def collect_documents(root):
    """Every JSON document, table header and directory listing that dnnpipe writes."""
    model, run = root / "model" / "model.onnx", root / "cnn"
    inputs = [root / "data/test/red/0.png", root / "missing.png", "--top-k", 2, "--min-score", 0.1]
    jsonl = run_command("classify", model, *inputs, "--format", "jsonl").splitlines()
    csv_lines = run_command("classify", model, *inputs, "--format", "csv").splitlines()
    proto = onnx.load(model)
    properties = {entry.key: entry.value for entry in proto.metadata_props}
    with safetensors.safe_open(run / "weights.safetensors", "np") as weights_file:
        checkpoint = json.loads(weights_file.metadata()["dnnpipe"])
    documents = {
        "classify jsonl": [json.loads(line) for line in jsonl],
        "classify csv": dict.fromkeys(next(csv.reader(csv_lines))),
        "model properties": properties,
        "model metadata": json.loads(properties["dnnpipe"]),
        "model tensors": dict.fromkeys(v.name for v in [*proto.graph.input, *proto.graph.output]),
        "checkpoint": checkpoint,
        "resolved.toml": tomllib.loads((run / "resolved.toml").read_text()),
    }
    for command in (
        ["eval", model, root / "data"],
        ["inspect", model],
        ["backends"],
        ["bench", model],
        ["cache", "info"],
    ):
        documents[command[0]] = json.loads(run_command(*command, "--format", "json"))
    for path in [*run.glob("[!.]*.json"), model.with_suffix(".resize.json")]:
        documents[path.name] = json.loads(path.read_text())
    for directory in (run, model.parent, root / "groups"):
        documents[f"{directory.name}/"] = dict.fromkeys(path.name for path in directory.iterdir())
    return documents


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    write_inputs(directory)
    return directory


@pytest.fixture(scope="module")
def results(root):
    return collect_results(root)


@pytest.fixture(scope="module")
def documents(root, results):
    return collect_documents(root)


def test_public_names_exist():
    assert set(RELEASED["names"]) <= set(dnnpipe.__all__)
    assert issubclass(dnnpipe.PictureError, dnnpipe.DnnpipeError)


@pytest.mark.parametrize("name", RELEASED["parameters"])
def test_parameters_keep_their_names_positions_and_defaults(name):
    expected, actual = RELEASED["parameters"][name], describe_parameters(name)
    assert {key: actual.get(key) for key in expected} == expected
    assert all(actual[key][1] != "required" for key in actual.keys() - expected.keys())


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_commands_keep_their_flags(command):
    assert set(RELEASED["flags"][command]) <= list_flags(command)


@pytest.mark.parametrize("name", RELEASED["attributes"])
def test_results_keep_their_attributes(name, results):
    for path in RELEASED["attributes"][name]:
        *parents, attribute = path.split(".")
        assert hasattr(reduce(getattr, parents, results[name]), attribute), path


@pytest.mark.parametrize("name", RELEASED["keys"])
def test_documents_keep_their_keys(name, documents):
    assert set(RELEASED["keys"][name]) <= list_key_paths(documents[name])


def test_every_recipe_key_is_accepted(root, results):
    recipe = root / "recipe.toml"
    recipe.write_text("\n".join(f"{k} = {json.dumps(v)}" for k, v in RELEASED["recipe"].items()))
    run = dnnpipe.train_model(root / "data", root / "from-recipe", recipe=recipe)
    resolved = tomllib.loads((run.path / "resolved.toml").read_text())
    assert {key: resolved[key] for key in RELEASED["recipe"]} == RELEASED["recipe"]


@pytest.mark.parametrize("name", RELEASED["training"])
def test_a_fixed_seed_gives_the_same_weights(name, root, results):
    run = results["run"] if name == "cnn" else train_pinned_run(root, name)
    for key, values in summarize_training(run).items():
        np.testing.assert_allclose(values, RELEASED["training"][name][key], atol=TRAINING_TOLERANCE)
