"""Files exported here give PyTorch's scores under every supported OpenCV and OpenVINO."""

import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import dnnpipe
from dnnpipe.export.importers.image_classifier import compute_reference_outputs
from dnnpipe.models.metadata import ModelMetadata
from dnnpipe.models.outputs import NetworkOutputs
from tests.export.helpers import save_external_onnx
from tests.helpers import ROOT, create_scene, encode_image, run_cli, write_file, write_video
from tests.programs import assert_same_predictions, write_models_and_images, write_ood_images
from tests.torch_helpers import add_ood_detector, build_model, create_random_classifier

pytestmark = pytest.mark.matrix

# The architecture, and the input's width, height and channel count.
NETWORKS = [
    ("mlp:192-16-5", 8, 8, 3),
    ("cnn", 28, 28, 1),
    ("resnet18", 96, 96, 3),
    ("mobilenetv3_large_100", 128, 128, 3),
    ("test_efficientnet", 64, 64, 3),
    ("test_convnext", 64, 64, 3),
]
# The architecture and its layer options. Each takes 12 x 12 gray images.
LAYER_VARIANTS = [
    ("mlp:144-16-16-5", {"activation": "step", "bias": False}),
    ("cnn", {"activation": "step"}),
    ("mlp:144-16-5", {"activation": "tanh"}),
    ("cnn", {"activation": "leaky-relu", "bias": False}),
    ("mlp:144-16-5", {"activation": "sigmoid", "head": "sigmoid"}),
]
# The largest difference in a score. Random networks are more sensitive than trained ones.
SCORE_TOLERANCES = {"fp32": 2e-3, "bf16": 0.15}
OOD_SCORE_TOLERANCES = {"fp32": 2e-3, "bf16": 0.5}
REDUCED_PRECISION_TOLERANCE = 0.05
CPP_PROGRAM_TOLERANCE = 3e-3
# The base dependencies except OpenCV, as docs/backends.md lists them.
DEPENDENCIES_WITHOUT_OPENCV = (
    "filelock",
    "jinja2",
    "numpy",
    "onnx",
    "onnx-ir",
    "Pillow",
    "platformdirs",
    "pydantic",
    "rich",
    "typer",
)

LOCATE_OPENCV_SCRIPT = "import cv2; print(cv2.__file__, cv2.__version__)"
PLAIN_FORWARD_SCRIPT = """
import sys

import cv2
import numpy as np

model_path, *input_shape = sys.argv[1:]
net = cv2.dnn.readNet(model_path)
net.setInput(np.zeros([2, *map(int, input_shape)], np.float32))
print(net.forward().shape, round(float(net.forward().sum()), 3), net.forward("logits").shape)
"""
DESCRIBE_FALLBACK_SCRIPT = """
import sys

import cv2
import numpy as np

from dnnpipe.infer.backends.opencv import describe_fallback

engine_arguments = [cv2.dnn.ENGINE_CLASSIC] if hasattr(cv2.dnn, "ENGINE_CLASSIC") else []
net = cv2.dnn.readNetFromONNX(sys.argv[1], *engine_arguments)
net.setInput(np.zeros((1, 1, 28, 28), np.float32))
net.forward()
print(describe_fallback(net.dump(), "OCV/CPU"))
print(describe_fallback(net.dump(), "CUDA/CUDA"))
"""
# The command line with the ncs2_vpu target on OpenVINO's CPU device, as no MYRIAD is available.
MYRIAD_ON_CPU_SCRIPT = """
from dnnpipe.cli import main
from dnnpipe.infer.backends.targets import BACKEND_TARGETS

for index, row in enumerate(BACKEND_TARGETS):
    if row.target == "ncs2_vpu":
        BACKEND_TARGETS[index] = row._replace(
            openvino_device="CPU", opencv_target="CPU", precision=None
        )
main()
"""


