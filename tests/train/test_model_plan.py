import pytest

from dnnpipe.errors import InvalidArgumentError
from dnnpipe.train import amp
from dnnpipe.train.architectures import DEFAULT_BACKBONE
from dnnpipe.train.config_io import expand_option_grid, parse_option_grid
from dnnpipe.train.model_plan import choose_architecture
from dnnpipe.train.statistics import DatasetStatistics
from tests.train.helpers import resolve_defaults

DIGITS = DatasetStatistics(28, 28, is_gray=True)
PHOTOS = DatasetStatistics(640, 480)


def create_plan(statistics, **values):
    [options] = expand_option_grid(parse_option_grid(values | {"resize": "crop"}))
    return choose_architecture(options, statistics, class_count=10)


@pytest.mark.parametrize(
    ("model", "size", "statistics", "architecture", "shape"),
    [
        (None, None, DIGITS, "cnn", (28, 28, 1)),
        (None, None, PHOTOS, DEFAULT_BACKBONE, (224, 224, 3)),
        (None, "320x160", PHOTOS, DEFAULT_BACKBONE, (160, 320, 3)),
        ("cnn", None, PHOTOS, "cnn", (64, 64, 3)),
        ("timm/resnet18", 96, DIGITS, "resnet18.a1_in1k", (96, 96, 3)),
        ("mlp:784-30-10", None, DIGITS, "mlp:784-30-10", (28, 28, 1)),
        ("mlp:3072-10", None, PHOTOS, "mlp:3072-10", (32, 32, 3)),
        ("mlp:200-10", (20, 10), PHOTOS, "mlp:200-10", (10, 20, 1)),
    ],
)
def test_the_architecture_and_input_shape(model, size, statistics, architecture, shape):
    plan = create_plan(statistics, model=model, size=size)
    assert (plan.architecture.name, plan.resize_config.shape) == (architecture, shape)


@pytest.mark.parametrize(
    ("model", "size", "parameter", "expected_text"),
    [
        ("mlp:780-10", None, "model", "784"),
        ("mlp:784", None, "model", "mlp:784-30-10"),
        ("mlp:784-9999999-10", None, "model", "250,000,000"),
        ("cnn", "0", "size", "got 0"),
        ("cnn", "big", "size", "big"),
        ("cnn", 5000, "size", "4096"),
    ],
)
def test_an_invalid_model_or_size_raises(model, size, parameter, expected_text):
    with pytest.raises(InvalidArgumentError) as raised:
        create_plan(DIGITS, model=model, size=size)
    assert raised.value.parameter == parameter
    assert expected_text in str(raised.value)


@pytest.mark.parametrize(
    ("epoch_size", "values", "expected_lr"),
    [
        (1000, {}, 2.5e-3),
        (1000, {"epochs": 30}, 1e-3),
        (9000, {}, 1e-3),
        (9000, {"epochs": 2}, 2.5e-3),
        (9000, {"lr": 0.01}, 0.01),
    ],
)
def test_a_long_fine_tuning_run_gets_a_lower_learning_rate(epoch_size, values, expected_lr):
    config = resolve_defaults(PHOTOS, epoch_size, model="test_resnet", **values)
    assert config.lr == expected_lr


@pytest.mark.parametrize(
    ("epoch_size", "has_bf16", "precision", "expected_optimizer"),
    [
        (1000, False, "auto", "adamw"),
        (1000, True, "auto", "muon"),
        (1000, True, "fp32", "adamw"),
        (10_000, False, "auto", "muon"),
    ],
)
def test_cnn_uses_muon_where_it_is_fast(
    monkeypatch, epoch_size, has_bf16, precision, expected_optimizer
):
    monkeypatch.setattr(amp, "has_native_bf16", lambda device: has_bf16)
    config = resolve_defaults(DIGITS, epoch_size, model="cnn", precision=precision)
    assert config.optimizer == expected_optimizer
