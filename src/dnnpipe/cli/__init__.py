"""The command line. It parses, calls and prints; each command imports its stage when it runs."""

import atexit
import gc
import io
import os
import sys
import traceback
from typing import Annotated, Any

import typer
from typer.core import TyperGroup
from typer.main import get_command

from dnnpipe.cli import (
    audit,
    backends,
    cache,
    classify,
    cluster,
    compare,
    demo,
    evaluate,
    export,
    preprocessing,
    serve,
    shrink,
    train,
)
from dnnpipe.cli.messages import CommandLineFilter
from dnnpipe.cli.suggestions import suggest_command_name, suggest_flags
from dnnpipe.errors import DnnpipeError, explain_missing_extra, summarize_error
from dnnpipe.utils.logging import logger
from dnnpipe.utils.urls import redact_urls
from dnnpipe.version import __version__

TRACEBACK_VARIABLE = "DNNPIPE_TRACEBACK"
_ERROR_EXIT_CODE = 2


class _CommandGroup(TyperGroup):
    """Improves usage errors. One quotes the argument at fault, which may hold a password."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] not in self.commands and (name := suggest_command_name(args[0])):
            ctx.fail(f"No such command '{args[0]}'. Did you mean '{name}'?")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            if isinstance(message := vars(error).get("message"), str):
                vars(error)["message"] = redact_urls(message, sys.argv)
            if (flag := vars(error).get("option_name")) and "possibilities" in vars(error):
                vars(error)["possibilities"] = suggest_flags(flag, vars(error)["ctx"].command)
            raise


app = typer.Typer(
    cls=_CommandGroup,
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command("demo")(demo.demo)
app.command("audit")(audit.audit)
app.command("train")(train.train)
app.command("export", cls=preprocessing.OpenCvSampleCommand)(export.export)
app.command("classify", cls=preprocessing.OpenCvSampleCommand)(classify.classify)
app.command("serve")(serve.serve)
app.command("eval")(evaluate.evaluate)
app.command("compare")(compare.compare)
app.command("inspect")(export.inspect)
app.command("shrink")(shrink.shrink)
app.command("cluster")(cluster.cluster)
app.command("backends")(backends.backends)
app.command("bench")(backends.bench)
app.command("build-cuda")(backends.build_cuda)
app.add_typer(cache.app, name="cache")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"dnnpipe {__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Train an image classifier in PyTorch, export it to ONNX, and run it with cv2.dnn."""


def main(*command: str) -> None:
    """Run the command line. `command` is prepended to the process's own arguments."""
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")  # What it would log, it also raises.
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # It scans every installed package.
    arguments = [*command, *sys.argv[1:]]
    command_name = arguments[0] if arguments else ""
    if command_name == "classify":
        # Garbage collection during imports, and again at exit, is a tenth of a short command.
        # Only here: PyTorch's extensions report each object that is not collected as a leak.
        gc.disable()  # Until the model is loaded.
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")

    group = get_command(app)
    logger.addFilter(CommandLineFilter(group, command_name))
    try:
        with explain_missing_extra():
            group(arguments, prog_name="dnnpipe")
    except Exception as error:
        if os.environ.get(TRACEBACK_VARIABLE) == "1":
            for line in traceback.format_exc().splitlines():
                logger.error(line)
        logger.error(f"error: {_describe_error(error)}")
        sys.exit(_ERROR_EXIT_CODE)


def _describe_error(error: Exception) -> str:
    if isinstance(error, DnnpipeError):
        return str(error)
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}" if error.filename else summarize_error(error)
    return (
        f"unexpected {type(error).__name__}: {summarize_error(error)} "
        f"(set {TRACEBACK_VARIABLE}=1 for the traceback)"
    )
