"""The pipelines that dnnpipe is compared with. Usage: peers.py PEER MODEL.onnx FILE...

PEER is plain, onnxruntime, pytorch or tuned. All but PyTorch run dnnpipe's own model file, so they
have no mean or scale to apply. Each imports only what it needs, because whole commands are timed
too.
"""

import os
import sys
from collections.abc import Callable, Iterable
from typing import NamedTuple

CORE_COUNT = len(os.sched_getaffinity(0))
DEFAULT_INPUT_SIZE = (224, 224)  # Width and height.
PYTORCH_BATCH_SIZE = 16


class LoadedPeer(NamedTuple):
    precision: str
    classify_images: Callable[[Iterable], list[int]]
    """Takes paths or BGR arrays, and returns their class indices."""


class Peer(NamedTuple):
    name: str
    load: Callable[..., LoadedPeer]


def _open_image(source, is_gray):
    from PIL import Image

    if isinstance(source, str):
        return Image.open(source)
    return Image.fromarray(source if is_gray else source[..., ::-1])


def _create_blob(image, input_size, is_gray):
    """Resize and crop a Pillow image to a 1 x C x H x W BGR array."""
    import numpy as np
    from PIL import Image, ImageOps

    image = image.convert("L" if is_gray else "RGB")
    image = ImageOps.fit(image, input_size, Image.BILINEAR)
    pixels = np.asarray(image).reshape(image.height, image.width, -1)
    return pixels.transpose(2, 0, 1)[None, ::-1].astype(np.float32, order="C")


def load_plain_loop(model_path, input_size=DEFAULT_INPUT_SIZE, *, is_gray=False):
    import cv2
    import plain_loop

    net = cv2.dnn.readNet(model_path)

    def classify_images(sources):
        return list(plain_loop.classify_images(net, sources, input_size[0], is_gray=is_gray))

    return LoadedPeer("fp32", classify_images)


def load_onnxruntime(model_path, input_size=DEFAULT_INPUT_SIZE, *, is_gray=False):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime import InferenceSession

    session = InferenceSession(model_path, providers=["CPUExecutionProvider"])

    def classify_image(source):
        blob = _create_blob(_open_image(source, is_gray), input_size, is_gray)
        return int(session.run(["probabilities"], {"image": blob})[0].argmax())

    return LoadedPeer("fp32", lambda sources: [classify_image(source) for source in sources])


def load_pytorch(model_path, input_size=DEFAULT_INPUT_SIZE, *, is_gray=False):
    """The run directory must be `model_path` without its suffix."""
    from pathlib import Path

    import torch
    from torch.utils.data import DataLoader
    from torchvision import transforms

    from dnnpipe.train.checkpoint import load_classifier

    network = load_classifier(Path(model_path).with_suffix(""))
    side = input_size[0]
    transform = transforms.Compose(
        [transforms.Resize(side), transforms.CenterCrop(side), transforms.PILToTensor()]
    )
    mode = "L" if is_gray else "RGB"

    def collate_bgr_batch(sources):
        images = [_open_image(source, is_gray).convert(mode) for source in sources]
        return torch.stack([transform(image) for image in images]).flip(1)

    @torch.inference_mode()
    def classify_images(sources):
        sources = list(sources)
        worker_count = CORE_COUNT if isinstance(sources[0], str) and len(sources) > 1 else 0
        loader = DataLoader(
            sources,
            PYTORCH_BATCH_SIZE,
            num_workers=worker_count,
            collate_fn=collate_bgr_batch,
            # The default, forkserver, cannot pickle a closure, and imports torch in each worker.
            multiprocessing_context="fork" if worker_count else None,
        )
        return [index for batch in loader for index in network(batch.float()).argmax(1).tolist()]

    return LoadedPeer("fp32", classify_images)


def load_tuned_openvino(model_path, input_size=DEFAULT_INPUT_SIZE, *, is_gray=False):
    """Reduced JPEG decoding, a worker on every core, and OpenVINO at its default precision."""
    import threading
    from concurrent.futures import ThreadPoolExecutor

    sys.modules.setdefault("openvino_telemetry", None)
    import openvino

    core = openvino.Core()
    model = core.read_model(model_path)
    model.reshape([1, 1 if is_gray else 3, *input_size[::-1]])
    config = {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": str(CORE_COUNT)}
    compiled_model = core.compile_model(model, "CPU", config)
    thread_state = threading.local()

    def classify_image(source):
        if not hasattr(thread_state, "request"):
            thread_state.request = compiled_model.create_infer_request()
        image = _open_image(source, is_gray)
        if isinstance(source, str):
            image.draft("L" if is_gray else "RGB", input_size)
        blob = _create_blob(image, input_size, is_gray)
        return int(thread_state.request.infer([blob], share_outputs=True)[0].argmax())

    executor = ThreadPoolExecutor(CORE_COUNT)
    type_name = compiled_model.get_property("INFERENCE_PRECISION_HINT").get_type_name()
    precision = type_name.replace("f32", "fp32")
    return LoadedPeer(precision, lambda sources: list(executor.map(classify_image, sources)))


# The keys are the values of PEER on the command line.
PEERS = {
    "plain": Peer("plain cv2.dnn loop", load_plain_loop),
    "onnxruntime": Peer("Pillow + ONNX Runtime", load_onnxruntime),
    "pytorch": Peer("PyTorch + DataLoader", load_pytorch),
    "tuned": Peer("hand-tuned OpenVINO", load_tuned_openvino),
}


def main() -> None:
    peer_key, model_path, *paths = sys.argv[1:]
    for class_index in PEERS[peer_key].load(model_path).classify_images(paths):
        print(class_index)


if __name__ == "__main__":
    main()
