from collections import Counter
from itertools import chain, combinations

from hypothesis import given
from hypothesis import strategies as st

from dnnpipe.data.sample import Sample
from dnnpipe.data.splits import create_validation_split


def create_samples(labels):
    return [Sample(str(index), label, b"") for index, label in enumerate(labels)]


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 150)), min_size=20), st.booleans())
def test_splits_are_a_partition_that_keeps_duplicates_together(rows, with_test):
    labels, duplicate_keys = zip(*rows, strict=True)
    splits = create_validation_split(create_samples(labels), duplicate_keys, with_test)
    assert sorted(chain(*splits.values())) == list(range(len(rows)))
    key_splits = {
        (duplicate_keys[index], split) for split, indices in splits.items() for index in indices
    }
    assert len(key_splits) == len(set(duplicate_keys))
    assert {labels[index] for index in splits["train"]} == set(labels)


def test_holdout_splits_are_stratified():
    labels = "a" * 200 + "b" * 30 + "c" * 2
    splits = create_validation_split(create_samples(labels), range(len(labels)), with_test=True)
    assert Counter(labels[index] for index in splits["validation"]) == {"a": 20, "b": 3, "c": 1}
    assert Counter(labels[index] for index in splits["test"]) == {"a": 20, "b": 3}


@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 40), st.integers(0, 25)), min_size=1)
)
def test_groups_and_duplicates_stay_in_one_split(rows):
    samples = [
        Sample(str(index), label, "", str(group or ""))
        for index, (label, _, group) in enumerate(rows)
    ]
    duplicate_keys = [key for _, key, _ in rows]
    splits = create_validation_split(samples, duplicate_keys, with_test=True)
    split_by_index = {index: split for split, indices in splits.items() for index in indices}
    assert sorted(split_by_index) == list(range(len(rows)))
    for first, second in combinations(range(len(rows)), 2):
        have_same_group = samples[first].group and samples[first].group == samples[second].group
        if have_same_group or duplicate_keys[first] == duplicate_keys[second]:
            assert split_by_index[first] == split_by_index[second]
    assert {rows[index][0] for index in splits["train"]} == {label for label, _, _ in rows}
