"""dnnpipe demo"""

from importlib import import_module
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from dnnpipe.cli.common import Force, format_command, print_line, suggest_command
from dnnpipe.utils.logging import NEXT_COMMAND_TOPIC, suppress_logs

OutputDirectory = Annotated[
    Path, Option(metavar="DIR", help="The output directory for the dataset, the run and the model.")
]


def demo(
    context: Context, out: OutputDirectory = Path("dnnpipe-demo"), force: Force = False
) -> None:
    """Train, export and classify Fashion-MNIST, with no download."""
    # A missing [train] extra is reported before anything is written.
    import_module("dnnpipe.workflows.training")
    from dnnpipe.workflows.demo import run_demo

    root_command = context.find_root().command

    def run_command(*arguments: object) -> None:
        print_line("")
        print_line(f"$ {format_command(*arguments)}")
        with (
            suppress_logs(NEXT_COMMAND_TOPIC),
            root_command.make_context("dnnpipe", list(map(str, arguments))) as command_context,
        ):
            root_command.invoke(command_context)

    contact_sheet = run_demo(out, run_command, force=force)
    print_line("")
    print_line(f"wrote {contact_sheet}: an image of the predictions")
    suggest_command("train", "YOUR_DATASET", "--out", "run")
