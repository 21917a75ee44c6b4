"""`Classifier`, the public class for inference."""

import gc
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from dnnpipe.api.model_loading import open_model
from dnnpipe.data.image.decode import ImageArray, ImageSource, decode_image
from dnnpipe.data.image.objects import (
    ChannelOrder,
    ImageLike,
    convert_image,
    is_tensor,
    validate_channel_order,
)
from dnnpipe.errors import BackendError, InvalidArgumentError, PictureError
from dnnpipe.infer.backends.targets import DEFAULT_TARGET, BackendName
from dnnpipe.infer.drift import DriftMonitor
from dnnpipe.infer.heatmap import upsample_activation_map
from dnnpipe.infer.loader import Precision, SessionOptions, load_session
from dnnpipe.infer.object_sources import convert_image_stack, convert_sources, needs_conversion
from dnnpipe.infer.postprocess import Explain, OodThreshold, PredictOptions
from dnnpipe.infer.prediction import Prediction
from dnnpipe.infer.predictor import PredictionStream, Predictor, preprocess_image
from dnnpipe.infer.regions import DEFAULT_OVERLAP, RoiArgument, TileArgument, parse_region_layout
from dnnpipe.infer.session import InferenceSession, SessionOwner
from dnnpipe.infer.sources import (
    NamedImage,
    Sources,
    is_single_image_file,
    validate_image_stack,
)
from dnnpipe.models.outputs import FEATURES, FloatArray
from dnnpipe.models.runtime import Runtime
from dnnpipe.utils.arguments import parse_path, validate_positive_integer
from dnnpipe.utils.files import PathLike

# For a smaller external file, a garbage collection costs more time than its memory is worth.
_MIN_BYTES_TO_COLLECT = 32 * 2**20


