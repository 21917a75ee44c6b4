"""Measure the self-check's error for rounding and for a faulty layer, on pretrained models."""

import os
import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch
from common import print_header, print_row

import dnnpipe
from dnnpipe.data.image.resize import to_blob
from dnnpipe.export.importers.image_classifier import ExportWrapper, load_pretrained_classifier
from dnnpipe.infer.backends.openvino import OpenVinoBackend
from dnnpipe.infer.backends.targets import resolve_backend_targets
from dnnpipe.models.metadata import INPUT_NAME
from dnnpipe.models.model_file import ModelFile, read_model_file
from dnnpipe.models.outputs import REQUIRED_OUTPUTS, FloatArray, NetworkOutputs

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime
from onnxruntime import quantization

MODEL_NAMES = ("resnet18.a1_in1k", "mobilenetv3_large_100.ra_in1k", "efficientnet_b0.ra_in1k")
BATCH_SIZE = 2
# Where a fault is injected, from the first convolution (0) to the last (1).
FAULT_DEPTHS = np.linspace(0, 1, 7)


class SingleBatchReader(quantization.CalibrationDataReader):
    def __init__(self, blob: FloatArray):
        self._batches = iter([{INPUT_NAME: blob}])

    def get_next(self) -> dict[str, FloatArray] | None:
        return next(self._batches, None)


def run_in_onnxruntime(model: Path | bytes, blob: FloatArray) -> NetworkOutputs:
    session = onnxruntime.InferenceSession(model)
    return NetworkOutputs(*session.run(list(REQUIRED_OUTPUTS), {INPUT_NAME: blob}))


@torch.no_grad()
def run_in_fp16(model_name: str, blob: FloatArray) -> NetworkOutputs:
    network = load_pretrained_classifier(model_name, None).half().eval()
    outputs = ExportWrapper(network)(network.normalize(torch.from_numpy(blob).half()))
    return NetworkOutputs(*(output.float().numpy() for output in outputs[: len(REQUIRED_OUTPUTS)]))


def run_in_bf16(model: ModelFile, images: np.ndarray) -> NetworkOutputs:
    """OpenVINO chooses BF16 where the CPU has it. A bare engine has no self-check to pass."""
    [target] = resolve_backend_targets("openvino", "cpu")
    backend = OpenVinoBackend(model, target, force_fp32=False, thread_count=1)
    engine = backend.create_engine(len(images), latency_mode=False)
    return NetworkOutputs.from_tensors(engine(backend.convert_batch(images), REQUIRED_OUTPUTS))


def run_in_int8(model_path: Path, blob: FloatArray) -> NetworkOutputs:
    int8_path = model_path.with_name("int8.onnx")
    quantization.quantize_static(
        model_path,
        int8_path,
        SingleBatchReader(blob),
        op_types_to_quantize=["Conv"],
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )
    return run_in_onnxruntime(int8_path, blob)


def run_with_faulty_layer(model_path: Path, blob: FloatArray, depth: float) -> NetworkOutputs:
    """Reverse the output channels of the convolution at `depth`, and run the model."""
    proto = onnx.load(model_path)
    convolutions = [node for node in proto.graph.node if node.op_type == "Conv"]
    weight_name = convolutions[round(depth * (len(convolutions) - 1))].input[1]
    initializer = next(tensor for tensor in proto.graph.initializer if tensor.name == weight_name)
    reversed_weights = onnx.numpy_helper.to_array(initializer)[::-1]
    initializer.CopyFrom(onnx.numpy_helper.from_array(reversed_weights, weight_name))
    return run_in_onnxruntime(proto.SerializeToString(), blob)


def benchmark_model(model_name: str, model_path: Path) -> None:
    dnnpipe.export_model(f"timm/{model_name}", model_path, force=True)
    model = read_model_file(model_path)
    self_check = model.metadata.self_check
    images = self_check.create_images(model.metadata.input.shape, BATCH_SIZE)
    blob = to_blob(images)

    rounded_outputs = [
        run_in_onnxruntime(model_path, blob),
        run_in_fp16(model_name, blob),
        run_in_bf16(model, images),
        run_in_int8(model_path, blob),
    ]
    faulty_outputs = [run_with_faulty_layer(model_path, blob, depth) for depth in FAULT_DEPTHS]
    rounding_errors = [self_check.measure_error(outputs) for outputs in rounded_outputs]
    fault_errors = [self_check.measure_error(outputs) for outputs in faulty_outputs]
    errors = [*rounding_errors, min(fault_errors), np.median(fault_errors)]
    print_row(model_name, *(f"{error:.2g}" for error in errors))


def main() -> None:
    print_header("Model", "FP32", "FP16", "BF16", "INT8", "Wrong layer, minimum", "Median")
    with tempfile.TemporaryDirectory() as work_directory:
        for model_name in MODEL_NAMES:
            benchmark_model(model_name, Path(work_directory, "model.onnx"))


if __name__ == "__main__":
    main()
