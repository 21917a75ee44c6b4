"""Write the table of docs/coverage.md: each timm family in each OpenCV, and in OpenVINO.

Run it from the checkout: python -m benchmarks.coverage
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import format_header, format_row
from tests.families import FAMILIES
from tests.helpers import ROOT
from tests.torch_helpers import build_model, create_random_classifier

PAGE_PATH = ROOT / "docs" / "coverage.md"
TABLE_MARKER = "<!-- Written by benchmarks/coverage.py -->\n"
OPENCV_VERSIONS = ("4.10", "4.14", "5.0", "5.1")
# Loading a model runs its self-check against PyTorch's outputs, and so does its first batch.
CHECK_SUPPORT_SCRIPT = """
import json
import sys

import dnnpipe


def check_support(model_path, backend):
    try:
        session = dnnpipe.Classifier(model_path, backend, precision="fp32")._session
        metadata = session.metadata
        batch_size = session.batch_policy.batch_size
        session.run(metadata.self_check.create_images(metadata.input.shape, batch_size))
    except dnnpipe.DnnpipeError:
        return "refused"
    # A session whose backend fails on a batch falls back to batch size 1.
    return "yes" if session.batch_policy.batch_size > 1 else "batch 1"


backend, *model_paths = sys.argv[1:]
print(json.dumps([check_support(model_path, backend) for model_path in model_paths]))
"""


def export_families(directory: Path) -> list[Path]:
    model_paths = []
    for architecture, input_size in FAMILIES.values():
        model, _ = build_model(create_random_classifier(architecture, input_size, input_size))
        model_path = directory / f"{architecture}.onnx"
        model_path.write_bytes(model.data)
        model_paths.append(model_path)
    return model_paths


def install_opencv(version: str, directory: Path) -> None:
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    requirement = f"opencv-python-headless=={version}.*"
    subprocess.run([*command, "--target", directory, requirement], check=True)


def check_support(
    model_paths: list[Path], backend: str, opencv_directory: Path | None = None
) -> list[str]:
    """A table cell for each model, from a process that imports the cv2 in `opencv_directory`."""
    variables = os.environ | {"OPENCV_LOG_LEVEL": "SILENT"}
    if opencv_directory:
        variables["PYTHONPATH"] = str(opencv_directory)
    command = [sys.executable, "-c", CHECK_SUPPORT_SCRIPT, backend, *model_paths]
    return json.loads(subprocess.check_output(command, env=variables))


def create_table(work_directory: Path) -> str:
    model_paths = export_families(work_directory)
    columns = {
        "Family": list(FAMILIES),
        "timm model": [f"`{architecture}`" for architecture, _ in FAMILIES.values()],
    }
    for version in OPENCV_VERSIONS:
        opencv_directory = work_directory / version
        install_opencv(version, opencv_directory)
        columns[f"`opencv` {version}"] = check_support(model_paths, "opencv", opencv_directory)
    columns["`openvino`"] = check_support(model_paths, "openvino")

    rows = [format_row(*cells) for cells in zip(*columns.values(), strict=True)]
    return "\n".join([format_header(*columns), *rows]) + "\n"


def main() -> None:
    with tempfile.TemporaryDirectory() as work_directory:
        table = create_table(Path(work_directory))
    introduction, _, _ = PAGE_PATH.read_text("utf-8").partition(TABLE_MARKER)
    PAGE_PATH.write_text(introduction + TABLE_MARKER + table, "utf-8")


if __name__ == "__main__":
    main()