class Fp32Model(NamedTuple):
    path: Path
    metadata: ModelMetadata
    expected: NetworkOutputs
    """PyTorch's, with a row for each readable image."""


class Fp32Suite(NamedTuple):
    image_directory: Path
    """Its last file is a truncated JPEG."""
    models: list[Fp32Model]


class ReducedPrecisionSuite(NamedTuple):
    image_directory: Path
    model_paths: list[Path]


def write_images(directory, image_count):
    return [
        write_file(directory / f"{seed}.png", create_scene(150, 140, seed))
        for seed in range(image_count)
    ]


def create_fp32_suite(directory, *, for_myriad):
    image_directory = directory / "images"
    image_paths = write_images(image_directory, 20)
    jpeg = encode_image(create_scene(150, 140), "JPEG")
    write_file(image_directory / "truncated.jpg", jpeg[:-500])

    networks = [create_random_classifier(*arguments) for arguments in NETWORKS]
    if not for_myriad:  # MYRIAD has no operator for the step activation.
        for architecture, options in LAYER_VARIANTS:
            networks.append(create_random_classifier(architecture, 12, 12, 1, **options))
    models = []
    for index, network in enumerate(networks):
        images = np.array([network.config.input.preprocess(path) for path in image_paths])
        expected = compute_reference_outputs(add_ood_detector(network), images)
        model_file, _ = build_model(network, for_myriad=for_myriad)
        path = write_file(directory / f"{index}.onnx", model_file.data)
        models.append(Fp32Model(path, model_file.metadata, expected))
    return Fp32Suite(image_directory, models)


@pytest.fixture(scope="module")
def fp32_suite(tmp_path_factory):
    return create_fp32_suite(tmp_path_factory.mktemp("fp32"), for_myriad=False)


@pytest.fixture(scope="module")
def myriad_suite(tmp_path_factory):
    return create_fp32_suite(tmp_path_factory.mktemp("myriad"), for_myriad=True)


@pytest.fixture(scope="module")
def reduced_precision_suite(tmp_path_factory):
    """FP16 and INT8 files. ResNeXt has the 1x1 convolutions that OpenCV 5.0 miscomputes."""
    directory = tmp_path_factory.mktemp("reduced_precision")
    image_directory = directory / "images"
    write_images(image_directory, 40)
    model_paths = []
    for architecture in ("cnn", "resnet18", "resnext26ts"):
        model_file, _ = build_model(create_random_classifier(architecture, 96, 96))
        fp32_path = write_file(directory / f"{architecture}.onnx", model_file.data)
        for precision in ("fp16", "int8"):
            path = directory / f"{architecture}-{precision}.onnx"
            dnnpipe.export_model(
                fp32_path, path, precision=precision, max_drop=50, data=image_directory
            )
            model_paths.append(path)
    return ReducedPrecisionSuite(image_directory, model_paths)


def parse_rows(stdout):
    return [json.loads(line) for line in stdout.splitlines()]


def assert_matches_pytorch(python, suite, backend_target, library, *flags):
    """`backend_target` is like "opencv/cpu". The library in use must start with `library`."""
    backend, target = backend_target.split("/")
    program = ["-c", MYRIAD_ON_CPU_SCRIPT] if target == "ncs2_vpu" else ["-m", "dnnpipe"]
    for model in suite.models:
        command = [python, *program, "classify", model.path, suite.image_directory, *flags]
        command += ["--backend", backend, "--target", target, "--top-k", "5", "--format", "jsonl"]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 1, result.stderr
        *rows, failure = parse_rows(result.stdout)
        assert "truncated" in failure["error"]
        runtime = re.search(rf"{backend_target} in (?P<precision>\w+) \({library}", result.stderr)
        assert runtime, result.stderr
        for row, expected_scores in zip(rows, model.expected.probabilities, strict=True):
            assert row["precision"] in (runtime["precision"], "fp32")
            top = sorted(row["top"], key=lambda entry: entry["index"])
            scores = [entry["score"] for entry in top]
            tolerance = SCORE_TOLERANCES[row["precision"]]
            np.testing.assert_allclose(scores, expected_scores, atol=tolerance)
        ood_scores = [[row["ood_score"]] for row in rows]
        tolerance = OOD_SCORE_TOLERANCES[runtime["precision"]]
        np.testing.assert_allclose(
            ood_scores, model.expected.ood_score, rtol=tolerance, atol=tolerance
        )


