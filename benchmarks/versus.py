"""Compare dnnpipe with its peers in interleaved rounds, and write peers.md and peers.png."""

import argparse
import compileall
import logging
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import peers
import plain_loop
from common import DNNPIPE_COMMAND, measure_seconds, repeat_to_length
from versus_page import (
    ARRAY_LIST_PIPELINE,
    ARRAY_STACK_PIPELINE,
    BASELINE_PIPELINE,
    Row,
    write_page,
)

import dnnpipe
from dnnpipe.data.dataset import open_dataset
from dnnpipe.infer.throughput import measure_throughput
from dnnpipe.models.model_file import read_model_file
from dnnpipe.models.output_removal import remove_outputs
from dnnpipe.models.outputs import OOD_SCORE
from dnnpipe.utils.parallel import get_core_count, map_in_order

BACKBONES = {
    "MobileNetV3": "mobilenetv3_large_100.ra_in1k",
    "ResNet-18": "resnet18.a1_in1k",
    "ResNet-50": "resnet50.a1_in1k",
    "ViT-S": "vit_small_patch16_224.augreg_in21k_ft_in1k",
}
LARGE_BACKBONES = ("ResNet-50", "ViT-S")
INT8_NETWORK = "ResNet-18 INT8"
BACKENDS = ("opencv", "openvino")
ROUND_COUNT = 3
HELP_ROUND_COUNT = 9
# The hand-tuned peer has been seen to deadlock.
COMMAND_TIMEOUT_SECONDS = 300
MIN_IMAGES_PER_TURN = 24
DIGIT_COUNT = 5000
# The array of digits holds each one this many times.
DIGIT_STACK_REPEATS = 20
FULL_HD_SIZE = (1920, 1080)
# The cases are told apart by their number of sources: a few large photos, about a hundred small
# ones, or thousands of digits.
MIN_SMALL_PHOTO_COUNT = 100
MIN_DIGIT_COUNT = 1000
# The number of images that are timed to choose the size of a turn.
TRIAL_PHOTO_COUNT = 24
TRIAL_DIGIT_COUNT = 1000
# The number of images that each core preprocesses to measure the throughput limit.
LARGE_PHOTOS_PER_CORE = 4
SMALL_PHOTOS_PER_CORE = 32
DIGITS_PER_CORE = 500
# The limit's forward passes are timed for this fraction of a turn.
NETWORK_TIMING_FRACTION = 1 / 3

