"""The `dnnpipe` logger, which writes to stderr."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# Control characters, and the marks that reverse the direction of the text after them.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

# A record that is logged with `extra={"topic": ...}` can be suppressed on its own.
COLUMNS_TOPIC = "columns"
NEXT_COMMAND_TOPIC = "next-command"


def escape_unprintable(text: str) -> str:
    """Escape the characters by which a file name or label could control a terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time: a progress bar replaces it while it is drawn.
        if sys.stderr:  # If it is closed, print() would write to stdout.
            print(escape_unprintable(record.getMessage()), file=sys.stderr, flush=True)


logger = logging.getLogger("dnnpipe")
logger.addHandler(_StderrHandler())
logger.propagate = False
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


@contextmanager
def suppress_logs(topic: str | None = None) -> Iterator[None]:
    """Drop the records of `topic`, or every record if it is None."""

    def should_log(record: logging.LogRecord) -> bool:
        return topic is not None and getattr(record, "topic", None) != topic

    logger.addFilter(should_log)
    try:
        yield
    finally:
        logger.removeFilter(should_log)
