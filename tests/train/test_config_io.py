import pytest
from hypothesis import given
from hypothesis import strategies as st

from dnnpipe.errors import InvalidArgumentError
from dnnpipe.runs.schema import serialize_recipe
from dnnpipe.train.config import TrainConfig
from dnnpipe.train.config_io import BUILT_IN_RECIPE_DIRECTORY, expand_option_grid, parse_option_grid


def parse_recipe(directory, text, **options):
    (directory / "r.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return parse_option_grid(options, directory / "r.toml")


def test_keywords_override_the_recipe_whose_paths_are_relative_to_it(tmp_path):
    option_grid = parse_recipe(
        tmp_path, 'lr = [1, 2]\nepochs = 3\ninit = "old"', lr=["0.5"], epochs=None
    )
    assert option_grid == {"lr": [0.5], "epochs": [3], "init": [str(tmp_path / "old")]}


def test_a_recipe_may_have_a_bom_crlf_and_any_letter_case(tmp_path):
    typed = '\ufeff# mine\r\nBatch_Size = "Full"\r\nlr = "1E-3"\r\nactivation = "Leaky_ReLU"\r\n'
    clean = 'batch-size = "full"\nlr = 0.001\nactivation = "leaky-relu"'
    assert parse_recipe(tmp_path, typed) == parse_recipe(tmp_path, clean)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"lr": ["0.1, 0.01", "1e-3"]}, [0.1, 0.01, 0.001]),
        ({"lr": ["1", "3"]}, [1, 3]),
        ({"batch_size": "1,32,full"}, [1, 32, "full"]),
        ({"seed": range(2)}, [0, 1]),
        ({"seed": "0,1,1"}, [0, 1]),
        ({"size": (20, 10)}, ["20x10"]),
        ({"size": "20x20,30"}, ["20x20", "30x30"]),
    ],
)
def test_lists_and_commas_give_multiple_values(options, expected):
    assert list(parse_option_grid(options).values()) == [expected]


@pytest.mark.parametrize(
    ("text", "parameter", "expected_text"),
    [
        ("learning_rate = 1", "learning_rate", "mean lr"),
        ("[train]\nlr = 1", "train", "[train]"),
        ("optimizer = sgd", "recipe", "line 1"),
        ("lr = 0,1", "recipe", "line 1"),
        ("weight-decay = '0,01'", "weight_decay", "0.01"),
        ("batch-size = '1,024'", "batch_size", "1024"),
        ("size = [64, 48]", "size", "64x48"),
        ("batch-size = 1\nbatch_size = 2", "batch_size", "twice"),
        ("optimizer = 'adan'", "optimizer", "'adam'"),
        ("", "recipe", "no settings"),
        ("lr = nan", "lr", "finite"),
        ("epochs = true", "epochs", "integer"),
        ("epochs = 2.5", "epochs", "integer"),
        ("dropout = 1", "dropout", "less than 1"),
        ("lr = []", "lr", "got 0"),
        ("validation = [0.1, 0.2]", "validation", "got 2"),
        (f"seed = {list(range(20))}\nepochs = {list(range(1, 21))}", "seed", "400"),
        ("lr = 1".encode("utf-16"), "recipe", "UTF-8"),
    ],
)
def test_an_invalid_recipe_raises(tmp_path, text, parameter, expected_text):
    with pytest.raises(InvalidArgumentError) as raised:
        parse_recipe(tmp_path, text)
    assert raised.value.parameter == parameter
    assert expected_text in str(raised.value)


@given(
    st.sampled_from(list(TrainConfig.model_fields)),
    st.recursive(
        st.text("019.,x-e fulTrue", max_size=6) | st.floats() | st.integers() | st.booleans(),
        st.lists,
    ),
)
def test_any_value_raises_or_survives_a_round_trip(tmp_path_factory, name, value):
    try:
        option_grid = parse_option_grid({name: value})
    except InvalidArgumentError:
        return
    for options in expand_option_grid(option_grid):
        recipe = serialize_recipe(options)
        [parsed] = expand_option_grid(parse_recipe(tmp_path_factory.getbasetemp(), recipe))
        assert parsed.model_dump() == options.model_dump()


def test_built_in_recipes_load_by_name():
    names = [file.stem for file in BUILT_IN_RECIPE_DIRECTORY.glob("*.toml")]
    assert [parse_option_grid({}, name)["batch_size"] for name in names] == [[10]] * 3
    with pytest.raises(InvalidArgumentError, match="nielsen-100"):
        parse_option_grid({}, "nielsen")