class Classifier(SessionOwner):
    """An ONNX classifier, loaded on one backend and checked to run correctly there.

    Threads may share it, and it can be pickled.

    Args:
        model: A model file that dnnpipe exported, or an external ONNX classifier.
        backend: "opencv" (the default), "openvino", "cuda", "vkcom", or "auto" for the fastest.
        target: The device, such as "cpu", "gpu" or "ncs2_vpu". `list_backends` shows them all.
        precision: "fp32" keeps OpenVINO from choosing BF16, and CUDA from choosing TF32.
        threads: The maximum number of CPU cores to use. The default is all of them.
        **preprocessing: For an external file: `mean`, `std`, `scale`, `width`, `height`, `rgb`,
            `crop`, `labels` and `head`.

    Attributes:
        labels: The class names, in the order of the model's outputs.
        metadata: The labels, preprocessing and self-check that the model file carries.

    Raises:
        InvalidArgumentError: An argument is invalid.
        ModelFileError: The file is missing, damaged or from a later release.
        BackendError: The backend is unavailable, or fails the model's self-check.
    """

    def __init__(
        self,
        model: PathLike,
        backend: BackendName = None,
        target: BackendName = None,
        *,
        precision: Precision = "auto",
        threads: int | None = None,
        **preprocessing: Any,
    ):
        self._options = SessionOptions(backend, target, precision, threads)
        candidates = self._options.candidates
        self._model, external_graph = open_model(
            parse_path(model, "model"), candidates[0], preprocessing
        )
        self.metadata = self._model.metadata
        self.labels = self.metadata.labels
        self._drift_monitor = DriftMonitor(self.metadata, PredictOptions())
        try:
            runtime = self._session.runtime
        except BackendError:
            if external_graph and candidates == [DEFAULT_TARGET]:
                external_graph.validate([])  # Its error names the layer at fault.
            raise
        if external_graph and len(self._model.data) > _MIN_BYTES_TO_COLLECT:
            # An onnx-ir graph has reference cycles, and holds a copy of the weights.
            del external_graph
            gc.collect()
        # A pickled copy stays on the backend that was chosen.
        self._options = replace(self._options, backend=runtime.backend, target=runtime.target)

    def __getstate__(self) -> dict[str, object]:
        """A copy has the model's bytes, and loads them at its first use.

        An error while unpickling would kill a `multiprocessing` worker, and hang its pool.
        """
        return {k: v for k, v in vars(self).items() if k not in ("_session", "_explain")}

    def __repr__(self) -> str:
        return f"<Classifier {self._model.name!r}, of {len(self.labels)} classes>"

    @property
    def runtime(self) -> Runtime:
        """The backend, target, precision and library in use."""
        return self._session.runtime

    @property
    def backend(self) -> str:
        """The name of the backend in use."""
        return self.runtime.backend

    @property
    def target(self) -> str:
        """The name of the target in use."""
        return self.runtime.target

    @property
    def precision(self) -> str:
        """What the backend computes in, such as "fp32" or "bf16"."""
        return self.runtime.precision

    def classify(
        self,
        source: ImageLike,
        top_k: int = 1,
        *,
        min_score: float = 0,
        ood_threshold: OodThreshold = None,
        color: ChannelOrder | None = None,
    ) -> Prediction:
        """Classify one image, with the lowest latency.

        Args:
            source: A path, bytes, a file object, a PIL image, a uint8 array or a tensor.
            top_k: The number of classes in `Prediction.top`.
            min_score: The confidence threshold, below which the label is "unsure".
            ood_threshold: The out-of-distribution score above which the label is "unknown", or
                "off". The default is the model's own, which is 1.
            color: The channel order of an array, which is "bgr" by default, or of a tensor, which
                is "rgb" by default.

        Returns:
            The prediction.

        Raises:
            PictureError: The image cannot be read.
        """
        if isinstance(source, (list, tuple)):
            raise PictureError("expected one image, got several; use classify_many")
        options = PredictOptions(top_k, min_score, ood_threshold=ood_threshold)
        predictor = Predictor(self._session, options)
        with self._options.limit_threads():
            prediction = predictor.predict_image(self._convert_image(source, color))
        if ood_threshold is None:
            self._drift_monitor.add(is_rejected=prediction.ood)
        return prediction

    def classify_regions(
        self,
        source: ImageLike,
        top_k: int = 1,
        *,
        roi: RoiArgument = None,
        tile: TileArgument = None,
        overlap: float = DEFAULT_OVERLAP,
        min_score: float = 0,
        ood_threshold: OodThreshold = None,
        color: ChannelOrder | None = None,
    ) -> list[Prediction]:
        """Classify parts of one image, each cropped at full resolution, in batches.

        Args:
            source: A path, bytes, a file object, a PIL image, a uint8 array or a tensor.
            top_k: The number of classes in `Prediction.top`.
            roi: A region of interest, `(x, y, width, height)` in pixels, or a list of them.
            tile: The size of the tiles into which the image, or each `roi`, is divided: N or
                `(width, height)`.
            overlap: The minimum fraction of a tile's side that it shares with its neighbor.
            min_score: The confidence threshold, below which the label is "unsure".
            ood_threshold: The out-of-distribution score above which the label is "unknown", or
                "off". The default is the model's own, which is 1.
            color: The channel order of an array, which is "bgr" by default, or of a tensor, which
                is "rgb" by default.

        Returns:
            A prediction for each region, in the order of `roi`. Tiles are in row-major order.

        Raises:
            InvalidArgumentError: Neither `roi` nor `tile` is given, or one is invalid.
            PictureError: The image cannot be read, or a `roi` extends beyond it.
        """
        regions = parse_region_layout(roi, tile, overlap)
        if regions is None:
            raise InvalidArgumentError("roi", "expected `roi` or `tile`, got neither")
        options = PredictOptions(top_k, min_score, ood_threshold=ood_threshold, regions=regions)
        source = self._convert_image(source, color)
        with self._options.limit_threads():
            predictions = Predictor(self._session, options).predict_image_regions(source)
        if ood_threshold is None and tile is None:
            for prediction in predictions:
                self._drift_monitor.add(is_rejected=prediction.ood)
        return predictions

    def classify_many(
        self,
        sources: Sources | ImageLike,
        top_k: int = 1,
        *,
        min_score: float = 0,
        ood_threshold: OodThreshold = None,
        color: ChannelOrder | None = None,
        roi: RoiArgument = None,
        tile: TileArgument = None,
        overlap: float = DEFAULT_OVERLAP,
        features: bool = False,
        every: int = 1,
        sort_into: PathLike | None = None,
        save: PathLike | None = None,
        explain: PathLike | None = None,
        show: bool = False,
        force: bool = False,
    ) -> PredictionStream:
        """Classify many images lazily and in order, in batches on every core.

        Files are written as the results are taken from the generator.

        Args:
            sources: Anything that `classify` takes, directories, globs, videos, stream URLs and
                camera indices, or one of them.
            top_k: The number of classes in `Prediction.top`.
            min_score: The confidence threshold, below which the label is "unsure".
            ood_threshold: The out-of-distribution score above which the label is "unknown", or
                "off". The default is the model's own, which is 1.
            roi: A region of interest, `(x, y, width, height)` in pixels, or a list of them.
            tile: The size of the tiles into which the image, or each `roi`, is divided: N or
                `(width, height)`.
            overlap: The minimum fraction of a tile's side that it shares with its neighbor.
            features: Add each image's embedding to its prediction.
            every: Classify every Nth frame of a video.
            sort_into: A directory in which each image is copied under its label.
            save: A directory, or for one input a file, for the images with their labels drawn.
            explain: A directory or file, as for `save`, for the images with heat maps of what
                drove each label.
            show: Show each image in a window.
            force: Replace the file that `save` or `explain` names.
            color: The channel order of an array, which is "bgr" by default, or of a tensor, which
                is "rgb" by default.

        Returns:
            A generator of one `Prediction` for each image, frame or region, and one `Failure`
            for each input that cannot be read.

        Raises:
            InvalidArgumentError: An argument is invalid, or an output would replace an input.
            OutputError: An output exists, or cannot be written.
        """
        validate_positive_integer(every, "every")
        validate_channel_order(color)
        items = convert_sources(sources, color, self.metadata.input.bit_depth)
        options = PredictOptions(
            top_k,
            min_score,
            features,
            self._explain if explain else None,
            ood_threshold,
            parse_region_layout(roi, tile, overlap),
        )
        predictor = Predictor(self._session, options)
        drift_monitor = DriftMonitor(self.metadata, options)
        if not (sort_into or save or explain or show):
            # OpenVINO would first have to compile the model for that mode.
            latency_mode = self.backend == "opencv" and is_single_image_file(sources)
            return drift_monitor.monitor_stream(
                predictor.predict_sources(items, every, latency_mode=latency_mode)
            )

        # Imported here, so that a plain `classify` starts sooner.
        from dnnpipe.infer.sinks.factory import create_sinks
        from dnnpipe.infer.sinks.stream import predict_into_sinks

        sinks = create_sinks(
            sources,
            self.labels,
            every=every,
            sort_into=sort_into,
            save=save,
            explain=explain,
            show=show,
            force=force,
        )
        return drift_monitor.monitor_stream(predict_into_sinks(predictor, items, every, sinks))

    def probabilities(
        self, pictures: ImageArray | Sequence[ImageLike], *, color: ChannelOrder | None = None
    ) -> FloatArray:
        """Compute the scores of many images, as one array.

        For uint8 arrays of the model's input size, this is many times faster than `classify_many`.

        Args:
            pictures: A list of what `classify` takes, an N x H x W x C array, or an
                N x C x H x W tensor.
            color: The channel order of an array, which is "bgr" by default, or of a tensor, which
                is "rgb" by default.

        Returns:
            A row for each image, and a column for each of `labels`.

        Raises:
            PictureError: An image cannot be read.
        """
        validate_channel_order(color)
        if isinstance(pictures, np.ndarray):
            validate_image_stack(pictures, "pictures")
            pictures = convert_image_stack(pictures, color)
        elif is_tensor(pictures) and np.ndim(pictures) == 4:
            pictures = [self._convert_image(image, color) for image in pictures]
        elif isinstance(pictures, (str, bytes)) or not isinstance(pictures, Sequence):
            raise InvalidArgumentError(
                "pictures", f"expected a list or an array, got {type(pictures).__name__}"
            )
        elif needs_conversion(pictures, color):
            pictures = [self._convert_image(image, color) for image in pictures]
        return Predictor(self._session).predict_probabilities(pictures)

    def features(self, source: ImageLike, *, color: ChannelOrder | None = None) -> FloatArray:
        """Compute an image's embedding. Similar images have similar embeddings.

        Args:
            source: A path, bytes, a file object, a PIL image, a uint8 array or a tensor.
            color: The channel order of an array, which is "bgr" by default, or of a tensor, which
                is "rgb" by default.

        Returns:
            The vector that the classifier layer takes.

        Raises:
            PictureError: The image cannot be read.
        """
        with self._options.limit_threads():
            batch = preprocess_image(self.metadata.input, self._convert_image(source, color))
            output = self._session.run(batch, [FEATURES], latency_mode=True)
        embedding: FloatArray = output.tensors[FEATURES][0]
        return embedding

    def explain(
        self, source: ImageLike, *, color: ChannelOrder | None = None
    ) -> tuple[Prediction, FloatArray]:
        """Classify one image, and compute a class activation map for its likeliest label.

        Args:
            source: A path, bytes, a file object, a PIL image, a uint8 array or a tensor.
            color: The channel order of an array, which is "bgr" by default, or of a tensor, which
                is "rgb" by default.

        Returns:
            The prediction, and a heat map of the image's height x width, from 0 to 1.

        Raises:
            PictureError: The image cannot be read.
            ModelFileError: The network has no feature map.
        """
        predictor = Predictor(self._session, PredictOptions(explain=self._explain))
        source = self._convert_image(source, color)
        with self._options.limit_threads():
            prediction = predictor.predict_image(source)
        assert prediction.activation_maps is not None
        # Only the size is needed, so it is decoded at the largest reduction.
        image = decode_image(source, lambda width, height: math.inf, self.metadata.input.bit_depth)
        window = self.metadata.input.get_visible_window(image.width, image.height)
        activation_map = prediction.activation_maps[0]
        return prediction, upsample_activation_map(
            activation_map, window, image.width, image.height
        )

    def _convert_image(self, source: ImageLike, color: ChannelOrder | None) -> ImageSource:
        validate_channel_order(color)
        return convert_image(source, color, self.metadata.input.bit_depth)

    @cached_property
    def _session(self) -> InferenceSession:
        return load_session(self._model, self._options)

    @cached_property
    def _explain(self) -> Explain:
        from dnnpipe.infer.cam import Explainer  # It imports onnx.

        explain = Explainer(self._model).compute_activation_maps
        # A model that cannot be explained raises here, before the first result.
        batch = self._session.backend.create_blank_batch(1)
        predictor = Predictor(self._session, PredictOptions(explain=explain))
        predictor.predict_batch([NamedImage("", batch[0])], batch)
        return explain
