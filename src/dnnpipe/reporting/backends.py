"""The tables of `dnnpipe backends` and `dnnpipe bench`."""

from dnnpipe.infer.benchmark import BenchmarkResult
from dnnpipe.infer.probe import BackendStatus
from dnnpipe.reporting.tables import Column, format_table

_BACKEND_COLUMNS = (
    Column("backend"),
    Column("target"),
    Column("works"),
    Column("details", wrap=True),
)
_BENCHMARK_COLUMNS = (
    Column("backend"),
    Column("target"),
    Column("precision"),
    Column("decode\nms", "right"),
    Column("network\nms", "right"),
    Column("network\nimages/s", "right"),
    Column("files to labels\nimages/s", "right"),
    Column("library"),
)


def format_backend_table(statuses: list[BackendStatus]) -> str:
    """The working targets first. A reason that repeats the previous row's is abbreviated."""
    rows = []
    previous_reason = None
    for status in sorted(statuses, key=lambda status: not status.works):
        if status.works:
            details = f"{status.precision}, through {status.library}"
        elif status.reason == previous_reason:
            details = "as above"
        else:
            details = str(status.reason)
        previous_reason = status.reason
        rows.append((status.backend, status.target, "yes" if status.works else "no", details))
    return format_table(_BACKEND_COLUMNS, rows)


def format_benchmark_table(results: list[BenchmarkResult]) -> str:
    rows = [
        (
            result.backend,
            result.target,
            result.precision,
            f"{result.decode_ms:.2f}",
            f"{result.network_ms:.2f}",
            f"{result.network_per_second:.0f}",
            f"{result.pictures_per_second:.0f}",
            result.library,
        )
        for result in results
    ]
    return format_table(_BENCHMARK_COLUMNS, rows)