# A child's peak memory starts from its parent's size, so this small process is the parent.
PEAK_MEMORY_SCRIPT = """
import resource
import subprocess
import sys

subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@dataclass(frozen=True)
class Pipeline:
    """One way to classify images with one model."""

    name: str
    precision: str
    accuracy: float
    classify_images: Callable[..., object]
    """Takes paths or arrays."""
    command: Sequence[str | Path]
    """The equivalent command line, without the image paths."""
    classifier: dnnpipe.Classifier | None = None
    """Set where `classify_images` calls its `classify_many`."""


@dataclass(frozen=True)
class Turn:
    """What one pipeline does in each round."""

    pipeline: Pipeline
    image_count: int
    run: Callable[[], object]
    measure_limit: Callable[[], float] | None = None
    """Measures the highest throughput that the pipeline could have."""


class ModelBenchmark:
    """Every pipeline, loaded with one model.

    Args:
        model_path: The model file. Its stem is the network's name.
        test_paths: Images in class directories, on which each pipeline's accuracy is measured.
        turn_seconds: The approximate duration of a turn from Python.
    """

    def __init__(self, model_path: Path, test_paths: list[str], turn_seconds: float):
        self._model_path = model_path
        self._test_paths = test_paths
        self._turn_seconds = turn_seconds
        self.classifiers = {name: dnnpipe.Classifier(model_path, name) for name in BACKENDS}
        self._metadata = self.classifiers["opencv"].metadata

        peer_keys = list(peers.PEERS)
        if self._metadata.precision == "int8":
            peer_keys.remove("pytorch")  # It runs the FP32 checkpoint, not the model file.
        pipelines = [
            *map(self._create_peer_pipeline, peer_keys),
            *map(self._create_dnnpipe_pipeline, BACKENDS),
        ]
        self._pipelines = {pipeline.name: pipeline for pipeline in pipelines}

    def create_variant(
        self, name: str, classify_images: Callable[[list], object], backend: str = "opencv"
    ) -> Pipeline:
        """A pipeline that calls a backend's classifier in another way."""
        pipeline = self._pipelines[f"dnnpipe, {backend}"]
        return replace(pipeline, name=name, classify_images=classify_images, classifier=None)

    def create_plain_loop_without_ood_score(self) -> Pipeline:
        """The plain loop ignores that score, which costs an MLP more than its own layers do."""
        model = remove_outputs(read_model_file(self._model_path), [OOD_SCORE])
        net = cv2.dnn.readNetFromONNX(np.frombuffer(model.data, np.uint8))
        side = self._metadata.input.width

        def classify_images(sources: list) -> list[int]:
            return list(plain_loop.classify_images(net, sources, side, is_gray=True))

        name = f"{BASELINE_PIPELINE}, without `ood_score` in the graph"
        return replace(
            self._pipelines[BASELINE_PIPELINE], name=name, classify_images=classify_images
        )

    def measure_python_calls(
        self, case: str, sources: list, variants: Sequence[Pipeline] = ()
    ) -> list[Row]:
        """Each pipeline gets as many of `sources`, repeated, as take it `turn_seconds`."""
        turns = []
        for pipeline in [*self._pipelines.values(), *variants]:
            image_count = self._choose_image_count(pipeline, sources)
            run = partial(pipeline.classify_images, repeat_to_length(sources, image_count))
            measure_limit = None
            if pipeline.classifier and (
                isinstance(sources[0], str) or len(sources) < MIN_DIGIT_COUNT
            ):
                measure_limit = partial(self._measure_limit, pipeline.classifier, sources)
            turns.append(Turn(pipeline, image_count, run, measure_limit))
        return self._run_rounds(case, turns, ROUND_COUNT)

    def measure_video(self, video_path: str) -> list[Row]:
        def classify_video(pipeline: Pipeline) -> None:
            sources = [video_path] if pipeline.classifier else read_frames(video_path)
            pipeline.classify_images(sources)

        frame_count = sum(1 for _ in read_frames(video_path))
        turns = [
            Turn(pipeline, frame_count, partial(classify_video, pipeline))
            for pipeline in self._pipelines.values()
        ]
        return self._run_rounds(f"a video of {frame_count} frames", turns, ROUND_COUNT)

    def measure_commands(
        self, case: str, paths: list[str], round_count: int = ROUND_COUNT
    ) -> list[Row]:
        """Time whole processes, with start-up, and measure their peak memory."""
        peak_megabytes = {}

        def run_command(pipeline: Pipeline) -> None:
            command = [sys.executable, "-S", "-c", PEAK_MEMORY_SCRIPT, *pipeline.command, *paths]
            output = subprocess.check_output(command, timeout=COMMAND_TIMEOUT_SECONDS)
            peak_megabytes[pipeline.name] = int(output) * 1024 / 1e6

        turns = [
            Turn(pipeline, len(paths), partial(run_command, pipeline))
            for pipeline in self._pipelines.values()
        ]
        rows = self._run_rounds(case, turns, round_count)
        return [row._replace(megabytes=peak_megabytes[row.pipeline]) for row in rows]

    def _create_peer_pipeline(self, peer_key: str) -> Pipeline:
        peer = peers.PEERS[peer_key]
        resize_config = self._metadata.input
        precision, classify_images = peer.load(
            str(self._model_path),
            (resize_config.width, resize_config.height),
            is_gray=resize_config.channels == 1,
        )
        program = [plain_loop.__file__] if peer_key == "plain" else [peers.__file__, peer_key]
        return Pipeline(
            name=peer.name,
            precision="int8" if self._metadata.precision == "int8" else precision,
            accuracy=self._measure_accuracy(classify_images),
            classify_images=classify_images,
            command=[sys.executable, *program, self._model_path],
        )

    def _create_dnnpipe_pipeline(self, backend: str) -> Pipeline:
        classifier = self.classifiers[backend]

        def classify_images(sources: Iterable) -> list[int]:
            return [prediction.top[0].index for prediction in classifier.classify_many(sources)]

        # This loads every engine, as a long stream would.
        measure_throughput(classifier._session, seconds=0)
        return Pipeline(
            name=f"dnnpipe, {backend}",
            precision=classifier.precision,
            accuracy=self._measure_accuracy(classify_images),
            classify_images=classify_images,
            command=[*DNNPIPE_COMMAND, "classify", "--backend", backend, self._model_path],
            classifier=classifier,
        )

    def _measure_accuracy(self, classify_images: Callable[[Iterable], list[int]]) -> float:
        labels = self._metadata.labels
        expected_indices = [labels.index(Path(path).parent.name) for path in self._test_paths]
        return float(np.mean(np.equal(classify_images(self._test_paths), expected_indices)))

    def _choose_image_count(self, pipeline: Pipeline, sources: list) -> int:
        trial_count = TRIAL_PHOTO_COUNT if len(sources) < MIN_DIGIT_COUNT else TRIAL_DIGIT_COUNT
        trial_sources = repeat_to_length(sources, trial_count)
        trial_seconds = measure_seconds(partial(pipeline.classify_images, trial_sources))
        return max(round(trial_count * self._turn_seconds / trial_seconds), MIN_IMAGES_PER_TURN)

    def _measure_limit(self, classifier: dnnpipe.Classifier, paths: list[str]) -> float:
        """The throughput if every core only decoded, resized and ran the bare forward pass."""
        preprocessing_throughput = measure_preprocessing_throughput(classifier, paths)
        network_throughput = measure_throughput(
            classifier._session, self._turn_seconds * NETWORK_TIMING_FRACTION
        )
        return 1 / (1 / preprocessing_throughput + 1 / network_throughput)

    def _run_rounds(self, case: str, turns: list[Turn], round_count: int) -> list[Row]:
        """Run each turn once a round. Print and return a row of medians for each."""
        throughputs: dict[str, list[float]] = {turn.pipeline.name: [] for turn in turns}
        efficiencies: dict[str, list[float]] = {turn.pipeline.name: [] for turn in turns}
        for _ in range(round_count):
            for turn in turns:
                throughput = turn.image_count / measure_seconds(turn.run)
                throughputs[turn.pipeline.name].append(throughput)
                if turn.measure_limit:
                    efficiencies[turn.pipeline.name].append(throughput / turn.measure_limit())

        rows = []
        for turn in turns:
            pipeline = turn.pipeline
            efficiency = None
            if turn.measure_limit:
                efficiency = statistics.median(efficiencies[pipeline.name])
            row = Row(
                network=self._model_path.stem,
                case=case,
                pipeline=pipeline.name,
                precision=pipeline.precision,
                accuracy=pipeline.accuracy,
                image_count=turn.image_count,
                throughput=statistics.median(throughputs[pipeline.name]),
                efficiency=efficiency,
            )
            print(*row, sep=" | ", flush=True)
            rows.append(row)
        return rows


