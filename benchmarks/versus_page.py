"""Renders the measurements of versus.py as docs/peers.md and its chart."""

import re
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import cv2
from matplotlib.figure import Figure

BASELINE_PIPELINE = "plain cv2.dnn loop"
ARRAY_LIST_PIPELINE = "dnnpipe, opencv, `probabilities` of a list"
ARRAY_STACK_PIPELINE = "dnnpipe, opencv, `probabilities` of one array"

# The chart shows only these pipelines.
_PIPELINE_COLORS = {
    BASELINE_PIPELINE: "#c9ced6",
    "Pillow + ONNX Runtime": "#a3abb8",
    "PyTorch + DataLoader": "#7c8798",
    "hand-tuned OpenVINO": "#4a5568",
    "dnnpipe, opencv": "#74b3e3",
    "dnnpipe, openvino": "#1f77b4",
}
_BAR_WIDTH = 0.14
_SPEEDUP_TICKS = [0.1, 0.2, 0.5, 1, 2, 5, 10]
_REPORTED_PACKAGES = ("openvino", "onnxruntime", "torch", "Pillow")
_REPORTED_CPU_FLAGS = ("avx2", "avx512f", "avx512_vnni", "avx512_bf16")
_COLUMN_NAMES = (
    "Input",
    "Pipeline",
    "Precision",
    "Accuracy",
    "Images",
    "Images/s",
    "Speedup",
    "Efficiency",
    "Peak MB",
)

_INTRODUCTION = """# Speed comparison

<!-- Written by benchmarks/versus.py. -->

This page compares dnnpipe with four other inference pipelines, from input to labels.
[Performance](performance.md#comparison-with-other-pipelines) has the method, and explains the cases
where dnnpipe is no faster.

```sh
python benchmarks/versus.py DATA    # --large adds ResNet-50 and ViT-S
```

- Hardware: {machine}
- Libraries: {libraries}
- Startup: `dnnpipe --help` takes {help_seconds:.2f} s.

![Each pipeline's speed as a multiple of the plain loop's](peers.png)

| Column | Meaning |
|---|---|
| Images | The number of images in each timed round |
| Images/s | The throughput. The fastest pipeline for each input is in bold. |
| Speedup | The throughput as a multiple of the plain `cv2.dnn` loop's |
| Efficiency | The throughput as a percentage of the measured upper bound |
| Peak MB | The peak resident memory of a command |"""


class Row(NamedTuple):
    """The measurement of one pipeline, on one network and one kind of input.

    Attributes:
        throughput: Images per second.
        efficiency: `throughput` as a fraction of what decoding and the bare forward pass allow.
        megabytes: The peak resident memory of a command.
    """

    network: str
    case: str
    pipeline: str
    precision: str
    accuracy: float
    image_count: int
    throughput: float
    efficiency: float | None
    megabytes: float | None = None


class Comparison(NamedTuple):
    """The rows of one network and one kind of input, by pipeline."""

    network: str
    case: str
    rows: dict[str, Row]

    def compute_speedup(self, pipeline: str) -> float:
        return self.rows[pipeline].throughput / self.rows[BASELINE_PIPELINE].throughput


def write_page(rows: list[Row], help_seconds: float, docs_directory: Path) -> None:
    """Write peers.md and peers.png. Rows of the same network and case must be adjacent."""
    comparisons = [
        Comparison(network, case, {row.pipeline: row for row in group})
        for (network, case), group in groupby(rows, lambda row: (row.network, row.case))
    ]
    introduction = _INTRODUCTION.format(
        machine=_describe_machine(), libraries=_describe_libraries(), help_seconds=help_seconds
    )
    lines = [introduction]
    for network, group in groupby(comparisons, lambda comparison: comparison.network):
        lines.append(f"\n## {network}\n")
        lines.append(_format_table_row(*_COLUMN_NAMES))
        lines.append("|---" * len(_COLUMN_NAMES) + "|")
        for comparison in group:
            lines.extend(_format_comparison(comparison))
    (docs_directory / "peers.md").write_text("\n".join(lines) + "\n", "utf-8")
    _plot_speedups(comparisons).savefig(docs_directory / "peers.png", dpi=100)


def _format_comparison(comparison: Comparison) -> list[str]:
    max_throughput = max(row.throughput for row in comparison.rows.values())
    lines = []
    for index, row in enumerate(comparison.rows.values()):
        throughput = _format_throughput(row.throughput)
        line = _format_table_row(
            row.case if index == 0 else "",
            row.pipeline,
            row.precision.upper(),
            f"{row.accuracy:.1%}",
            f"{row.image_count:,}",
            f"**{throughput}**" if row.throughput == max_throughput else throughput,
            f"{comparison.compute_speedup(row.pipeline):.2f}",
            f"{row.efficiency:.0%}" if row.efficiency else "",
            f"{row.megabytes:.0f}" if row.megabytes else "",
        )
        lines.append(line)
    return lines


def _format_throughput(throughput: float) -> str:
    if throughput >= 100:
        return f"{throughput:,.0f}"
    if throughput >= 10:
        return f"{throughput:.1f}"
    return f"{throughput:.2f}"


def _format_table_row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _describe_machine() -> str:
    cpu_info = Path("/proc/cpuinfo").read_text()
    flags = [flag for flag in _REPORTED_CPU_FLAGS if flag in cpu_info.split()]
    cpu_name = re.search("model name.*: (.*)", cpu_info)[1]
    return f"{cv2.getNumberOfCPUs()} cores of an {cpu_name} ({', '.join(flags)})"


def _describe_libraries() -> str:
    packages = [f"{package} {version(package)}" for package in _REPORTED_PACKAGES]
    return ", ".join([f"OpenCV {cv2.__version__}", *packages])


def _plot_speedups(comparisons: list[Comparison]) -> Figure:
    figure = Figure(figsize=(13, 5.2), layout="constrained")
    axes = figure.add_subplot(ylabel="Times the plain loop's speed", yscale="log")
    center_index = (len(_PIPELINE_COLORS) - 1) / 2
    for pipeline_index, (pipeline, color) in enumerate(_PIPELINE_COLORS.items()):
        offset = (pipeline_index - center_index) * _BAR_WIDTH
        speedup_by_position = {
            index + offset: comparison.compute_speedup(pipeline)
            for index, comparison in enumerate(comparisons)
            if pipeline in comparison.rows
        }
        positions = list(speedup_by_position)
        speedups = list(speedup_by_position.values())
        axes.bar(positions, speedups, _BAR_WIDTH, color=color, label=pipeline)

    labels = [f"{comparison.network}\n{comparison.case}" for comparison in comparisons]
    axes.set_xticks(range(len(labels)), labels, rotation=50, ha="right", size=8)
    axes.set_yticks(_SPEEDUP_TICKS, [f"{tick:g}" for tick in _SPEEDUP_TICKS])
    axes.axhline(1, color="black", linewidth=0.6)
    axes.margins(x=0.01)
    figure.legend(loc="outside upper center", ncols=len(_PIPELINE_COLORS), frameon=False)
    return figure
