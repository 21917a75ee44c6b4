"""The servers that `dnnpipe serve` is compared with, each as its own docs teach it.

Usage: PEER=NAME MODEL=FILE serving_peers.py PORT. Each takes a form at POST /classify, decodes
it with Pillow, and runs dnnpipe's own model file in ONNX Runtime. They run in an environment with
bentoml, fastapi, litserve, onnxruntime, pillow, python-multipart and uvicorn[standard].
"""

import io
import os
import sys
from pathlib import Path

import numpy as np
from PIL import Image

os.environ.update(ORT_DISABLE_TELEMETRY="1", BENTOML_DO_NOT_TRACK="True")


class Network:
    def __init__(self):
        from onnxruntime import InferenceSession

        self.session = InferenceSession(os.environ["MODEL"], providers=["CPUExecutionProvider"])
        self.size = self.session.get_inputs()[0].shape[:1:-1]

    def classify(self, image: Image.Image) -> dict:
        pixels = np.asarray(image.convert("RGB").resize(self.size, Image.BILINEAR))
        blob = pixels.transpose(2, 0, 1)[None, ::-1].astype(np.float32, order="C")
        scores, ood_score = self.session.run(["probabilities", "ood_score"], {"image": blob})
        return {"index": int(scores.argmax()), "ood_score": ood_score.item()}


def run_fastapi(port: int) -> None:
    import uvicorn
    from fastapi import FastAPI, UploadFile

    app = FastAPI()
    network = Network()

    @app.post("/classify")
    def classify(image: UploadFile):  # Not async, so FastAPI runs it on a thread.
        return network.classify(Image.open(io.BytesIO(image.file.read())))

    uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning")


if os.environ.get("PEER") == "litserve":  # Its workers import the class from this module.
    import litserve

    class LitClassifier(litserve.LitAPI):
        def setup(self, device):
            self.network = Network()

        def decode_request(self, request):
            return Image.open(request["image"].file)

        def predict(self, image):
            return self.network.classify(image)


def run_litserve(port: int) -> None:
    server = litserve.LitServer(LitClassifier(api_path="/classify"), accelerator="cpu")
    server.run("127.0.0.1", port, log_level="warning", generate_client_file=False)


if os.environ.get("PEER") == "bentoml":  # Likewise.
    import bentoml

    @bentoml.service(logging={"access": {"enabled": False}})
    class BentoClassifier:
        def __init__(self):
            self.network = Network()

        @bentoml.api
        def classify(self, image: Image.Image) -> dict:
            return self.network.classify(image)


def run_bentoml(port: int) -> None:
    os.chdir(Path(__file__).parent)
    command = [sys.executable, "-m", "bentoml", "serve", "serving_peers:BentoClassifier"]
    os.execv(sys.executable, [*command, "--host", "127.0.0.1", "--port", str(port)])


if __name__ == "__main__":
    {"bentoml": run_bentoml, "fastapi": run_fastapi, "litserve": run_litserve}[os.environ["PEER"]](
        int(sys.argv[1])
    )
