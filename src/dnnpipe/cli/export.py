"""dnnpipe export and dnnpipe inspect"""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from dnnpipe.cli import preprocessing
from dnnpipe.cli.common import Force, Model, TableOrJson, Weights, print_line, suggest_command


def export(
    source: Annotated[
        str,
        Argument(
            metavar="RUN|timm/NAME|FILE.onnx",
            help="The classifier to export: a run directory, a pretrained timm model or an ONNX "
            "file.",
        ),
    ],
    out: Annotated[Path, Option(metavar="MODEL.onnx", help="The model file to write.")],
    precision: Annotated[
        Literal["fp32", "fp16", "int8"],
        Option(
            case_sensitive=False,
            help="Apply post-training quantization. fp16 halves the file's size; int8 is smaller "
            "still, and often faster.",
        ),
    ] = "fp32",
    max_drop: Annotated[
        float,
        Option(
            metavar="POINTS",
            help="Quantization may lose at most this many percentage points of accuracy.",
        ),
    ] = 1,
    data: Annotated[
        str | None,
        Option(
            "--data",
            metavar="DATA",
            help="Use these images for validation, INT8 calibration and measuring accuracy. The "
            "default is the run's dataset.",
        ),
    ] = None,
    target: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Export for this device. ncs2_vpu writes a file for the Neural Compute Stick 2.",
        ),
    ] = None,
    weights: Weights = None,
    force: Force = False,
    mean: preprocessing.Mean = None,
    scale: preprocessing.Scale = None,
    std: preprocessing.Std = None,
    width: preprocessing.Width = None,
    height: preprocessing.Height = None,
    rgb: preprocessing.Rgb = None,
    crop: preprocessing.Crop = None,
    labels: preprocessing.Labels = None,
    head: preprocessing.Head = None,
) -> None:
    """Export a classifier to ONNX, optionally quantized, and validate it in cv2.dnn."""
    from dnnpipe.export.exporter import export_model
    from dnnpipe.reporting.export import format_export_lines

    result = export_model(
        source,
        out,
        precision=precision,
        max_drop=max_drop,
        data=data,
        target=target,
        weights=weights,
        force=force,
        mean=mean,
        scale=scale,
        std=std,
        width=width,
        height=height,
        rgb=rgb,
        crop=crop,
        labels=labels,
        head=head,
    )
    for line in format_export_lines(result):
        print_line(line)
    target_arguments = ["--target", target] if target else []
    if Path(source).is_dir():
        suggest_command("eval", out, source, *target_arguments)
    else:
        suggest_command("classify", out, data or "IMAGES", *target_arguments)


def inspect(
    model: Model,
    program: Annotated[
        Literal["python", "cpp"] | None,
        Option(help="Print the source of a program that runs this model with only OpenCV."),
    ] = None,
    format: TableOrJson = "table",
) -> None:
    """Show a model's labels, input, precision, size and operators."""
    from dnnpipe.export.inspection import inspect_model
    from dnnpipe.reporting.inspection import format_inspection_json, format_inspection_table

    result = inspect_model(model)
    if program:
        print(result.program(program), end="", flush=True)
        return
    format_result = format_inspection_json if format == "json" else format_inspection_table
    print(format_result(result), flush=True)
    if result.metadata:
        suggest_command("inspect", model, "--program", "cpp")
    else:
        suggest_command("export", model, "--out", "MODEL.onnx")
