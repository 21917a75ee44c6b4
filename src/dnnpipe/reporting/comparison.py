"""A `ComparisonResult` as text for the terminal, and as an HTML page."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dnnpipe.data.sample import Sample
from dnnpipe.metrics.comparison import ChangedImage, ComparedModel, ComparisonResult
from dnnpipe.reporting.rendering import render_html
from dnnpipe.reporting.tables import Column, format_table
from dnnpipe.reporting.thumbnails import LARGE_SIDE, encode_source, redact_sample_name
from dnnpipe.utils.logging import escape_unprintable
from dnnpipe.utils.parallel import get_core_count, map_in_order

_MAX_LISTED_CLASSES = 20
_MAX_LISTED_IMAGES = 10
_MAX_SHOWN_IMAGES = 100


class _Card(NamedTuple):
    image: ChangedImage
    name: str
    jpeg: str


def format_comparison(result: ComparisonResult) -> str:
    """The models, the classes, the changed images, and a last line with the verdict."""
    model_rows = [
        [side, *_format_model_cells(model), model.model]
        for side, model in (("old", result.old), ("new", result.new))
    ]
    model_headers = ("accuracy", "unknown", "images/s", "MB")
    model_columns = [Column(""), *(Column(h, "right") for h in model_headers), Column("model")]
    class_rows = [
        [
            f"{change.old_recall:.1%}",
            f"{change.new_recall:.1%}",
            f"{100 * (change.new_recall - change.old_recall):+.1f}",
            change.count,
            change.label,
        ]
        for change in result.classes[:_MAX_LISTED_CLASSES]
    ]
    class_columns = [Column(h, "right") for h in ("old recall", "new recall", "change", "images")]
    sections = [
        format_table(model_columns, model_rows),
        format_table([*class_columns, Column("class")], class_rows)
        + _format_remainder(len(result.classes), _MAX_LISTED_CLASSES),
        _format_images("broken", result.broken),
        _format_images("fixed", result.fixed),
        "\n".join([*map(escape_unprintable, _list_notes(result)), result.summary]),
    ]
    return "\n\n".join(filter(None, sections))


def render_comparison_page(
    result: ComparisonResult, samples: Sequence[Sample], bit_depth: int | None
) -> bytes:
    samples_by_source = {sample.display_name: sample for sample in samples}

    def create_card(image: ChangedImage) -> _Card:
        sample = samples_by_source[image.source]
        jpeg = encode_source(sample.source, bit_depth, LARGE_SIDE)
        return _Card(image, redact_sample_name(sample.name), jpeg)

    galleries = {
        heading: (
            len(images),
            list(map_in_order(create_card, images[:_MAX_SHOWN_IMAGES], get_core_count())),
        )
        for heading, images in (("Broken", result.broken), ("Fixed", result.fixed))
    }
    old_name, new_name = Path(result.old.model).name, Path(result.new.model).name
    return render_html(
        "comparison.html",
        title=escape_unprintable(f"{new_name} against {old_name}"),
        result=result,
        model_cells=[_format_model_cells(result.old), _format_model_cells(result.new)],
        notes=_list_notes(result),
        galleries=galleries,
    )


def _format_model_cells(model: ComparedModel) -> list[str]:
    return [
        f"{model.accuracy:.1%}",
        "" if model.rejection_rate is None else f"{model.rejection_rate:.1%}",
        f"{model.images_per_second:,.0f}",
        f"{model.size_bytes / 1e6:.1f}",
    ]


def _format_images(change: str, images: Sequence[ChangedImage]) -> str:
    if not images:
        return ""
    table = format_table(
        [Column("true class"), Column("old"), Column("new"), Column(change)],
        [(i.true_label, i.old_label, i.label, i.source) for i in images[:_MAX_LISTED_IMAGES]],
    )
    return table + _format_remainder(len(images), _MAX_LISTED_IMAGES)


def _format_remainder(count: int, listed_count: int) -> str:
    return f"\nand {count - listed_count} more" if count > listed_count else ""


def _list_notes(result: ComparisonResult) -> list[str]:
    notes = [
        f"Only the {side} model has {len(names)} class(es): "
        + ", ".join(names[:_MAX_LISTED_CLASSES])
        for side, names in (("new", result.added_classes), ("old", result.removed_classes))
        if names
    ]
    if result.excluded_count:
        notes.append(f"{result.excluded_count} image(s) that a model was trained on are left out")
    if result.failures:
        notes.append(f"{len(result.failures)} image(s) could not be read, and are left out")
    return notes
