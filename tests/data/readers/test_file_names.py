import pytest

from dnnpipe.data.dataset import open_dataset
from dnnpipe.errors import DatasetError
from tests.data.helpers import list_samples, write_tree


@pytest.mark.parametrize(
    "template", ["{}.{}.jpg", "{}_{}.jpg", "{} ({}).JPG", "{}{}.png", "{1}-{0}.jpg"]
)
@pytest.mark.parametrize("directory", ["", "images/", "train/", "train/train/"])
def test_labels_are_parsed_from_file_names(template, directory, tmp_path):
    labels = {
        directory + template.format(name, index): name
        for name in ("cat", "great_dane")
        for index in range(3)
    }
    write_tree(tmp_path, dict.fromkeys([*labels, "test1/1.jpg"], b""))
    assert sorted(list_samples(tmp_path)["all"]) == sorted(
        (name, (labels[name],)) for name in labels
    )


@pytest.mark.parametrize(
    ("names", "expected_text"),
    [
        (["IMG_1", "IMG_2", "DSC1", "DSC2"], "no labeled images"),
        (["cat.1", "cat.2", "dog.1", "dog.2", "3"], "3.jpg gives none"),
    ],
)
def test_file_names_without_labels_are_rejected(names, expected_text, tmp_path):
    with pytest.raises(DatasetError, match=expected_text):
        open_dataset(write_tree(tmp_path, {f"{name}.jpg": b"" for name in names}))
