"""An `AuditResult` as text for the terminal."""

from itertools import groupby

from dnnpipe.auditing.result import DESCRIPTIONS, AuditIssue, AuditResult
from dnnpipe.reporting.tables import Column, format_table

_MAX_ROWS_PER_KIND = 20


def format_audit(result: AuditResult) -> str:
    """A table for each kind of issue, and a last line with their numbers."""
    sections = [
        _format_issues(list(issues)) for _, issues in groupby(result.issues, lambda i: i.kind)
    ]
    return "\n\n".join([*sections, result.summary])


def _format_issues(issues: list[AuditIssue]) -> str:
    rows = [
        {
            "label": issue.label,
            "suggested": issue.suggested_label,
            "source": issue.source,
            "other image": issue.other_source,
        }
        for issue in issues[:_MAX_ROWS_PER_KIND]
    ]
    headers = [header for header in rows[0] if any(row[header] for row in rows)]
    table = format_table(
        [Column("score", "right"), *map(Column, headers)],
        [
            [f"{issue.score:.2f}", *(row[header] or "" for header in headers)]
            for issue, row in zip(issues, rows, strict=False)
        ],
    )
    remainder = f"\nand {len(issues) - len(rows)} more" if len(issues) > len(rows) else ""
    return f"{issues[0].kind} ({len(issues)}): {DESCRIPTIONS[issues[0].kind]}\n{table}{remainder}"
