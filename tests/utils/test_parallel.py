import itertools
import threading

import cv2

from dnnpipe.utils.parallel import map_in_order


def test_results_keep_their_order_when_a_later_job_ends_first():
    second_job_finished = threading.Event()

    def run_job(number):
        if number == 0:
            assert second_job_finished.wait(30)
        second_job_finished.set()
        return number

    assert list(map_in_order(run_job, range(50), 2)) == list(range(50))


def test_prefetching_is_bounded():
    numbers = itertools.count()
    results = map_in_order(abs, numbers, 2)
    assert next(results) == 0
    assert next(numbers) <= 8


def test_the_opencv_thread_count_is_restored_after_overlapping_maps():
    original_thread_count = cv2.getNumThreads()
    first, second = (map_in_order(abs, itertools.count(), 2) for _ in range(2))
    next(first)
    next(second)
    first.close()
    assert cv2.getNumThreads() == 1
    second.close()
    assert cv2.getNumThreads() == original_thread_count
