from dnnpipe.data.sample import Sample
from dnnpipe.data.summary import log_dataset_summary


def test_counts_leakage_and_conflicts_are_logged(logs):
    rows = [
        ("a", "cat", ""),
        ("b", "dog", ""),
        ("c", "cat", "g"),
        ("d", "cat", ""),
        ("e", "dog", "g"),
    ]
    samples = [Sample(name, label, name, group) for name, label, group in rows]
    log_dataset_summary(
        samples, "XXYYZ", [0, 0, 1, 1, 2], {"train": [0, 1, 2], "test": [3, 4]}, ["cat", "dog"]
    )
    assert [" ".join(message.split()) for message in logs.messages] == [
        "data: 2 classes; 3 train, 2 test",
        "train test class",
        "2 1 cat",
        "1 1 dog",
        "1 image(s) are in more than one split, which inflates the accuracy:",
        "c (train), d (test)",
        "1 image(s) have conflicting labels:",
        "a (cat), b (dog)",
        "1 group(s) are in more than one split, which inflates the accuracy:",
        "g: c (train), e (test)",
    ]
