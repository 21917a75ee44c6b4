"""dnnpipe train"""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from dnnpipe.cli.common import Columns, Force, Weights, parse_columns, print_line, suggest_command
from dnnpipe.utils.logging import logger

if TYPE_CHECKING:
    from dnnpipe.runs.history import TrainingResult

SweepValues = list[str] | None
"""The flag may be repeated, or hold comma-separated values. `train_model` parses them."""


def _create_option(metavar: str, help_text: str) -> Any:
    return Option(metavar=metavar, help=help_text)


def train(
    data: Annotated[
        Path,
        Argument(
            metavar="DATA",
            help="The dataset: a directory per class, a label table, an annotation export, "
            "arrays, or an archive.",
        ),
    ],
    out: Annotated[Path, _create_option("RUN", "Write the checkpoints to this run directory.")],
    model: Annotated[
        SweepValues, _create_option("NAME", "The architecture: mlp:784-30-10, cnn or a timm name.")
    ] = None,
    epochs: Annotated[SweepValues, _create_option("N", "Train for at most N epochs.")] = None,
    minutes: Annotated[
        SweepValues,
        _create_option("N", "Choose the input size and the epochs to finish in about N minutes."),
    ] = None,
    seed: Annotated[
        SweepValues,
        _create_option("N", "The random seed for initialization, shuffling and augmentation."),
    ] = None,
    size: Annotated[
        SweepValues, _create_option("N|WxH", "The network's input size, in pixels.")
    ] = None,
    resize: Annotated[
        SweepValues,
        _create_option("NAME", "The resize mode: stretch, letterbox or crop. Default: no crop."),
    ] = None,
    flip: Annotated[
        bool | None,
        Option(
            help="Augment the data with horizontal flips. Default: for photos whose labels a flip "
            "does not change."
        ),
    ] = None,
    freeze: Annotated[
        bool | None,
        Option(help="Freeze the backbone and train only the classifier layer, in seconds."),
    ] = None,
    few_shot: Annotated[
        bool | None,
        Option(
            help="Fit only the classifier layer of a large frozen network, which is accurate with "
            "few labels but slow to run. Default: for an average of up to 30 photos a class."
        ),
    ] = None,
    init: Annotated[
        Path | None, _create_option("RUN", "Fine-tune from this run's checkpoint.")
    ] = None,
    teacher: Annotated[
        Path | None, _create_option("RUN", "Use this run as the teacher in knowledge distillation.")
    ] = None,
    unlabeled: Annotated[
        Path | None,
        _create_option("DIR", "Also train on these unlabeled images (semi-supervised learning)."),
    ] = None,
    weights: Weights = None,
    optimizer: Annotated[
        SweepValues,
        _create_option("NAME", "Use sgd, momentum, adagrad, rmsprop, adam, adamw or muon."),
    ] = None,
    lr: Annotated[SweepValues, _create_option("X", "The peak learning rate.")] = None,
    batch_size: Annotated[
        SweepValues, _create_option("N|full", "The number of images in each optimizer step.")
    ] = None,
    schedule: Annotated[
        SweepValues,
        _create_option(
            "NAME",
            "The learning rate schedule: constant, step, exponential, cosine or one-cycle "
            "(the default).",
        ),
    ] = None,
    weight_decay: Annotated[
        SweepValues, _create_option("X", "The weight decay, which pulls the weights toward zero.")
    ] = None,
    dropout: Annotated[
        SweepValues, _create_option("X", "The dropout probability, from 0 to less than 1.")
    ] = None,
    activation: Annotated[
        SweepValues,
        _create_option(
            "NAME",
            "The activation: step, sigmoid, tanh, relu (the default) or leaky-relu.",
        ),
    ] = None,
    loss: Annotated[
        SweepValues,
        _create_option("NAME", "The loss: cross-entropy (the default) or mse."),
    ] = None,
    bias: Annotated[bool | None, Option(help="Give each layer a bias. Default: yes.")] = None,
    target_loss: Annotated[
        SweepValues, _create_option("X", "Stop early once the training loss is at most X.")
    ] = None,
    patience: Annotated[
        SweepValues,
        _create_option("N", "Early stopping: stop after N epochs with no lower validation loss."),
    ] = None,
    recipe: Annotated[
        Path | None,
        _create_option("FILE", "Read hyperparameters from this TOML file. Flags override them."),
    ] = None,
    columns: Columns = None,
    device: Annotated[
        str | None,
        _create_option("NAME", "Train on cpu, cuda, cuda:N or mps. Default: the fastest."),
    ] = None,
    tensorboard: Annotated[
        Path | None,
        _create_option("DIR", "Write TensorBoard event files here, below the run's name."),
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Continue the run in --out from its last checkpoint.")
    ] = False,
    force: Force = False,
) -> None:
    """Train a classifier, and keep the checkpoint of its best epoch.

    Hyperparameters that are not given get defaults that suit the data. Several values, as in
    --lr 0.1,0.01, make a sweep: each is trained, and the best run is kept.
    """
    from dnnpipe.runs.layout import REPORT_FILE
    from dnnpipe.workflows.training import train_model

    result = train_model(
        data,
        out,
        recipe=recipe,
        columns=parse_columns(columns),
        device=device,
        tensorboard=tensorboard,
        resume=resume,
        force=force,
        model=model,
        epochs=epochs,
        minutes=minutes,
        seed=seed,
        size=size,
        resize=resize,
        flip=flip,
        freeze=freeze,
        few_shot=few_shot,
        init=init,
        teacher=teacher,
        unlabeled=unlabeled,
        weights=weights,
        optimizer=optimizer,
        lr=lr,
        batch_size=batch_size,
        schedule=schedule,
        weight_decay=weight_decay,
        dropout=dropout,
        activation=activation,
        loss=loss,
        bias=bias,
        target_loss=target_loss,
        patience=patience,
    )
    is_primary_process = "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["RANK"] == "0"
    if is_primary_process:
        _print_result(result)
        logger.info(f"its training curves and errors are in {out / REPORT_FILE}")
        suggest_command("export", out, "--out", f"{out}.onnx" if out.name else "model.onnx")


def _print_result(result: "TrainingResult") -> None:
    from dnnpipe.reporting.training import format_training_summary, format_trial_table

    if result.trials:
        for line in format_trial_table(result.trials).splitlines():
            print_line(line)
    print_line(format_training_summary(result))
