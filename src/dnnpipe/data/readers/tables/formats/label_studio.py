"""Label Studio's JSON export; and any flat list of objects, such as its JSON-MIN."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dnnpipe.data.readers.tables.grid import Grid, NoHeaderError, read_leading_text, read_text
from dnnpipe.errors import DatasetError, summarize_error

_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")


class _Annotation(NamedTuple):
    task_number: int
    fields: dict[str, Any]
    """The task's own data, and a number for the annotator."""
    choices: dict[str, list[str]]
    """The labels that were chosen in each control."""


def read_label_studio(table: Path, *, preview_only: bool) -> list[Grid]:
    """A row's number is that of its task in the list."""
    if not _LIST_OF_OBJECTS.match(read_leading_text(table)):
        raise NoHeaderError(f"expected {table} to be a JSON list of objects, one for each image")
    try:
        tasks = json.loads(read_text(table))
        if not any("annotations" in task for task in tasks):
            return [Grid.from_objects(list(enumerate(map(dict, tasks), 1)))]
        annotations = [
            annotation
            for task_number, task in enumerate(tasks, 1)
            for annotation in _parse_task(task_number, task)
        ]
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise DatasetError(
            f"{table} is damaged, or is not a Label Studio export: {summarize_error(error)}"
        ) from error

    control_names = {name for annotation in annotations for name in annotation.choices}
    objects = []
    for task_number, fields, choices in annotations:
        if choices and len(control_names) == 1:
            # Under this name, it takes precedence over every field of the task.
            [labels] = choices.values()
            choices = {"label": labels}
        objects.append((task_number, fields | choices))
    return [Grid.from_objects(objects)]


def _parse_task(task_number: int, task: dict[str, Any]) -> Iterator[_Annotation]:
    """Its annotations, or an empty one if it has none. Predictions are ignored."""
    annotations = [entry for entry in task["annotations"] if not entry.get("was_cancelled")]
    annotations = [entry for entry in annotations if entry.get("ground_truth")] or annotations
    # A label that was imported with the task is what the annotators were asked to correct.
    fields = {key: value for key, value in task["data"].items() if key.lower() != "label"}
    for annotator, annotation in enumerate(annotations):
        choices: dict[str, list[str]] = defaultdict(list)
        for result in annotation["result"]:
            value = result.get("value", {})
            if names := value.get("choices") or [path[-1] for path in value.get("taxonomy", [])]:
                choices[result.get("from_name") or "choice"] += names
        yield _Annotation(task_number, fields | {"annotator": annotator}, choices)
    if not annotations:
        yield _Annotation(task_number, fields, {})
