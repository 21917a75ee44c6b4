import pytest

from dnnpipe.data.imagenet import rename_imagenet_classes
from dnnpipe.data.sample import Sample


@pytest.mark.parametrize("background", [[], ["background"]])
@pytest.mark.parametrize("names", [["n01440764", "n15075141"], ["0", "999"]])
def test_only_an_imagenet_model_takes_wordnet_ids_and_indices(names, background):
    samples = [Sample(name, name, b"") for name in names]
    labels = [*background, "tench, Tinca tinca", *(f"class {index}" for index in range(1, 1000))]
    renamed = rename_imagenet_classes(samples, labels)
    assert [sample.label for sample in renamed] == ["tench, Tinca tinca", "class 999"]
    assert rename_imagenet_classes(samples, labels[::-1]) == samples
