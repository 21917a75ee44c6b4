"""Load `dnnpipe serve` at twice its capacity, with bad inputs, dropped connections and model swaps.

Every accepted request is checked against the model that its response names.
"""

import argparse
import asyncio
import hashlib
import json
import random
import tempfile
import time
from collections import Counter
from itertools import cycle
from pathlib import Path

import psutil
from common import DNNPIPE_COMMAND, print_header, print_row
from http_load import HOST, format_request, measure_load, send_request, start_server

import dnnpipe

PORT = 8100
OVERLOAD_FACTOR = 2
PHOTO_COUNT = 64
BAD_FRACTION = 0.1
DROPPED_FRACTION = 0.05
SWAP_INTERVAL_SECONDS = 10
REPORT_COUNT = 10
SCORE_TOLERANCE = 1e-4


class Soak:
    def __init__(self, models: list[Path], images: list[bytes]):
        self.images = images
        self.outcomes = Counter()
        self.generator = random.Random(0)
        self.expected = {
            hashlib.sha256(model.read_bytes()).hexdigest(): list(
                dnnpipe.Classifier(model).classify_many(images)
            )
            for model in models
        }

    async def run_client(self) -> None:
        index = self.generator.randrange(len(self.images))
        image = self.images[index]
        draw = self.generator.random()
        try:
            if draw < DROPPED_FRACTION:
                _, writer = await asyncio.open_connection(HOST, PORT)
                writer.write(format_request(image)[: self.generator.choice([20, 2000, None])])
                await asyncio.sleep(self.generator.random())
                writer.transport.abort()
                outcome = "dropped"
            elif draw < DROPPED_FRACTION + BAD_FRACTION:
                body = self.generator.choice([b"", b"text", image[: len(image) // 2]])
                status = (await send_request(PORT, format_request(body))).status
                outcome = "bad input" if status in (400, 415, 503) else "wrong"
            else:
                outcome = self.check_response(
                    index, await send_request(PORT, format_request(image))
                )
        except (OSError, EOFError):
            outcome = "wrong"
        self.outcomes[outcome] += 1

    def check_response(self, index: int, response) -> str:
        if response.status != 200:
            return "503" if response.status == 503 else "wrong"
        expected = self.expected[response.headers["x-model-sha256"]][index]
        row = json.loads(response.body)
        is_close = abs(row["score"] - expected.score) < SCORE_TOLERANCE
        return "correct" if is_close and row["label"] == expected.label else "wrong"

    async def generate_load(self, rate: float, seconds: float) -> None:
        """An open loop: requests arrive on schedule, whether or not earlier ones are answered."""
        start = time.monotonic()
        async with asyncio.TaskGroup() as group:
            for index in range(int(rate * seconds)):
                await asyncio.sleep(max(start + index / rate - time.monotonic(), 0))
                group.create_task(self.run_client())


async def swap_models(path: Path, models: list[Path]) -> None:
    contents = [model.read_bytes() for model in models]
    for content in cycle([*contents[::-1], contents[0][:-99999]]):
        await asyncio.sleep(SWAP_INTERVAL_SECONDS)
        path.write_bytes(content)


async def run_soak(soak: Soak, path: Path, options: argparse.Namespace, pid: int) -> None:
    capacity = await measure_load(PORT, list(map(format_request, soak.images)), 16, 5)
    rate = OVERLOAD_FACTOR * capacity.requests_per_second
    print(f"sending {rate:.0f} requests a second")
    swapper = asyncio.create_task(swap_models(path, options.models))
    load = asyncio.create_task(soak.generate_load(rate, options.minutes * 60))
    columns = ("correct", "wrong", "503", "bad input", "dropped")
    print_header("Minute", "Median RSS, MB", "Max RSS, MB", *columns)
    for number in range(1, REPORT_COUNT + 1):
        samples = []
        for _ in range(60):
            await asyncio.sleep(options.minutes / REPORT_COUNT)
            samples.append(psutil.Process(pid).memory_info().rss // 10**6)
        if number == REPORT_COUNT:
            await load
        counts = (soak.outcomes[column] for column in columns)
        minute = f"{number * options.minutes / REPORT_COUNT:g}"
        print_row(minute, sorted(samples)[30], max(samples), *counts)
    swapper.cancel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("photos", type=Path)
    parser.add_argument("models", type=Path, nargs=2)
    parser.add_argument("--minutes", type=float, default=10)
    options = parser.parse_args()

    images = [path.read_bytes() for path in sorted(options.photos.rglob("*.jpg"))[:PHOTO_COUNT]]
    soak = Soak(options.models, images)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        path.write_bytes(options.models[0].read_bytes())
        command = [*DNNPIPE_COMMAND, "serve", path, "--port", PORT]
        command += ["--collect", Path(directory, "collected")]
        with start_server(command, PORT, format_request(images[0])) as process:
            asyncio.run(run_soak(soak, path, options, process.pid))


if __name__ == "__main__":
    main()
