"""Parsing the versioned JSON documents that dnnpipe stores."""

import json
from collections.abc import Callable
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from dnnpipe.errors import DnnpipeError, summarize_error

Document = TypeVar("Document", bound=BaseModel)


def parse_versioned_document(
    schema: type[Document],
    text: str | bytes,
    max_version: int,
    file_name: str,
    error_type: Callable[[str], DnnpipeError],
) -> Document:
    """Validate `text`. Raises `error_type` if it is damaged, or from a later release."""
    try:
        document = json.loads(text)
        version = document["format_version"]
        if version > max_version:
            raise error_type(
                f"{file_name} has format version {version}, and this dnnpipe reads up to "
                f"{max_version}; upgrade dnnpipe"
            )
        return schema.model_validate(document)
    except ValidationError as error:
        first_error = error.errors()[0]
        cause = " ".join([*map(str, first_error["loc"]), first_error["msg"]])
    except (KeyError, TypeError, ValueError) as error:
        cause = summarize_error(error)
    raise error_type(f"{file_name} has damaged dnnpipe metadata ({cause}); write the file again")
