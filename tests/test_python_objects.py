"""The objects that people hold in a notebook, in and out of the public functions."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import ExifTags, Image
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder
from typer.testing import CliRunner

import dnnpipe
from dnnpipe.cli import app
from dnnpipe.data.dataset import open_dataset
from dnnpipe.data.python_datasets.resolve import resolve_dataset_path
from dnnpipe.errors import DatasetError, InvalidArgumentError, PictureError
from tests.helpers import COLORS, create_color_image, create_scene, encode_image, write_file

BGR = create_color_image("red") // 2 + create_scene(40, 32) // 2
RGB = BGR[..., ::-1].copy()
TENSOR = torch.from_numpy(RGB).permute(2, 0, 1)


@pytest.fixture(scope="module")
def classifier(color_model):
    return dnnpipe.Classifier(color_model)


@pytest.mark.parametrize(
    ("create_source", "color"),
    [
        (lambda: Image.fromarray(RGB), None),
        (lambda: Image.fromarray(RGB).convert("RGBA"), "bgr"),
        (lambda: io.BufferedReader(io.BytesIO(encode_image(BGR))), None),
        (lambda: RGB, "rgb"),
        (lambda: TENSOR, None),
        (lambda: (TENSOR / 255).requires_grad_()[None], None),
        (lambda: torch.from_numpy(BGR), "bgr"),
    ],
)
def test_every_kind_of_image_gives_the_same_scores(create_source, color, classifier):
    results = [
        classifier.classify(create_source(), color=color).probabilities,
        next(classifier.classify_many([create_source()], color=color)).probabilities,
        classifier.probabilities([create_source()], color=color)[0],
        classifier.classify_regions(create_source(), tile=40, color=color)[0].probabilities,
        classifier.explain(create_source(), color=color)[0].probabilities,
    ]
    np.testing.assert_allclose(results, [classifier.classify(BGR).probabilities] * 5, atol=1e-6)
    np.testing.assert_array_equal(
        classifier.features(create_source(), color=color), classifier.features(BGR)
    )


def test_batches_of_tensors_and_of_rgb_arrays(classifier):
    for batch, color in [(torch.stack([TENSOR] * 3), None), (np.array([RGB] * 300), "rgb")]:
        assert {each.label for each in classifier.classify_many(batch, color=color)} == {"red"}
        assert classifier.probabilities(batch, color=color).argmax(1).tolist() == [2] * len(batch)
    assert [each.label for each in classifier.classify_many(DataLoader([TENSOR] * 3, 2))] == [
        "red"
    ] * 3
    with pytest.raises(InvalidArgumentError, match="one tensor"):
        classifier.classify_many(TENSOR)


def test_a_pil_image_is_upright_like_its_file(classifier):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    data = encode_image(BGR, exif=exif)
    assert classifier.explain(Image.open(io.BytesIO(data)))[1].shape == (40, 32)


@pytest.mark.parametrize(
    ("source", "expected_text"),
    [
        (TENSOR / 64 - 2, "Leave out Normalize"),
        (torch.from_numpy(BGR), 'give `color="rgb"`'),
        (Image.open(io.BytesIO(encode_image(BGR)[:200])), "truncated"),
        (io.StringIO("a"), '"rb"'),
        ({"a": 1}, "got dict"),
    ],
)
def test_an_unusable_image_names_its_cause(source, expected_text, classifier):
    with pytest.raises(PictureError, match=expected_text):
        classifier.classify(source)
    failure, prediction = classifier.classify_many([source, BGR])
    assert (failure.source, prediction.source) == ("#0", "#1")


def test_predictions_turn_into_a_dataframe(classifier):
    results = list(classifier.classify_many([BGR, b"text"], top_k=2))
    for frame in (pd.DataFrame(results), dnnpipe.to_dataframe(results)):
        assert (frame["label"][0], frame["score"][0]) == ("red", results[0].top[0].score)
        assert "not an image" in frame["error"][1]
    assert dnnpipe.to_dataframe(results)["label_2"][0] == results[0].top[1].label
    assert pickle.loads(pickle.dumps(results[0])).label == "red"


def test_a_dataframe_trains_a_run_that_can_be_evaluated(colors, classifier, tmp_path, monkeypatch):
    monkeypatch.chdir(colors)
    paths = [path.relative_to(colors) for path in sorted(colors.glob("*/*/*.png"))]
    frame = pd.DataFrame(
        [(str(p), p.parts[1], p.parts[0]) for p in paths], columns=["f", "label", "split"]
    )
    run = dnnpipe.train_model(frame, tmp_path / "run", model="mlp:48-3", size=4, epochs=2)
    assert run.to_dataframe()["epoch"].tolist() == [1, 2]
    assert "test accuracy" in run._repr_html_()
    for data in (frame, run.path):
        result = dnnpipe.evaluate(classifier, data)
        assert (result.accuracy, result.count) == (1, 15)
    assert result.to_dataframe()["label"].tolist() == sorted([*COLORS] * 5)
    assert "100.0%" in result._repr_html_()
    with pytest.raises(InvalidArgumentError, match="its own `backend`"):
        dnnpipe.evaluate(classifier, frame, "openvino")


def test_datasets_keep_their_class_names_and_colors(colors, classifier):
    normalize = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.2)])
    files = Subset(ImageFolder(colors / "test", normalize), [0, 14])
    tensors = TensorDataset(torch.stack([TENSOR, TENSOR.flip(0)]), torch.tensor([2, 0]))
    tensors.classes = list(COLORS)
    items = [{"image": Image.fromarray(RGB), "label": "red"}, (RGB[..., ::-1], "blue")]
    frame = pd.DataFrame({"image": [RGB, RGB[..., ::-1]], "label": ["red", "blue"]})
    for data in (files, tensors, items, frame, files + tensors):
        result = dnnpipe.evaluate(classifier, data)
        assert (result.accuracy, [each.label for each in result.classes]) == (1, ["blue", "red"])
    assert resolve_dataset_path(tensors) == resolve_dataset_path(tensors)


def test_other_columns_of_file_names_are_not_taken_for_the_images(classifier):
    images = [Image.fromarray(create_color_image(name)[..., ::-1]) for name in COLORS]
    columns = {"filename": ["2.png", "0.png", "1.png"], "image": images, "label": list(COLORS)}
    frame = pd.DataFrame(columns | {"boxes": [[[1, 2], [3]]] * 3})
    assert dnnpipe.evaluate(classifier, frame).accuracy == 1


def test_only_vectors_of_one_length_are_multi_hot():
    [_, sample] = open_dataset(resolve_dataset_path([(RGB, [0]), (BGR, [0, 1])]))["all"]
    assert sample.classes == ("0", "1")
    frame = pd.DataFrame({"image": [RGB, BGR], "label": [[1, 0, 0], [0, 1, 0]]})
    with pytest.raises(DatasetError, match="name no class"):
        open_dataset(resolve_dataset_path(frame))


def test_a_directory_above_the_dataset_is_no_split(tmp_path):
    paths = [
        write_file(tmp_path / "dev" / split / "a" / "1.png", BGR) for split in ("train", "test")
    ]
    frame = pd.DataFrame({"path": paths, "label": ["a", "b"]})
    assert open_dataset(resolve_dataset_path(frame)).keys() == {"train", "test"}


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("NA", ("NA",)),
        ("a; b", ("a; b",)),
        (np.int8(7), ("7",)),
        (torch.tensor([1.0, 0, 1]), ("0", "2")),
    ],
)
def test_a_dataset_label_is_kept_exactly(label, expected):
    [sample] = open_dataset(resolve_dataset_path([(RGB, label)]))["all"]
    assert sample.classes == expected


@pytest.mark.parametrize(
    ("data", "expected_text"),
    [
        ([(TENSOR - 128.0, 0)], "index 0: .* Normalize"),
        ([RGB], r"\(image, label\)"),
        ([(RGB, 0.5)], "class index"),
        (pd.DataFrame({"path": ["missing.png"], "label": ["a"]}), "no column"),
    ],
)
def test_an_unusable_dataset_names_its_cause(data, expected_text):
    with pytest.raises(DatasetError, match=expected_text):
        resolve_dataset_path(data)


@pytest.mark.parametrize(
    "call",
    [
        lambda: dnnpipe.train_model(3, "run"),
        lambda: dnnpipe.train_model("data", None),
        lambda: dnnpipe.evaluate(3, "data"),
        lambda: dnnpipe.evaluate("model.onnx", np.zeros(3)),
        lambda: dnnpipe.compare([], "b.onnx", "data"),
        lambda: dnnpipe.audit(None),
        lambda: dnnpipe.export_model("run", 3),
        lambda: dnnpipe.inspect_model(3),
        lambda: dnnpipe.bench(None),
        lambda: dnnpipe.shrink_model("run", 3),
        lambda: dnnpipe.cluster_pictures("model.onnx", [], 3),
    ],
)
def test_a_wrong_type_gets_our_error(call):
    with pytest.raises(InvalidArgumentError, match="to be a path"):
        call()


def test_dir_lists_the_api():
    assert set(dir(dnnpipe)) == {*dnnpipe.__all__, "__version__"}


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ("predict", "Did you mean 'classify'?"),
        ("clasify", "'classify'"),
        ("classify a b --conf 1", "(Possible options: --min-score)"),
        ("classify a b --topk=1", "(Possible options: --top-k)"),
        ("train a --batch_size 1", "(Possible options: --batch-size)"),
        ("train a --epochss 1", "(Possible options: --epochs)"),
        ("cache info --json", "(Possible options: --format)"),
    ],
)
def test_a_mistyped_word_gets_a_suggestion(arguments, expected_text):
    assert expected_text in CliRunner().invoke(app, arguments.split()).stderr
