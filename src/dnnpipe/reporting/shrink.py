"""Rendering the results of `shrink`."""

from dnnpipe.export.shrink_result import CandidateResult, ShrinkResult
from dnnpipe.reporting.tables import Column, format_table

_CANDIDATE_COLUMNS = [
    Column("model"),
    Column("images/s", "right"),
    Column("speedup", "right"),
    Column("validation", "right"),
    Column(""),
]


def format_candidate_table(candidates: list[CandidateResult], baseline_per_second: float) -> str:
    rows = [
        [
            candidate.name,
            f"{candidate.speed_up * baseline_per_second:,.0f}",
            f"{candidate.speed_up:.1f}",
            f"{candidate.accuracy:.1%}",
            candidate.verdict,
        ]
        for candidate in sorted(candidates, key=lambda candidate: candidate.speed_up)
    ]
    return format_table(_CANDIDATE_COLUMNS, rows)


def format_shrink_summary(result: ShrinkResult) -> list[str]:
    chosen = result.chosen
    lines = [
        f"wrote {result.path}: {chosen.name}, {chosen.speed_up:.1f} times as fast as the run on "
        f"{result.runtime.backend}/{result.runtime.target}, including decoding",
        f"wrote {result.plot}: accuracy against speed",
    ]
    if test := result.test:
        lines.append(
            f"test accuracy is {test.accuracy:.1%}, and the run's {test.fp32_accuracy:.1%}, on "
            f"{test.count} images; on others the drop could be "
            f"{max(test.upper_bound, 0):.1f} points"
        )
        if test.points > result.max_drop:
            lines.append(
                f"that exceeds the maximum drop of {result.max_drop:g}, which held on the "
                f"{result.validation_count} validation images. Try a lower one, or more images"
            )
    else:
        lines.append(
            f"the run has no test split, and the {result.validation_count} validation images that "
            f"chose this model overestimate its accuracy"
        )
    if result.timed_out:
        lines.append("the time limit was reached; a longer one may find a faster model")
    return lines