def read_frames(video_path: str) -> Iterator[np.ndarray]:
    capture = cv2.VideoCapture(video_path)
    while (frame := capture.read()[1]) is not None:
        yield frame


def measure_preprocessing_throughput(classifier: dnnpipe.Classifier, paths: list[str]) -> float:
    """Images per second, when every core only decodes and resizes."""
    if len(paths) < MIN_SMALL_PHOTO_COUNT:
        images_per_core = LARGE_PHOTOS_PER_CORE
    elif len(paths) < MIN_DIGIT_COUNT:
        images_per_core = SMALL_PHOTOS_PER_CORE
    else:
        images_per_core = DIGITS_PER_CORE
    core_count = get_core_count()
    shards = [repeat_to_length(paths, images_per_core)] * core_count
    preprocess_image = classifier.metadata.input.preprocess

    def preprocess_shard(shard: list[str]) -> list[np.ndarray]:
        return list(map(preprocess_image, shard))

    seconds = measure_seconds(lambda: list(map_in_order(preprocess_shard, shards, core_count)))
    return images_per_core * core_count / seconds


def ensure_model(data: Path, network: str, work_directory: Path, **options: object) -> None:
    """Train and export a network, unless its model file exists."""
    model_path = work_directory / f"{network}.onnx"
    if not model_path.exists():
        dnnpipe.train_model(data, work_directory / network, resume=True, **options)
        dnnpipe.export_model(work_directory / network, model_path)


def write_digit_files(mnist_directory: Path, output_directory: Path) -> None:
    for index, sample in enumerate(open_dataset(mnist_directory)["test"][:DIGIT_COUNT]):
        class_directory = output_directory / sample.label
        class_directory.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(class_directory / f"{index}.png"), sample.source)


def prepare_work_directory(data: Path, work_directory: Path, backbone_names: list[str]) -> None:
    """Create the model files and the digit images that an earlier run has not left there."""
    for network in backbone_names:
        ensure_model(data / "beans", network, work_directory, model=BACKBONES[network], freeze=True)
    ensure_model(data / "mnist", "MLP", work_directory, model="mlp:784-100-10")
    int8_path = work_directory / f"{INT8_NETWORK}.onnx"
    if not int8_path.exists():
        run_directory = work_directory / "ResNet-18"
        dnnpipe.export_model(run_directory, int8_path, precision="int8", max_drop=100)
        write_digit_files(data / "mnist", work_directory / "digits")


