import logging
import os
from itertools import product

import pytest
from huggingface_hub.constants import HF_HOME
from hypothesis import settings

import dnnpipe
from tests.color_model import write_color_model
from tests.helpers import create_color_image, write_classes, write_file, write_stripes

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_configure(config):
    """Training takes a GPU if it sees one, and only a CPU repeats itself bit for bit."""
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session", autouse=True)
def isolate_cache(tmp_path_factory):
    """Caches go to a temporary directory; downloaded weights stay where they are."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def colors(tmp_path_factory):
    """A dataset of three classes, with 60 training and 15 test images."""
    root = tmp_path_factory.mktemp("colors")
    write_classes(root / "train", 20)
    write_classes(root / "test", 5, first=100)
    return root


@pytest.fixture(scope="session")
def stripes(tmp_path_factory):
    return write_stripes(tmp_path_factory.mktemp("stripes"))


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """The options that fine-tune a tiny timm network, with no download."""
    import safetensors.torch
    import timm
    import torch

    torch.manual_seed(0)
    file = tmp_path_factory.mktemp("weights") / "w.safetensors"
    safetensors.torch.save_file(timm.create_model("test_efficientnet").state_dict(), file)
    return {"model": "test_efficientnet", "weights": file, "size": 64}


@pytest.fixture(scope="session")
def run(colors, tmp_path_factory):
    return dnnpipe.train_model(colors, tmp_path_factory.mktemp("runs") / "run", epochs=12)


@pytest.fixture(scope="session")
def model(run):
    return dnnpipe.export_model(run.path, run.path.with_name("model.onnx")).path


@pytest.fixture(scope="session")
def color_model(tmp_path_factory):
    """A model file for the `colors` classes that takes neither torch nor training."""
    return write_color_model(tmp_path_factory.mktemp("color-model") / "model.onnx")


@pytest.fixture(scope="session")
def ood_model(color_model, tmp_path_factory):
    """`color_model` with an out-of-distribution score."""
    data = write_classes(tmp_path_factory.mktemp("ood-data"), 40)
    return dnnpipe.export_model(color_model, color_model.with_name("ood.onnx"), data=data).path


@pytest.fixture
def logs(caplog):
    """The records of the `dnnpipe` logger, which does not propagate to `caplog`."""
    logger = logging.getLogger("dnnpipe")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)


@pytest.fixture(scope="session")
def photo_model(tmp_path_factory):
    """Trained on images that are large enough to get the `halving` filter."""
    root = tmp_path_factory.mktemp("photo-model")
    for name, index in product(("red", "green", "blue"), range(12)):
        write_file(root / "data" / name / f"{index}.png", create_color_image(name, index, (90, 70)))
    run = dnnpipe.train_model(root / "data", root / "run", model="cnn", size="24x16", epochs=3)
    return dnnpipe.export_model(run.path, root / "model.onnx").path
