import pytest

from tests.helpers import write_classes


@pytest.fixture(scope="session")
def unlabeled_directory(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("unlabeled"), 20, first=500)
