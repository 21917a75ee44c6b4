"""The options that every dataset reader takes."""

from dataclasses import dataclass, field

from dnnpipe.data.readers.roles import ColumnNames


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    multi_label: bool = False
    """Whether an image may have no label, even if none has more than one."""
    columns: ColumnNames = field(default_factory=dict)
