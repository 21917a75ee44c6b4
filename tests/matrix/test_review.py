"""The review page in a real browser, and the tutorial that goes through it."""

import shlex
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from typer.testing import CliRunner

import dnnpipe
from dnnpipe.auditing.collected import RankedCollection
from dnnpipe.cli import app
from dnnpipe.data.collection import CollectedPrediction, CollectionWriter
from dnnpipe.data.dataset import open_dataset
from dnnpipe.data.sample import Sample
from dnnpipe.models.token_features import TRANSFORMER_BACKBONE
from dnnpipe.reporting.review import render_review_page
from dnnpipe.train.pretrained_weights import try_loading_weights
from tests.helpers import ROOT, create_color_image, create_scene, write_classes, write_file
from tests.matrix.conftest import MARKUP_LABELS, PHONE_VIEWPORT
from tests.serve.helpers import start_server_process, wait_until
from tests.test_docs import find_code_blocks

pytestmark = pytest.mark.matrix


def download_table(page, path):
    with page.expect_download() as download:
        page.locator("#download").press("Enter")
    download.value.save_as(path)
    return Path(path)


def test_decisions_survive_a_reload_and_reach_the_table(open_page, tmp_path):
    labels = [*MARKUP_LABELS, "=1+1;=2", "NA", "cat", "NA"]
    samples = [
        Sample(name, label, write_file(tmp_path / name, create_scene(900, 600)), f"=g{index // 2}")
        for index, label in enumerate(labels)
        for name in [f'<img src=x> "{index}",.png']
    ]
    issues = [dnnpipe.AuditIssue(s.display_name, "label", 0.9, s.label, labels[0]) for s in samples]
    result = dnnpipe.AuditResult(issues[:6], len(samples), [])
    splits = {"train": samples[:6], "test": samples[6:]}
    html = render_review_page(tmp_path, result, splits, RankedCollection([], [], [], []), None)

    page = open_page(write_file(tmp_path / "review.html", html))
    assert page.inner_text("#label") == labels[0]
    page.wait_for_function("() => document.querySelector('#picture img').naturalWidth == 448")
    page.keyboard.type("kadukr")
    page.keyboard.type("Dog; big\n")
    page.reload()
    assert (page.inner_text("#progress"), page.inner_text("#label")) == ("4 of 6 reviewed", "NA")
    page.keyboard.type("kd")
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("ArrowLeft")
    assert page.inner_text("#decision") == "Labeled as Dog; big"
    page.keyboard.type("u" * 3)
    assert page.inner_text("#progress") == "4 of 6 reviewed"
    page.keyboard.type("kd")

    table = download_table(page, tmp_path / "downloads" / "labels.csv")
    assert '"=' not in table.read_text()
    dataset = open_dataset(table)
    assert [(sample.source, sample.label) for sample in dataset["train"]] == [
        (samples[index].source, label)
        for index, label in enumerate([labels[0], labels[0], labels[2], "Dog; big", "NA"])
    ]
    assert len({sample.group for sample in dataset["train"]}) == 3
    assert [sample.source for sample in dataset["test"]] == [samples[6].source]
    page.set_viewport_size(PHONE_VIEWPORT)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_VIEWPORT["width"]
    assert page.evaluate("window.injected") is None


def test_accepting_a_multi_label_suggestion_keeps_every_class(open_page, tmp_path):
    with CollectionWriter.open(tmp_path / "collected", 2**20) as writer:
        for seed, (dog_score, labels) in enumerate([(0.7, ("cat", "dog")), (0.45, ("cat",))]):
            prediction = CollectedPrediction(
                model_sha256="0",
                scores={"cat": 0.75, "dog": dog_score},
                labels=labels,
                ood=False,
                ood_score=None,
                classes=("cat", "dog"),
            )
            path = write_file(tmp_path / f"{seed}.png", create_scene(64, 64, seed))
            writer.add("model", path.read_bytes(), prediction)
    result = dnnpipe.audit(tmp_path / "collected", report=tmp_path / "review.html")
    assert [issue.suggested_label for issue in result.issues] == ["cat", "cat; dog"]

    page = open_page(tmp_path / "review.html")
    page.keyboard.type("aa")
    [samples] = open_dataset(download_table(page, tmp_path / "downloads" / "labels.csv")).values()
    assert sorted(sample.classes for sample in samples) == [("cat",), ("cat", "dog")]


def test_the_tutorial(open_page, tmp_path, monkeypatch):
    if not try_loading_weights(TRANSFORMER_BACKBONE):
        pytest.skip(f"cannot download {TRANSFORMER_BACKBONE}")
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "photos", 20, size=(16, 16))
    mislabeled = write_file(tmp_path / "photos/red/x.png", create_color_image("blue", 99, (16, 16)))
    for seed in range(8):
        write_file(tmp_path / "incoming" / f"{seed}.png", create_scene(16, 16, seed))
    blocks = find_code_blocks(ROOT / "docs" / "tutorial.md", "sh")

    def review_page(name):
        page = open_page(tmp_path / name)
        if name == "review.html":
            page.keyboard.type("a")
            return download_table(page, "labels.csv")
        page.keyboard.type("rscene\n" * 8)
        return download_table(page, "more-labels.csv")

    with ExitStack() as stack:
        client = None
        outputs = {}
        for line in (line for block in blocks for line in block[1].splitlines()):
            program, *arguments = shlex.split(line)
            if program != "dnnpipe":
                subprocess.run(line.replace(":8000", f":{client.port}"), shell=True, check=True)
                wait_until(lambda: len(list(tmp_path.glob("collected/model/*.png"))) == 8)
            elif arguments[0] == "serve":
                _, client = stack.enter_context(start_server_process(*arguments[1:]))
            else:
                result = CliRunner().invoke(app, arguments, catch_exceptions=False)
                assert result.exit_code == 0, line
                outputs[arguments[0]] = result.stdout
                if arguments[0] == "audit":
                    review_page(arguments[-1])
        image = (tmp_path / "incoming" / "0.png").read_bytes()
        wait_until(lambda: client.send("/classify", image).document["top"][0]["label"] == "scene")

    assert "Only the new model has 1 class(es): scene" in outputs["compare"]
    labels = {sample.source: sample.label for sample in open_dataset(Path("labels.csv"))["all"]}
    assert (len(labels), labels[mislabeled]) == (61, "blue")
