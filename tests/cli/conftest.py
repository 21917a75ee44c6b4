import pytest


@pytest.fixture(scope="session")
def model(color_model):
    return color_model
