import csv
import json

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dnnpipe import Failure, InvalidArgumentError, PictureError, Region
from dnnpipe.infer.regions import parse_region_layout
from tests.helpers import (
    create_color_image,
    create_scene,
    encode_image,
    read_tree,
    run_cli,
    write_file,
    write_video,
)

NAMES = ["red", "green", "blue"]
SIDE = 120
STRIP = np.hstack([create_color_image(name, size=(SIDE, SIDE)) for name in NAMES])
SQUARES = [Region(index * SIDE, 0, SIDE, SIDE) for index in range(len(NAMES))]


@pytest.fixture
def strip_path(tmp_path):
    return write_file(tmp_path / "strip.png", STRIP)


@given(*[st.integers(1, 90)] * 4, st.floats(0, 0.9))
def test_whole_tiles_cover_the_image_with_the_overlap(
    width, height, tile_width, tile_height, overlap
):
    pixels = np.zeros((height, width), int)
    regions = parse_region_layout(None, (tile_width, tile_height), overlap).list_regions(pixels)
    for region in regions:
        assert region.crop(pixels).shape == (min(tile_height, height), min(tile_width, width))
        region.crop(pixels)[:] += 1
    assert pixels.min() >= 1
    assert regions == sorted(set(regions), key=lambda region: (region.y, region.x))
    strides = np.diff(sorted({region.x for region in regions}))
    assert (strides <= max(tile_width * (1 - overlap) + 0.5, 1)).all()


def test_tiles_stay_inside_each_roi():
    layout = parse_region_layout([(10, 20, 60, 30), "0,0,5,5"], 30, 0)
    assert layout.list_regions(STRIP) == [(10, 20, 30, 30), (40, 20, 30, 30), (0, 0, 5, 5)]


@pytest.mark.parametrize(
    "roi", [(1, 2, 3, 4), [[1, 2, 3, 4]], " 1, 2,3 ,4", "(1, 2, 3, 4)", np.array([[1, 2, 3, 4]])]
)
def test_roi_notations(roi):
    assert parse_region_layout(roi, None, 0.2).rois == ((1, 2, 3, 4),)


@pytest.mark.parametrize(
    ("options", "parameter"),
    [
        ({}, "roi"),
        ({"roi": []}, "roi"),
        ({"roi": (0, 0, 0, 5)}, "roi"),
        ({"roi": (-1, 0, 5, 5)}, "roi"),
        ({"roi": (0.1, 0.1, 0.5, 0.5)}, "roi"),
        ({"roi": "1,2,3"}, "roi"),
        ({"tile": 0}, "tile"),
        ({"tile": 8, "overlap": 20}, "overlap"),
        ({"roi": (0, 0, 5, 5), "overlap": 0.5}, "overlap"),
    ],
)
def test_invalid_arguments(classifier, options, parameter):
    with pytest.raises(InvalidArgumentError) as raised:
        classifier.classify_regions(STRIP, **options)
    assert raised.value.parameter == parameter


def test_a_region_gets_the_scores_of_its_crop_from_the_upright_full_size_image(classifier):
    exif = Image.Exif()
    exif[0x0112] = 6
    jpeg = encode_image(create_scene(1200, 900), "JPEG", exif=exif)
    upright = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)
    predictions = classifier.classify_regions(jpeg, roi=(700, 1000, 200, 200), tile=(40, 32))
    assert len(predictions) > 32
    expected = classifier.probabilities([each.region.crop(upright) for each in predictions])
    np.testing.assert_allclose([each.probabilities for each in predictions], expected, atol=1e-5)


def test_a_roi_beyond_an_image_fails_only_that_image(classifier):
    results = list(classifier.classify_many([STRIP, STRIP[:, :SIDE], STRIP], roi=SQUARES))
    assert [result.source for result in results] == ["#0"] * 3 + ["#1"] + ["#2"] * 3
    assert isinstance(results[3], Failure)
    assert "120,0,120,120" in results[3].error
    assert [result.label for result in results[4:]] == NAMES


def test_too_many_tiles_are_refused(classifier):
    with pytest.raises(PictureError, match="20,000"):
        classifier.classify_regions(STRIP, tile=1)


def test_video_frames(classifier, tmp_path):
    path = write_video(tmp_path / "a.avi", NAMES)
    results = classifier.classify_many(path, tile=(32, 48), overlap=0, save=tmp_path / "out.avi")
    assert [(each.frame, each.region.x, each.label) for each in results] == [
        (frame, x, name) for frame, name in enumerate(NAMES) for x in (0, 32)
    ]
    assert cv2.VideoCapture(str(tmp_path / "out.avi")).get(cv2.CAP_PROP_FRAME_COUNT) == len(NAMES)
    with pytest.raises(InvalidArgumentError, match="64x48"):
        list(classifier.classify_many(path, roi=(0, 0, 65, 48)))


def test_rows_carry_the_region(model, strip_path):
    arguments = "classify", model, strip_path, "--tile", SIDE, "--overlap", 0
    rows = map(json.loads, run_cli(*arguments, "--format", "jsonl").stdout.splitlines())
    assert [(row["region"], row["label"]) for row in rows] == list(
        zip(map(list, SQUARES), NAMES, strict=True)
    )
    arguments = "classify", model, strip_path, "--roi", "0,0,9,8", "--roi", "240,1,9,8"
    _, row = csv.DictReader(run_cli(*arguments, "--format", "csv").stdout.splitlines())
    assert [row[f"region_{name}"] for name in Region._fields] == ["240", "1", "9", "8"]
    assert run_cli(*arguments).stdout.endswith(f"blue   {strip_path}, region 240,1,9,8\n")


@pytest.mark.parametrize("sink", ["save", "explain"])
def test_each_region_is_drawn_on_one_image(classifier, strip_path, tmp_path, sink):
    list(classifier.classify_many(strip_path, roi=SQUARES[::2], **{sink: tmp_path / "out.png"}))
    drawn = cv2.imread(str(tmp_path / "out.png"))
    has_text = [(region.crop(drawn)[5:20, 5:-5].min(2) > 240).any() for region in SQUARES]
    assert has_text == [True, False, True]
    np.testing.assert_array_equal(
        drawn[:, SIDE + 5 : 2 * SIDE - 5], STRIP[:, SIDE + 5 : 2 * SIDE - 5]
    )


def test_labels_that_do_not_fit_give_way_to_markers_and_a_legend(classifier, strip_path, tmp_path):
    list(classifier.classify_many(strip_path, tile=20, overlap=0, save=tmp_path / "out.png"))
    drawn = cv2.imread(str(tmp_path / "out.png"))
    is_text = drawn.min(2) > 240
    assert is_text[:72, :60].any()
    assert not is_text[:, 80:].any()
    assert len({tuple(drawn[110, region.x + 10]) for region in SQUARES}) == len(NAMES)


def test_each_region_is_sorted_as_an_image_of_its_own(classifier, strip_path, tmp_path):
    list(classifier.classify_many(strip_path, roi=SQUARES, sort_into=tmp_path / "out"))
    paths = [f"{name}/strip-{index * SIDE}_0_120x120.png" for index, name in enumerate(NAMES)]
    assert set(read_tree(tmp_path / "out")) == set(paths)
    np.testing.assert_array_equal(
        cv2.imread(str(tmp_path / "out" / paths[1])), SQUARES[1].crop(STRIP)
    )
