"""Rendering the HTML templates. Every value is escaped."""

import re
from functools import cache
from importlib.resources import files

import jinja2
from markupsafe import Markup

from dnnpipe.metrics.statistics import format_interval


def render_html(template_name: str, **variables: object) -> bytes:
    """A UTF-8 page from a file in the `templates` directory."""
    template = _create_environment().get_template(template_name)
    return template.render(variables).encode(errors="backslashreplace")


@cache  # The environment keeps its compiled templates.
def _create_environment() -> jinja2.Environment:
    directory = files("dnnpipe.reporting") / "templates"
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (directory / name).read_text("utf-8")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters["percent"] = lambda fraction: "" if fraction is None else f"{fraction:.1%}"
    environment.filters["interval"] = format_interval
    environment.filters["breakable"] = _allow_line_breaks
    environment.filters["thousands"] = "{:,}".format
    return environment


def _allow_line_breaks(name: str) -> Markup:
    """A browser breaks `angular_leaf_spot` nowhere, or else in the middle of a word."""
    return Markup("<wbr>").join(re.split(r"(?<=[_/])(?=[^_/])", name))
