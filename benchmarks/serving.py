"""Compare `dnnpipe serve` with in-process inference, and with LitServe, BentoML and FastAPI.

Run it in a network namespace that has only loopback. serving_peers.py lists the peers' packages.
"""

import argparse
import asyncio
import statistics
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import cv2
from common import DNNPIPE_COMMAND, measure_seconds, print_header, print_row, repeat_to_length
from http_load import format_form_request, measure_load, start_server

import dnnpipe

PEERS = ("fastapi", "litserve", "bentoml")
PEER_SCRIPT = Path(__file__).with_name("serving_peers.py")
FIRST_PORT = 8100
CLIENT_COUNT = 16
PHOTO_COUNT = 32
LARGE_PHOTO_COUNT = 4
WARMUP_SECONDS = 1


def create_large_photo(paths: Sequence[Path]) -> bytes:
    """A mosaic, which has the detail and the file size of a 12-megapixel photo."""
    tiles = [cv2.resize(cv2.imread(path), (500, 500)) for path in repeat_to_length(paths, 48)]
    rows = [cv2.hconcat(tiles[start : start + 8]) for start in range(0, 48, 8)]
    return cv2.imencode(".jpg", cv2.vconcat(rows), [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes()


def print_in_process_row(model: Path, backend: str, name: str, images: Sequence[bytes]) -> None:
    classifier = dnnpipe.Classifier(model, backend)
    stream = repeat_to_length(images, 400 if len(images) == PHOTO_COUNT else 80)
    rounds = [measure_seconds(lambda: list(classifier.classify_many(stream))) for _ in range(3)]
    latencies = [measure_seconds(partial(classifier.classify, image)) for image in stream[:100]]
    rate = len(stream) / statistics.mean(rounds[1:])
    latency = f"{statistics.median(latencies) * 1000:.1f}"
    print_row(name, f"in process, {backend}", f"{rate:.1f}", "", "", latency)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("photos", type=Path, help="a directory with 500 px JPEG files")
    parser.add_argument("--peer-python", type=Path, help="the Python that has the peers")
    parser.add_argument("--backends", nargs="+", default=["opencv", "openvino"])
    parser.add_argument("--seconds", type=float, default=10)
    options = parser.parse_args()

    paths = sorted(options.photos.rglob("*.jpg"))[:PHOTO_COUNT]
    images_by_name = {
        "500 px": [path.read_bytes() for path in paths],
        "12 MP": [create_large_photo(paths[index:]) for index in range(LARGE_PHOTO_COUNT)],
    }
    commands = {
        backend: [*DNNPIPE_COMMAND, "serve", options.model, "--backend", backend, "--port"]
        for backend in options.backends
    }
    if options.peer_python:
        commands |= dict.fromkeys(PEERS, (options.peer_python, PEER_SCRIPT))

    print_header("Photos", "Server", "Requests/s", "p99, ms", "Generator's CPU", "One client, ms")
    for port, (server, command) in enumerate(commands.items(), FIRST_PORT):
        first_request = format_form_request(paths[0].read_bytes())
        model = str(options.model.resolve())
        with start_server([*command, port], port, first_request, PEER=server, MODEL=model):
            for name, images in images_by_name.items():
                if server in options.backends:
                    print_in_process_row(options.model, server, name, images)
                run_load = partial(measure_load, port, list(map(format_form_request, images)))
                asyncio.run(run_load(2, WARMUP_SECONDS))
                load = asyncio.run(run_load(CLIENT_COUNT, options.seconds))
                single = asyncio.run(run_load(1, options.seconds / 4))
                print_row(
                    name,
                    server if server in PEERS else f"dnnpipe serve, {server}",
                    f"{load.requests_per_second:.1f}",
                    f"{load.p99_ms:.0f}",
                    f"{load.generator_cpu_fraction:.1%}",
                    f"{single.median_ms:.1f}",
                )


if __name__ == "__main__":
    main()
