"""The results of `shrink_model`."""

from dataclasses import dataclass
from pathlib import Path

from dnnpipe.errors import ExportError
from dnnpipe.export.accuracy import AccuracyDrop
from dnnpipe.models.runtime import Runtime


@dataclass(frozen=True)
class CandidateResult:
    """One model that `shrink_model` timed and evaluated.

    Attributes:
        architecture: Its network.
        size: Its input size, as WxH.
        precision: What the backend computes it in.
        speed_up: Its throughput from files to labels on every core, as a multiple of the run's.
        accuracy: Its validation accuracy.
        is_within_budget: Whether it is accurate enough for `max_drop`.
        verdict: Why it is or is not, in a few words.
        float_layer_count: For an INT8 file, the number of layers that stay in float.
        pruned_fraction: The fraction of the inner channels that was removed from its blocks.
    """

    architecture: str
    size: str
    precision: str
    speed_up: float
    accuracy: float
    is_within_budget: bool
    verdict: str
    float_layer_count: int = 0
    pruned_fraction: float = 0

    @property
    def name(self) -> str:
        """Its architecture, input size and precision."""
        name = f"{self.architecture.partition('.')[0]} at {self.size} in {self.precision.upper()}"
        if self.pruned_fraction:
            name = f"pruned {name}"
        if self.float_layer_count:
            name += f", with {self.float_layer_count} float layer(s)"
        return name


@dataclass(frozen=True)
class ShrinkResult:
    """The model that `shrink_model` wrote, and the candidates that it compared.

    Attributes:
        path: The model file.
        plot: The plot of accuracy against throughput.
        runtime: The backend and target that the candidates were timed on.
        baseline_per_second: The throughput of the run's own model, in images per second.
        tried: Every candidate, in order, starting with the run's own network.
        chosen: The candidate that was written.
        validation_count: The number of validation images.
        test: The model against the run, whose accuracy is `fp32_accuracy`, on the test split.
            None if the run has no test split.
        max_drop: The allowed loss of validation accuracy, in percentage points.
        timed_out: Whether the time limit left some candidates untried.
        seconds: The duration of the search.
    """

    path: Path
    plot: Path
    runtime: Runtime
    baseline_per_second: float
    tried: list[CandidateResult]
    chosen: CandidateResult
    validation_count: int
    test: AccuracyDrop | None
    max_drop: float
    timed_out: bool
    seconds: float


class NothingFasterError(ExportError):
    """No candidate was both faster than the run and accurate enough.

    Attributes:
        tried: Every candidate, in order, starting with the run's own network.
        baseline_per_second: The throughput of the run's own model, in images per second.
    """

    def __init__(self, message: str, tried: list[CandidateResult], baseline_per_second: float):
        super().__init__(message)
        self.tried = tried
        self.baseline_per_second = baseline_per_second
