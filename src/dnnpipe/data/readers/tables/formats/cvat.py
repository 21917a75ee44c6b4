"""The tags of a "CVAT for images" export."""

from pathlib import Path
from xml.etree import ElementTree

from dnnpipe.data.readers.tables.grid import (
    Grid,
    NoHeaderError,
    read_leading_text,
    validate_table_size,
)
from dnnpipe.data.split_names import parse_split
from dnnpipe.errors import DatasetError


def read_cvat(table: Path, *, preview_only: bool) -> list[Grid]:
    """A row's number is that of its image in the file."""
    if "<annotations" not in read_leading_text(table):
        raise NoHeaderError(f"expected {table} to be a 'CVAT for images' export")
    validate_table_size(table)
    try:
        images = ElementTree.parse(table).findall("image")
    except ElementTree.ParseError as error:
        raise DatasetError(f"{table} is damaged or truncated: {error}") from error
    if not any(image.findall("tag") for image in images):
        raise NoHeaderError(
            f"{table} has no image with a tag. Boxes, masks and tracks are not class labels"
        )
    has_splits = any(parse_split(image.get("subset", "")) for image in images)
    objects = []
    for row_number, image in enumerate(images, 1):
        labels = [tag.get("label", "") for tag in image.findall("tag")]
        values: dict[str, object] = {"path": image.get("name"), "label": labels}
        if has_splits:
            values["split"] = image.get("subset", "default").replace("default", "train")
        objects.append((row_number, values))
    return [Grid.from_objects(objects)]