def assert_reduced_precision_matches(environment, suite, backend):
    """The top scores in `environment` must be near those that this process computes."""
    for path in suite.model_paths:
        flags = ["--backend", backend, "--format", "jsonl"]
        result = environment.run_cli("classify", path, suite.image_directory, *flags)
        assert result.returncode == 0, result.stderr
        scores = [row["score"] for row in parse_rows(result.stdout)]
        predictions = dnnpipe.Classifier(path).classify_many(suite.image_directory)
        expected_scores = [prediction.score for prediction in predictions]
        np.testing.assert_allclose(scores, expected_scores, atol=REDUCED_PRECISION_TOLERANCE)


def assert_saves_video(environment, model_path, directory):
    frame_count = 9
    video_path = write_video(directory / "input.mp4", ["red"] * frame_count)
    output_path = directory / "labeled.mp4"
    result = environment.run_cli("classify", model_path, video_path, "--save", output_path)
    assert result.stdout.count(", frame ") == frame_count, result.stderr
    assert output_path.is_file(), result.stderr


def assert_detects_cpu_fallback(environment, model_path):
    """The classic engine's dump of a net on the CPU must pass for the CPU, and fail for CUDA."""
    stdout = environment.run_script(DESCRIBE_FALLBACK_SCRIPT, model_path)
    cpu_fallback, cuda_fallback = stdout.splitlines()
    assert cpu_fallback == "None"
    assert "OCV/CPU" in cuda_fallback


def assert_reports_available_backends(environment, model_path):
    cpu, cpu_fp16, *_ = json.loads(environment.run_cli("backends", "--format", "json").stdout)
    assert cpu["works"]
    assert cpu_fp16["works"] == (platform.machine() == "arm64")
    result = environment.run_cli("classify", model_path, ".", "--backend", "openvino")
    assert result.returncode == 2
    assert 'pip install ".[openvino]"' in result.stderr


def assert_runs_in_plain_opencv(environment, model):
    """With a batch of two, the default output must be two rows of five probabilities."""
    height, width, channels = map(str, model.metadata.input.shape)
    stdout = environment.run_script(PLAIN_FORWARD_SCRIPT, model.path, channels, height, width)
    assert stdout == "(2, 5) 2.0 (2, 5)"


@pytest.mark.parametrize(
    ("opencv_version", "numpy_requirement", "conda_packages"),
    [
        ("4.10", "numpy==1.24.*", ["python=3.10"]),
        ("4.14", "numpy", []),
        ("5.0", "numpy", []),
        ("5.1", "numpy", []),
    ],
)
def test_pypi_opencv(
    create_environment,
    wheel,
    fp32_suite,
    reduced_precision_suite,
    opencv_version,
    numpy_requirement,
    conda_packages,
    tmp_path,
):
    environment = create_environment(*conda_packages)
    opencv_requirement = f"opencv-python-headless=={opencv_version}.*"
    environment.run_pip("install", wheel, numpy_requirement, opencv_requirement)
    mlp, cnn, *_ = fp32_suite.models

    library = f"cv2.dnn {opencv_version}"
    assert_matches_pytorch(environment.python, fp32_suite, "opencv/cpu", library)
    assert_reduced_precision_matches(environment, reduced_precision_suite, "opencv")
    assert_saves_video(environment, mlp.path, tmp_path)
    if opencv_version != "5.1":  # It has no classic engine.
        assert_detects_cpu_fallback(environment, cnn.path)
    assert_reports_available_backends(environment, mlp.path)
    for model in fp32_suite.models:
        if model.metadata.head == "softmax":  # Sigmoid outputs do not sum to 1.
            assert_runs_in_plain_opencv(environment, model)


