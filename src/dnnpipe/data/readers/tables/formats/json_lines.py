"""JSON Lines, as in a Hugging Face image directory's `metadata.jsonl`."""

import io
import json
from pathlib import Path

from dnnpipe.data.readers.tables.grid import Grid, read_leading_text, read_text
from dnnpipe.errors import DatasetError


def read_json_lines(table: Path, *, preview_only: bool) -> list[Grid]:
    text = read_leading_text(table) if preview_only else read_text(table)
    objects = []
    for line_number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is nested too deeply")
            raise DatasetError(f"{table}, line {line_number}: not JSON: {cause}") from error
        if not isinstance(value, dict):
            raise DatasetError(f"{table}, line {line_number}: expected a JSON object on each line")
        objects.append((line_number, value))
    return [Grid.from_objects(objects)]
