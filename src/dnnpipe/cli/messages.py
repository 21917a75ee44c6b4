"""Rewriting the library's messages for the command line."""

import logging
import re
import sys
from collections.abc import Sequence
from typing import Any

from dnnpipe.utils.urls import redact_urls

_PARAMETER_REFERENCE = re.compile(r"(?<!\w)`(\w+)(?:=([^`]+))?`(?!\w)")
# Python parameters whose flag has another name.
_RENAMED_FLAGS = {"address": "--ray"}


def show_parameters_as_flags(
    message: str, commands: Sequence[Any], arguments: Sequence[str] = ()
) -> str:
    """Replace `top_k` with --top-k, `force=True` with --force and `target="npu"` with --target npu.

    Args:
        message: An error or log message of the library.
        commands: The Click commands whose parameters are looked up, in order of precedence.
        arguments: The user's own text, which is left as it is where the message quotes it.
    """

    def format_reference(match: re.Match[str]) -> str:
        if any(match[0] in argument for argument in arguments):
            return match[0]
        name, value = match.groups()
        parameters = (p for command in commands for p in command.params if p.name == name)
        parameter = next(parameters, None)
        if parameter is None:
            if commands[0].name == "train":  # An option that only a recipe can set.
                return name.replace("_", "-") + (f" = {value}" if value else "")
            return _RENAMED_FLAGS.get(name, match[0])
        if parameter.param_type_name == "argument":
            return str(parameter.metavar or name.upper())
        if value == "False" and parameter.secondary_opts:
            return str(parameter.secondary_opts[0])
        if value in (None, "True"):
            return str(parameter.opts[0])
        return " ".join([parameter.opts[0], value.strip("\"'")])

    return _PARAMETER_REFERENCE.sub(format_reference, message)


class CommandLineFilter(logging.Filter):
    """Shows parameters as flags, and redacts any URL among the process's arguments.

    Args:
        group: The root Click command.
        command_name: The running command, whose parameters take precedence.
    """

    def __init__(self, group: Any, command_name: str):
        super().__init__()
        names = sorted(group.commands, key=lambda name: name != command_name)
        self._commands = [group.commands[name] for name in names]

    def filter(self, record: logging.LogRecord) -> bool:
        message = redact_urls(record.getMessage(), sys.argv)
        record.msg = show_parameters_as_flags(message, self._commands, sys.argv)
        record.args = None
        return True
