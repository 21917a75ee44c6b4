"""No test in this directory imports torch or trains a model."""

import pytest

from dnnpipe import Classifier
from dnnpipe.models.model_file import read_model_file


@pytest.fixture(scope="session")
def model(color_model):
    return color_model


@pytest.fixture(scope="session")
def model_file(color_model):
    return read_model_file(color_model)


@pytest.fixture(scope="module")
def classifier(color_model):
    return Classifier(color_model)