def benchmark_photos(
    network: str, data: Path, work_directory: Path, turn_seconds: float
) -> list[Row]:
    small_photos = sorted(map(str, data.glob("beans/test/*/*.jpg")))
    large_photos = sorted(map(str, data.glob("formats/phone/*.jpg")))
    benchmark = ModelBenchmark(work_directory / f"{network}.onnx", small_photos, turn_seconds)
    classify_image = benchmark.classifiers["opencv"].classify
    single_image_calls = benchmark.create_variant(
        "dnnpipe, opencv, one a call", lambda sources: list(map(classify_image, sources))
    )

    rows = benchmark.measure_python_calls("500 px photos", small_photos, [single_image_calls])
    rows += benchmark.measure_python_calls("12 MP photos", large_photos)
    if network == "MobileNetV3":
        arrays = [cv2.resize(cv2.imread(path), FULL_HD_SIZE) for path in large_photos]
        classify_many = benchmark.classifiers["openvino"].classify_many
        generator_calls = benchmark.create_variant(
            "dnnpipe, openvino, from a generator",
            lambda sources: list(classify_many(iter(sources))),
            backend="openvino",
        )
        variants = [single_image_calls, generator_calls]
        rows += benchmark.measure_python_calls("1080p arrays", arrays, variants)
        rows += benchmark.measure_video(str(next(data.glob("formats/video/*.mp4"))))
        many_photos = repeat_to_length(small_photos, 2000)
        rows += benchmark.measure_commands("2,000 photos, command", many_photos, round_count=1)
    if network in ("MobileNetV3", "ResNet-18"):
        rows += benchmark.measure_commands("one photo, command", small_photos[:1])
        rows += benchmark.measure_commands("128 photos, command", small_photos)
    return rows


def benchmark_digits(work_directory: Path, turn_seconds: float) -> list[Row]:
    paths = sorted(map(str, work_directory.glob("digits/*/*.png")))
    benchmark = ModelBenchmark(work_directory / "MLP.onnx", paths, turn_seconds)
    arrays = [cv2.imread(path, cv2.IMREAD_GRAYSCALE) for path in paths]
    stack = np.array(arrays * DIGIT_STACK_REPEATS)
    classifier = benchmark.classifiers["opencv"]

    def classify_list(sources: list) -> np.ndarray:
        return classifier.probabilities(sources).argmax(1)

    def classify_stack(sources: list) -> list[np.ndarray]:
        """Classify as many rows of `stack` as there are `sources`, so stacking is not timed."""
        remaining_counts = range(len(sources), 0, -len(stack))
        return [classifier.probabilities(stack[:count]).argmax(1) for count in remaining_counts]

    bare_loop = benchmark.create_plain_loop_without_ood_score()
    variants = [
        bare_loop,
        benchmark.create_variant(ARRAY_LIST_PIPELINE, classify_list),
        benchmark.create_variant(ARRAY_STACK_PIPELINE, classify_stack),
    ]
    rows = benchmark.measure_python_calls("28 px files", paths, [bare_loop])
    rows += benchmark.measure_python_calls("28 px arrays", arrays, variants)
    return rows


def measure_help_seconds() -> float:
    run_help = partial(subprocess.check_output, [*DNNPIPE_COMMAND, "--help"])
    return statistics.median(measure_seconds(run_help) for _ in range(HELP_ROUND_COUNT))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with beans, mnist and formats")
    parser.add_argument("--seconds", type=float, default=1.5, help="the duration of each turn")
    parser.add_argument("--work", type=Path, default=Path("build/versus"))
    parser.add_argument("--docs", type=Path, default=Path(__file__).parent.parent / "docs")
    parser.add_argument("--large", action="store_true", help="add ResNet-50 and ViT-S")
    options = parser.parse_args()
    backbone_names = [name for name in BACKBONES if options.large or name not in LARGE_BACKBONES]
    logging.getLogger("dnnpipe").setLevel(logging.ERROR)  # The unrelated photos are all unknown.

    # An installed package has bytecode, as the peers' libraries do. A checkout may not.
    for directory, _, _ in os.walk(Path(dnnpipe.__file__).parent, followlinks=True):
        compileall.compile_dir(directory, maxlevels=0, quiet=1)
    prepare_work_directory(options.data, options.work, backbone_names)
    rows = benchmark_digits(options.work, options.seconds)
    for network in [*backbone_names, INT8_NETWORK]:
        rows += benchmark_photos(network, options.data, options.work, options.seconds)
    write_page(rows, measure_help_seconds(), options.docs)


if __name__ == "__main__":
    main()
