"""Suggesting a command or a flag for a word that other tools use."""

import difflib
from typing import Any

_MIN_SIMILARITY = 0.75
_COMMANDS_BY_SYNONYM = {
    synonym: command
    for command, synonyms in {
        "audit": "check clean label lint review",
        "bench": "benchmark profile speed",
        "classify": "detect infer inference predict run",
        "compare": "diff",
        "eval": "evaluate score test val validate",
        "export": "convert onnx quantize",
        "inspect": "describe info show summary",
        "serve": "api deploy http server",
        "shrink": "compress distill optimize prune",
        "train": "finetune fine-tune fit learn",
    }.items()
    for synonym in synonyms.split()
}
# The first of a synonym's flags that the command has is suggested.
_FLAGS_BY_SYNONYM = {
    f"--{synonym}": flags
    for flags, synonyms in {
        ("--batch-size",): "batch bs",
        ("--epochs",): "epoch iterations max-epochs num-epochs",
        ("--force",): "exist-ok overwrite yes",
        ("--format",): "csv json jsonl",
        ("--host",): "address bind listen",
        ("--lr",): "learning-rate lr0",
        ("--max-drop",): "fail fail-on-regression tolerance",
        ("--min-score", "--min-precision"): "conf confidence min-confidence thresh threshold",
        ("--minutes",): "budget time timeout",
        ("--model",): "arch architecture backbone",
        ("--out", "--report", "--save"): "dest o output output-dir project",
        ("--precision",): "dtype fp16 half int8 quantize",
        ("--size",): "image-size img-size imgsz input-size resolution",
        ("--target", "--device"): "cpu cuda device gpu",
        ("--threads",): "cores jobs num-workers workers",
        ("--top-k",): "k top topk",
    }.items()
    for synonym in synonyms.split()
}


def suggest_command_name(word: str) -> str | None:
    return _COMMANDS_BY_SYNONYM.get(word.lower())


def suggest_flags(word: str, command: Any) -> list[str]:
    """Typer's own suggestions count the dashes as similar, so `--conf` resembles `--crop`."""
    flags = [flag for parameter in command.params for flag in parameter.opts if flag[:2] == "--"]
    name = word.lower().replace("_", "-").lstrip("-")
    synonyms = [flag for flag in _FLAGS_BY_SYNONYM.get(f"--{name}", ()) if flag in flags]
    if synonyms and f"--{name}" not in flags:
        return synonyms[:1]
    names = [flag[2:] for flag in flags]
    matches = difflib.get_close_matches(name, names, 1, _MIN_SIMILARITY)
    return [f"--{match}" for match in matches or [each for each in names if name in each][:3]]
