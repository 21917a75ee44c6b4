"""The demo: train, export, evaluate and classify on the packaged subset of Fashion-MNIST."""

from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

from dnnpipe.data.dataset import open_dataset
from dnnpipe.data.sample import Sample
from dnnpipe.errors import OutputExistsError
from dnnpipe.infer.loader import create_session
from dnnpipe.infer.predictor import Predictor
from dnnpipe.models.model_file import read_model_file
from dnnpipe.reporting.contact_sheet import Tile, render_contact_sheet
from dnnpipe.utils.manifest import Manifest

_PACKAGED_DATASET = Path(__file__).with_name("fashion_mnist")
_EPOCH_COUNT = 8
_IMAGE_FILE_COUNT = 6
_TILE_COUNT = 32

# The entries of the output directory.
_MANIFEST_FILE = ".written-by-dnnpipe-demo.json"
_DATASET_DIRECTORY = "data"
_IMAGE_DIRECTORY = "pictures"
_RUN_DIRECTORY = "run"
_MODEL_FILE = "model.onnx"
_CONTACT_SHEET_FILE = "predictions.png"


def run_demo(out: Path, run_command: Callable[..., None], *, force: bool) -> Path:
    """Run each step as the command that a user would type.

    Args:
        out: The output directory.
        run_command: Runs `dnnpipe` with the arguments that it is given.
        force: Replace the files of an earlier demo in `out`.

    Returns:
        The path of a contact sheet of the model's predictions.
    """
    if out.exists() and any(out.iterdir()) and not force:
        raise OutputExistsError(
            out, f"{out} exists. Choose another `out`, or replace it with `force=True`"
        )
    samples = open_dataset(_PACKAGED_DATASET)["test"][:_TILE_COUNT]
    manifest = Manifest(out, _MANIFEST_FILE)
    manifest.validate_replaceable([_MODEL_FILE, _CONTACT_SHEET_FILE])
    manifest.write_files(_create_input_files(samples[:_IMAGE_FILE_COUNT]))

    dataset = out / _DATASET_DIRECTORY
    run_directory = out / _RUN_DIRECTORY
    model = out / _MODEL_FILE
    force_flags = ["--force"] if force else []
    run_command("train", dataset, "--out", run_directory, "--epochs", _EPOCH_COUNT, *force_flags)
    run_command("export", run_directory, "--out", model, *force_flags)
    manifest.adopt_file(_MODEL_FILE)
    run_command("eval", model, dataset)
    run_command("classify", model, out / _IMAGE_DIRECTORY)

    manifest.write_files({_CONTACT_SHEET_FILE: _render_predictions(model, samples)})
    return out / _CONTACT_SHEET_FILE


def _create_input_files(samples: list[Sample]) -> dict[str, bytes]:
    """A copy of the dataset, and `samples` as PNG files to classify, by relative path."""
    files = {
        f"{_DATASET_DIRECTORY}/{path.name}": path.read_bytes()
        for path in _PACKAGED_DATASET.iterdir()
    }
    for number, sample in enumerate(samples, 1):
        _, png = cv2.imencode(".png", np.asarray(sample.source))
        files[f"{_IMAGE_DIRECTORY}/{number}.png"] = png.tobytes()
    return files


def _render_predictions(model: Path, samples: list[Sample]) -> bytes:
    session = create_session(read_model_file(model))
    predictor = Predictor(session)
    tiles = []
    for sample in samples:
        pixels = session.metadata.input.preprocess(sample.source)
        tiles.append(Tile(pixels, predictor.predict_image(sample.source), sample.label))
    return render_contact_sheet(tiles, "Fashion-MNIST test images, labeled by cv2.dnn")
