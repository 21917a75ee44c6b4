"""Generating a Python or C++ program that runs one model with OpenCV alone.

The programs are the Jinja2 templates in `templates/`.
"""

import os
import re
from collections.abc import Iterable
from importlib.resources import files
from typing import Literal

from dnnpipe.data.image.resize import LETTERBOX_GRAY
from dnnpipe.infer.prediction import UNKNOWN_LABEL, UNSURE_LABEL, disambiguate_label
from dnnpipe.models.metadata import ModelMetadata
from dnnpipe.models.model_file import ModelFile

Language = Literal["python", "cpp"]

_TEMPLATE_NAMES = {"python": "classify.py.jinja", "cpp": "classify.cpp.jinja"}
_SELF_CHECK_START = re.compile(rb'"logits": ?\[\[[-+.,0-9e \[\]]{1,64}')
_MAX_LINE_LENGTH = 100
_INDENT = "    "
# Printable ASCII, less the characters that end a literal or start an escape or a trigraph.
_CPP_LITERAL_BYTES = frozenset(range(32, 127)) - frozenset(b'"\\?')


def find_signature(model_file: ModelFile) -> str:
    """Text in the file by which a program notices that another model has taken its path.

    A file without an interface digest is known by its self-check, and so matches only itself.
    """
    digest = model_file.metadata.compute_interface_digest()
    if digest.encode() in model_file.data:
        return digest
    return str(_SELF_CHECK_START.findall(model_file.data)[-1], "ascii")


def generate_program(
    language: Language, metadata: ModelMetadata, model_path: str, signature: str
) -> str:
    import jinja2  # `inspect` needs it only to generate a program.

    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["string_literal"] = repr if language == "python" else _quote_cpp_string
    environment.filters["wrap_items"] = _wrap_items
    template_file = files("dnnpipe.export") / "templates" / _TEMPLATE_NAMES[language]
    return environment.from_string(template_file.read_text("utf-8")).render(
        model_path=model_path,
        signature=signature,
        labels=metadata.labels,
        thresholds=metadata.thresholds,
        ood_threshold=metadata.ood_threshold,
        unknown_label=disambiguate_label(UNKNOWN_LABEL, metadata.labels),
        unsure_label=disambiguate_label(UNSURE_LABEL, metadata.labels),
        is_int8=metadata.precision == "int8",
        resize=metadata.input,
        letterbox_gray=LETTERBOX_GRAY,
    )


def _quote_cpp_string(text: str) -> str:
    """Other bytes than plain ASCII are in octal, which no compiler setting reinterprets."""
    characters = (
        chr(byte) if byte in _CPP_LITERAL_BYTES else f"\\{byte:03o}" for byte in os.fsencode(text)
    )
    return f'"{"".join(characters)}"'


def _wrap_items(items: Iterable[object]) -> str:
    """The indented lines of a list literal. A line never breaks inside an item."""
    lines: list[str] = []
    for item in items:
        if lines and len(f"{lines[-1]} {item},") <= _MAX_LINE_LENGTH:
            lines[-1] += f" {item},"
        else:
            lines.append(f"{_INDENT}{item},")
    return "\n".join(lines)
