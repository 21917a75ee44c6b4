from dnnpipe.infer.benchmark import BenchmarkResult
from dnnpipe.infer.probe import BackendStatus
from dnnpipe.reporting.backends import format_backend_table, format_benchmark_table


def test_working_targets_come_first_and_a_repeated_reason_is_abbreviated():
    statuses = [
        BackendStatus("cuda", "cuda", works=False, reason="install dnnpipe[cuda]"),
        BackendStatus("cuda", "cuda_fp16", works=False, reason="install dnnpipe[cuda]"),
        BackendStatus("opencv", "cpu", works=True, precision="fp32", library="OpenCV"),
    ]
    assert format_backend_table(statuses).splitlines()[1:] == [
        "opencv   cpu        yes    fp32, through OpenCV",
        "cuda     cuda       no     install dnnpipe[cuda]",
        "cuda     cuda_fp16  no     as above",
    ]


def test_benchmark_table_has_a_row_per_result():
    result = BenchmarkResult("opencv", "cpu", "fp32", "OpenCV", 1.234, 0.5, 4000.4, 700.2)
    row = format_benchmark_table([result]).splitlines()[-1]
    assert row.split() == ["opencv", "cpu", "fp32", "1.23", "0.50", "4000", "700", "OpenCV"]
