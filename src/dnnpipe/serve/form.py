"""Parsing a multipart form in memory. Starlette's parser would write a large image to disk."""

from http import HTTPStatus
from typing import NamedTuple

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, FormParser, parse_options_header

from dnnpipe.serve.responses import HttpError

MULTIPART_TYPE = "multipart/form-data"
_PARSER_CONFIG = {"MAX_MEMORY_FILE_SIZE": float("inf"), "MAX_FIELDS": 2048, "MAX_FIELD_SIZE": 4096}


class Form(NamedTuple):
    file_name: str
    image: bytes
    fields: list[tuple[str, str]]


def parse_form(content_type: str, body: bytes) -> Form:
    """The form must have one file, in a field of any name."""
    files: list[tuple[str, bytes]] = []
    fields: list[tuple[str, str]] = []

    def add_field(field: Field) -> None:
        fields.append((_decode_text(field.field_name), _decode_text(field.value)))

    def add_file(file: File) -> None:
        if files:
            raise HttpError(
                HTTPStatus.BAD_REQUEST, "the form has several files; send one image a request"
            )
        file.file_object.seek(0)
        files.append((_decode_text(file.file_name), file.file_object.read()))

    try:
        boundary = parse_options_header(content_type)[1].get(b"boundary")
        parser = FormParser(
            MULTIPART_TYPE, add_field, add_file, boundary=boundary, config=_PARSER_CONFIG
        )
        parser.write(body)
        parser.finalize()
    except (FormParserError, ValueError) as error:
        raise HttpError(HTTPStatus.BAD_REQUEST, f"invalid multipart form: {error}") from None
    if not files:
        raise HttpError(
            HTTPStatus.BAD_REQUEST,
            "the form has no file, or is truncated; attach an image, as with curl -F image=@FILE",
        )
    return Form(*files[0], fields)


def _decode_text(data: bytes | None) -> str:
    return (data or b"").decode(errors="replace")
