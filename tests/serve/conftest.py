import threading

import pytest

from dnnpipe.serve.tasks import TaskRunner
from tests.serve.helpers import TIMEOUT_SECONDS, run_server


@pytest.fixture(scope="module")
def client(ood_model):
    with run_server(ood_model) as client:
        yield client


@pytest.fixture
def worker_gate(monkeypatch):
    """The workers of a server that starts later wait for `is_open` before each batch."""

    class Gate:
        is_open = threading.Event()
        batch_sizes = []  # noqa: RUF012

    run_batch = TaskRunner.run_batch

    def wait_and_run_batch(runner, tasks, latency_mode):
        Gate.batch_sizes.append(len(tasks))
        Gate.is_open.wait(TIMEOUT_SECONDS)
        run_batch(runner, tasks, latency_mode)

    monkeypatch.setattr(TaskRunner, "run_batch", wait_and_run_batch)
    return Gate
