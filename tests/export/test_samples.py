import numpy as np
import pytest

from dnnpipe.export.samples import find_samples, load_export_images
from dnnpipe.models.model_file import read_model_file
from dnnpipe.runs.split_record import open_splits
from tests.helpers import create_color_image, write_classes, write_file


@pytest.fixture(scope="module")
def metadata(model):
    return read_model_file(model).metadata


def collect_contents(images):
    return {np.asarray(image).tobytes() for image in images}


def load_split_contents(dataset_path, split, metadata):
    samples = open_splits(dataset_path)[split]
    return collect_contents(metadata.input.preprocess(sample.source) for sample in samples)


def test_run_calibrates_on_train_and_evaluates_on_validation(run, metadata, colors):
    training_contents = load_split_contents(run.path, "train", metadata)
    validation_contents = load_split_contents(run.path, "validation", metadata)
    for data in (None, colors):  # Its own dataset, named again, is split as the run split it.
        images = load_export_images(find_samples(data, run.path), metadata, "int8")
        assert collect_contents(images.calibration) == training_contents
        assert collect_contents(images.evaluation) == validation_contents


def test_test_split_is_not_used(metadata, colors):
    images = load_export_images(find_samples(colors, None), metadata, "int8")
    contents = collect_contents(images.calibration + images.evaluation)
    assert contents == load_split_contents(colors, "train", metadata)
    assert len(images.calibration) == len(images.evaluation) == len(images.evaluation_labels) == 30


def test_directories_are_labels_only_if_every_image_has_a_known_one(metadata, tmp_path):
    data = write_classes(tmp_path, 4)
    images = load_export_images(find_samples(data, None), metadata, "fp16")
    assert set(images.evaluation_labels) == {(label,) for label in metadata.labels}
    write_file(data / "unlabeled.png", create_color_image("red", 99))
    images = load_export_images(find_samples(data, None), metadata, "fp16")
    assert (len(images.evaluation), images.evaluation_labels) == (13, None)
