"""Training through the stage's own entry point, with no export check and no real plots."""

import pytest
import torch

from dnnpipe.train.architectures import create_architecture
from dnnpipe.train.config import TrainOptions
from dnnpipe.train.config_io import parse_option_grid
from dnnpipe.train.defaults import resolve_config
from dnnpipe.train.distributed import DistributedContext
from dnnpipe.train.pipeline import run_training
from dnnpipe.train.trainer import Callback
from tests.helpers import read_weights
from tests.torch_helpers import create_random_classifier

CPU_CONTEXT = DistributedContext(torch.device("cpu"))
_PIPELINE_PARAMETERS = ("callbacks", "device", "force", "renderer", "resume")


class StubRenderer:
    def __init__(self):
        self.reported_paths = []

    def render_curves(self, epochs):
        return b"curves"

    def render_sweep(self, trials):
        return b"sweep"

    def render_report(self, result, evaluation, curves):
        self.reported_paths.append(result.path)
        return b"report"


class InterruptCallback(Callback):
    """Simulates Ctrl-C just after the weights have been updated `step_count` times."""

    def __init__(self, step_count):
        self._step_count = step_count

    def on_step_end(self, trainer):
        if trainer.step + 1 == self._step_count:
            raise KeyboardInterrupt


def run_train(data, out, *, recipe=None, **options):
    """`train_model`'s arguments, and also `callbacks` and `renderer`."""
    arguments = {name: options.pop(name) for name in _PIPELINE_PARAMETERS if name in options}
    arguments.setdefault("renderer", StubRenderer())
    return run_training(data, out, parse_option_grid(options, recipe), **arguments)


def train_until_interrupted(step_count, data, out, **options):
    with pytest.raises(KeyboardInterrupt):
        run_train(data, out, callbacks=[InterruptCallback(step_count)], **options)


def summarize_run(run):
    losses = [(epoch.train_loss, epoch.validation_loss) for epoch in run.epochs]
    return read_weights(run), losses, run.test_accuracy


def resolve_defaults(statistics, epoch_size=1000, **values):
    options = TrainOptions(**values)
    architecture = create_architecture(options.model)
    model = create_random_classifier(architecture.name, 28, 28)
    return resolve_config(options, architecture, model, epoch_size, statistics, CPU_CONTEXT)