@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_openvino_package(fp32_suite, precision):
    flags = ["--precision", precision]
    assert_matches_pytorch(sys.executable, fp32_suite, "openvino/cpu", "openvino 20", *flags)


def test_conda_forge_opencv_with_openvino(
    create_environment, wheel, fp32_suite, myriad_suite, reduced_precision_suite
):
    environment = create_environment("python=3.12", "py-opencv=5.0")
    original_opencv = environment.run_script(LOCATE_OPENCV_SCRIPT)
    # The commands in docs/backends.md, which leave an existing cv2 in place.
    environment.run_pip("install", "--no-deps", wheel)
    environment.run_pip("install", *DEPENDENCIES_WITHOUT_OPENCV)
    environment.run_pip("check")
    assert environment.run_script(LOCATE_OPENCV_SCRIPT) == original_opencv

    python = environment.python
    assert_matches_pytorch(python, fp32_suite, "opencv/cpu", "cv2.dnn 5.0")
    # OpenVINO inside OpenCV cannot be forced to FP32, which the step activation needs.
    supported_models = [model for model in fp32_suite.models if not model.metadata.needs_fp32]
    supported_suite = fp32_suite._replace(models=supported_models)
    assert_matches_pytorch(python, supported_suite, "openvino/cpu", "cv2.dnn 5.0")
    assert_matches_pytorch(python, myriad_suite, "openvino/ncs2_vpu", "cv2.dnn 5.0")
    for backend in ("opencv", "openvino"):
        assert_reduced_precision_matches(environment, reduced_precision_suite, backend)


def test_show_video_with_a_gui_build(create_environment, wheel, color_model, tmp_path):
    environment = create_environment("python=3.12", "py-opencv=5.0=qt6*")
    environment.run_pip("install", wheel)
    frame_count = 20
    video_path = write_video(tmp_path / "input.avi", ["red"] * frame_count)
    arguments = ["classify", color_model, video_path, "--show"]

    variables = {name: value for name, value in os.environ.items() if "DISPLAY" not in name}
    result = environment.run_cli(*arguments, env=variables)
    assert result.returncode == 2
    assert "DISPLAY" in result.stderr

    # Qt draws off screen, so nobody has to close the window.
    result = environment.run_cli(*arguments, env=variables | {"QT_QPA_PLATFORM": "offscreen"})
    assert result.returncode == 0, result.stderr
    assert result.stdout.count(" red ") == frame_count, result.stderr


