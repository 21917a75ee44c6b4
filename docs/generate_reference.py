"""Write api.md from the docstrings, and cli.md from the help text. `make docs` runs this.

Signatures are copied from the source code, because the `repr` of an annotation depends on the
versions of Python and NumPy.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from typer.main import get_command

import dnnpipe
from dnnpipe.cli import app

DOCS_DIRECTORY = Path(__file__).parent

_NOTICE = "<!-- Written by docs/generate_reference.py. To update it, run `make docs`. -->"
_API_INTRODUCTION = (
    "Every name on this page can be imported from `dnnpipe`. In the signatures, `PathLike` is a\n"
    "string or a path object, and `FloatArray` is a NumPy array of floats."
)
_CLI_INTRODUCTION = (
    "Every command also takes `--help`. [Troubleshooting](troubleshooting.md#exit-codes) lists\n"
    "the exit codes."
)
_SECTION_HEADING = re.compile(r"^([A-Z]\w+):\n", re.MULTILINE)
# An entry is "name: description", and its continuation lines are indented.
_SECTION_ENTRY = re.compile(r"^(\S[^:\n]*):(.*(?:\n .*)*)", re.MULTILINE)
_LIST_SECTIONS = ("Args", "Attributes", "Raises")

Definition = ast.FunctionDef | ast.ClassDef


def split_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """Return the description of a Google-style docstring, and its sections by title."""
    description, *parts = _SECTION_HEADING.split(docstring)
    bodies = (textwrap.dedent(body).strip() for body in parts[1::2])
    return description.strip(), dict(zip(parts[::2], bodies, strict=True))


def parse_entries(section: str) -> dict[str, str]:
    """Return the descriptions in an `Args:`, `Attributes:` or `Raises:` section, by name."""
    return {name: _join_lines(text) for name, text in _SECTION_ENTRY.findall(section)}


def render_api_page() -> str:
    members = [getattr(dnnpipe, name) for name in sorted(dnnpipe.__all__, key=str.lower)]
    functions = [member for member in members if inspect.isfunction(member)]
    types = [member for member in members if member not in functions]
    errors = [member for member in types if issubclass(member, Exception)]
    classes = [member for member in types if member not in errors]

    blocks = ["# Python API reference", _NOTICE, _API_INTRODUCTION]
    for title, group in (("Functions", functions), ("Classes", classes)):
        blocks.append(f"**{title}:** {', '.join(map(_format_link, group))}")
    blocks.append("**[Errors](#errors)**")
    blocks.append("## Functions")
    blocks.extend(_render_members(functions))
    blocks.append("## Classes")
    blocks.extend(_render_members(classes))
    blocks.append("## Errors")
    blocks.append("\n".join(_render_error_tree(dnnpipe.DnnpipeError, errors)))
    blocks.extend(_render_members(errors))
    return _join_blocks(blocks)


def _render_members(members: Iterable[Any]) -> Iterator[str]:
    for member in members:
        source = inspect.getsource(member)
        definition = ast.parse(source).body[0]
        assert isinstance(definition, Definition)
        yield f"### {definition.name}"
        if isinstance(definition, ast.FunctionDef):
            yield _format_signature(definition, source)
            yield from _render_docstring(definition)
        else:
            yield from _render_class(definition, source, is_error=issubclass(member, Exception))


def _render_class(definition: ast.ClassDef, source: str, *, is_error: bool) -> Iterator[str]:
    methods = {node.name: node for node in definition.body if isinstance(node, ast.FunctionDef)}
    if "__init__" in methods and not is_error:
        yield _format_signature(methods["__init__"], source)
    yield from _render_docstring(definition)
    for name, method in methods.items():
        if name.startswith("_"):
            continue
        yield f"#### {definition.name}.{name}"
        if any("property" in ast.unparse(decorator) for decorator in method.decorator_list):
            assert method.returns
            yield f"Property of type `{ast.unparse(method.returns)}`."
        else:
            yield _format_signature(method, source)
        yield from _render_docstring(method)


def _render_docstring(definition: Definition) -> Iterator[str]:
    description, sections = split_docstring(ast.get_docstring(definition) or "")
    field_types = {
        ast.unparse(node.target): ast.unparse(node.annotation)
        for node in definition.body
        if isinstance(node, ast.AnnAssign)
    }
    yield description
    for title, body in sections.items():
        if title not in _LIST_SECTIONS:
            yield f"**{title}:** {body}"
            continue
        items = []
        for name, text in parse_entries(body).items():
            has_type = title == "Attributes" and name in field_types
            type_note = f" (`{field_types[name]}`)" if has_type else ""
            items.append(f"- `{name}`{type_note}: {text}")
        yield f"**{title}:**"
        yield "\n".join(items)


def _render_error_tree(base: type, errors: list[type]) -> Iterator[str]:
    yield f"- {_format_link(base)}"
    for error in errors:
        parent = next((cls for cls in error.__mro__[1:] if cls in errors), None)
        if parent is base:
            yield from (f"  {line}" for line in _render_error_tree(error, errors))


def _format_signature(function: ast.FunctionDef, source: str) -> str:
    lines = source.splitlines()[function.lineno - 1 : function.body[0].lineno - 1]
    signature = textwrap.dedent("\n".join(lines)).removesuffix(":")
    return f"```python\n{signature}\n```"


def _format_link(member: Any) -> str:
    return f"[`{member.__name__}`](#{member.__name__.lower()})"


def render_cli_page() -> str:
    """Typer's own generator truncates the summaries, and does not link them to the commands."""
    root = get_command(app)
    context = root.context_class(root, info_name="dnnpipe")
    blocks = ["# Command-line reference", _NOTICE, _CLI_INTRODUCTION]
    blocks.extend(_render_command(context))
    return _join_blocks(blocks)


def _render_command(context: Any) -> Iterator[str]:
    command = context.command
    usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
    yield f"## {context.command_path}"
    yield inspect.cleandoc(command.help)
    yield f"```text\n{usage}\n```"

    records = filter(None, (parameter.get_help_record(context) for parameter in command.params))
    yield _format_table("Argument or option", [(f"`{name}`", text) for name, text in records])

    subcontexts = [
        subcommand.context_class(subcommand, parent=context, info_name=name)
        for name, subcommand in getattr(command, "commands", {}).items()
    ]
    yield _format_table("Command", [_summarize_command(child) for child in subcontexts])
    for child in subcontexts:
        yield from _render_command(child)


def _summarize_command(context: Any) -> tuple[str, str]:
    anchor = context.command_path.replace(" ", "-")
    summary = inspect.cleandoc(context.command.help).partition("\n\n")[0]
    return f"[`{context.info_name}`](#{anchor})", summary


def _format_table(name_heading: str, rows: list[tuple[str, str]]) -> str:
    if not rows:
        return ""
    lines = [f"| {name_heading} | Description |", "|---|---|"]
    for row in rows:
        cells = (_join_lines(cell).replace("|", r"\|") for cell in row)
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _join_lines(text: str) -> str:
    return " ".join(text.split())


def _join_blocks(blocks: Iterable[str]) -> str:
    return "\n\n".join(filter(None, blocks)) + "\n"


PAGE_RENDERERS = {"api.md": render_api_page, "cli.md": render_cli_page}


def main() -> None:
    for file_name, render_page in PAGE_RENDERERS.items():
        (DOCS_DIRECTORY / file_name).write_text(render_page(), "utf-8", newline="\n")


if __name__ == "__main__":
    main()
