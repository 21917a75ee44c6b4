import json
import pprint
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dnnpipe.data.class_names import read_class_names
from dnnpipe.errors import DatasetError

NAMES = ["tench, Tinca tinca", "jack-o'-lantern", "猫", "4x4 truck", "a: b", "dog"]


def format_lines(template, first_index=0):
    return lambda pairs: "\r\n".join(template.format(i + first_index, name) for i, name in pairs)


def parse_class_names(text):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "labels.txt").write_text(text, "utf-8-sig")
        return read_class_names(Path(directory, "labels.txt"))


@given(
    st.permutations(list(enumerate(NAMES))),
    st.sampled_from(
        [
            *map(
                format_lines,
                ["{} {}", "{} - {}", "{1} {0}", "{}: {!r},", "  {}: {}", "{},{}", "{}\t{}"],
            ),
            format_lines("{}. {}", first_index=1),
            lambda pairs: pprint.pformat(dict(pairs), width=40, sort_dicts=False),
            lambda pairs: json.dumps(dict(pairs)),
            lambda pairs: json.dumps({"id2label": dict(pairs)}),
            lambda pairs: json.dumps({name: index for index, name in pairs}),
            lambda pairs: json.dumps({index: [f"n0{index}", name] for index, name in pairs}),
            lambda pairs: json.dumps([name for _, name in sorted(pairs)], indent=1),
        ]
    ),
)
def test_names_are_ordered_by_their_index(pairs, serialize):
    assert parse_class_names(serialize(pairs)) == NAMES


@pytest.mark.parametrize(
    "names", [["10 km", "20 km"], ["0 fingers", "1 finger", "2 fingers"], ["2", "0", "1"], NAMES]
)
def test_a_number_may_be_part_of_a_name(names):
    assert parse_class_names("\n".join(names)) == names


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [("0 a\n2 b", "no 1"), ("0 a\n1 b\n1 c", "1 twice"), ("{0: 'a',", "a dictionary")],
)
def test_invalid_numbering_is_rejected(text, expected_text):
    with pytest.raises(DatasetError, match=expected_text):
        parse_class_names(text)