def compile_cpp_program(model_path, prefix, directory):
    """Compile the model's C++ program against the OpenCV in `prefix`, and return its path."""
    source = run_cli("inspect", model_path, "--program", "cpp").stdout
    source_path = write_file(directory / "classify.cpp", source.encode())
    program_path = directory / "classify"
    include_directory = next(prefix.glob("include/opencv*/opencv2")).parent
    command = ["c++", "-std=c++17", "-Wall", "-Werror", "-isystem", include_directory, source_path]
    command += [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-Wl,--allow-shlib-undefined"]
    command += [f"-lopencv_{module}" for module in ("core", "dnn", "imgcodecs", "imgproc")]
    subprocess.run([*command, "-o", program_path], check=True)
    return program_path


def test_cpp_program_with_conda_forge_opencv(
    create_environment, reduced_precision_suite, ood_model, tmp_path
):
    prefix = create_environment("python=3.12", "libopencv=5.0").prefix
    model_paths, image_paths = write_models_and_images(tmp_path)
    int8_resnext = reduced_precision_suite.model_paths[-1].read_bytes()
    int8_path = write_file(tmp_path / "int8.onnx", int8_resnext)
    tolerances = dict.fromkeys(model_paths, CPP_PROGRAM_TOLERANCE)
    tolerances[int8_path] = REDUCED_PRECISION_TOLERANCE
    for model_path, tolerance in tolerances.items():
        program_path = compile_cpp_program(model_path, prefix, tmp_path)
        stdout = subprocess.check_output([program_path, *image_paths], encoding="utf-8")
        assert_same_predictions(stdout, model_path, image_paths, tolerance)

    ood_paths = write_ood_images(tmp_path)
    command = [compile_cpp_program(ood_model, prefix, tmp_path), *ood_paths, "--min-score"]
    for min_score in (0, 1):
        stdout = subprocess.check_output([*command, str(min_score)], encoding="utf-8")
        assert_same_predictions(stdout, ood_model, ood_paths, min_score=min_score)
    assert subprocess.run([*command, "high"], capture_output=True).returncode == 1

    # A program must reject another model at the path of its own.
    program_path = compile_cpp_program(int8_path, prefix, tmp_path)
    write_file(int8_path, model_paths[0].read_bytes())
    result = subprocess.run([program_path, *image_paths], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stdout == ""


def test_cpp_program_names_the_minimum_opencv_version(create_environment, model, tmp_path):
    include_directory = create_environment("libopencv=4.6").prefix / "include" / "opencv4"
    source = dnnpipe.inspect_model(model).program("cpp")
    source_path = write_file(tmp_path / "classify.cpp", source.encode())
    command = ["c++", "-std=c++17", "-fsyntax-only", "-isystem", include_directory, source_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1, result.stderr
    assert result.stderr.count("error:") == 1, result.stderr
    assert "OpenCV 4.10" in result.stderr


def assert_converts_recent_opset(environment, architecture, image_glob, directory):
    """PyTorch's default exporter writes opset 20, which the base install converts for MYRIAD."""
    network = create_random_classifier(architecture, 64, 64).body
    source_path = save_external_onnx(
        network, directory / f"{architecture}.onnx", (1, 3, 64, 64), dynamo=True
    )
    assert dnnpipe.inspect_model(source_path).opset > 17
    model_path = directory / f"{architecture}-myriad.onnx"
    flags = ["--scale", 0.01, "--target", "ncs2_vpu", "--out", model_path]
    result = environment.run_cli("export", source_path, *flags)
    assert result.returncode == 0, result.stderr

    flags = ["--backend", "openvino", "--precision", "fp32", "--format", "jsonl"]
    result = environment.run_cli("classify", model_path, image_glob, *flags)
    scores = [row["score"] for row in parse_rows(result.stdout)]
    predictions = dnnpipe.Classifier(source_path, scale=0.01).classify_many(image_glob)
    expected_scores = [prediction.score for prediction in predictions]
    np.testing.assert_allclose(scores, expected_scores, atol=SCORE_TOLERANCES["fp32"])


def test_openvino_2022_for_myriad(create_environment, wheel, fp32_suite, myriad_suite, tmp_path):
    environment = create_environment("python=3.10")
    environment.run_pip("install", "-c", ROOT / "constraints-ncs2.txt", f"{wheel}[openvino]")
    python = environment.python
    library = "openvino 2022.3.2"
    assert_matches_pytorch(python, fp32_suite, "openvino/cpu", library, "--precision", "fp32")
    assert_matches_pytorch(python, myriad_suite, "openvino/ncs2_vpu", library)

    model_path = myriad_suite.models[0].path
    result = environment.run_cli("classify", model_path, ".", "--target", "ncs2_vpu")
    assert result.returncode == 2
    assert re.search(rf"{library}.* no MYRIAD device", result.stderr), result.stderr

    image_glob = str(fp32_suite.image_directory / "1*.png")
    for architecture in ("resnet18", "test_convnext"):
        assert_converts_recent_opset(environment, architecture, image_glob, tmp_path)
