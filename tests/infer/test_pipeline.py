import itertools
import threading

import pytest

from dnnpipe.infer.jobs import Job
from dnnpipe.infer.loader import create_session
from dnnpipe.infer.pipeline import decode_tiny_jobs
from dnnpipe.infer.predictor import Predictor
from dnnpipe.infer.sources import NamedImage
from tests.helpers import create_color_image, write_file


@pytest.mark.parametrize(
    ("byte_count", "seconds_per_job", "expected_count"), [(100, 0, 40), (100, 1, 1), (9999, 0, 0)]
)
def test_tiny_images_are_decoded_on_the_calling_thread_while_that_is_fast(
    byte_count, seconds_per_job, expected_count
):
    jobs = [Job([NamedImage("", b"")], byte_count)] * 40
    clock = itertools.count(0, seconds_per_job)
    results = list(decode_tiny_jobs(jobs, lambda job: "decoded", clock.__next__))
    assert results == ["decoded"] * expected_count + jobs[expected_count:]


@pytest.mark.parametrize(("side", "is_decoded_by_caller"), [(8, True), (99, False)])
def test_a_stream_decodes_its_first_image_by_its_size(
    model_file, side, is_decoded_by_caller, tmp_path
):
    thread_ids = []

    class RecordingPath:
        def __fspath__(self):
            thread_ids.append(threading.get_ident())
            return str(path)

    path = write_file(tmp_path / "a.png", create_color_image("red", size=(side, side)))
    predictor = Predictor(create_session(model_file))
    [prediction] = predictor.predict_stream([NamedImage("a.png", RecordingPath())])
    assert prediction.label == "red"
    assert (thread_ids[-1] == threading.get_ident()) == is_decoded_by_caller
