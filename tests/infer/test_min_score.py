import json

import numpy as np

import dnnpipe
from tests.helpers import create_color_image, run_cli, write_file


def blend_red_with_blue(blue_weight, seed=0):
    red, blue = create_color_image("red", seed), create_color_image("blue", seed)
    return np.uint8(red * (1 - blue_weight) + blue * blue_weight)


def test_below_min_score_the_label_is_unsure(model, classifier, tmp_path):
    clear_path = write_file(tmp_path / "a.png", blend_red_with_blue(0))
    ambiguous_path = write_file(tmp_path / "b.png", blend_red_with_blue(0.5))
    min_score = np.mean([classifier.classify(path).score for path in (clear_path, ambiguous_path)])
    arguments = "classify", model, clear_path, ambiguous_path, "--min-score", min_score

    result = run_cli(*arguments, "--format", "jsonl", "--sort-into", tmp_path / "out")
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(row["label"], row["unsure"]) for row in rows] == [("red", False), ("unsure", True)]
    assert rows[1]["top"][0]["label"] != "unsure"
    assert (tmp_path / "out" / "unsure" / "b.png").is_file()
    assert ",unsure," in run_cli(*arguments, "--format", "csv").stdout
    assert "unsure (" in run_cli(*arguments).stdout


def test_the_threshold_that_eval_suggests_gives_its_coverage(model, classifier, tmp_path):
    for seed in range(30):
        write_file(tmp_path / "red" / f"{seed}.png", blend_red_with_blue(seed / 40, seed))
    evaluation = dnnpipe.evaluate(model, tmp_path, min_precision=0.99)
    suggestion = evaluation.suggestion
    labels = [r.label for r in classifier.classify_many(tmp_path, min_score=suggestion.min_score)]
    assert evaluation.accuracy < 0.99
    assert (set(labels), labels.count("red") / 30) == ({"red", "unsure"}, suggestion.coverage)
