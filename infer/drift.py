"""Noticing that a stream of images has drifted away from the training data."""

from collections import deque
from contextlib import closing

from dnnpipe.infer.postprocess import PredictOptions
from dnnpipe.infer.prediction import Prediction
from dnnpipe.infer.predictor import PredictionStream
from dnnpipe.models.metadata import OOD_REJECTION_RATE, BaseMetadata
from dnnpipe.utils.logging import logger

_WINDOW_SIZE = 50
# Even where the true rate is 5%, fewer than one window in ten million has this many rejections.
_MIN_REJECTED_COUNT = 15


class DriftMonitor:
    """Logs one warning, at the first window of predictions with far too many rejections.

    Attributes:
        is_enabled: False where no rate is expected: at another threshold than the fitted one, and
            for tiles, many of which show only background.
    """

    def __init__(self, metadata: BaseMetadata, options: PredictOptions):
        has_tiles = options.regions is not None and options.regions.tile_size is not None
        has_fitted_threshold = metadata.ood_threshold is not None and options.ood_threshold is None
        self.is_enabled = has_fitted_threshold and not has_tiles
        self._window: deque[bool] = deque(maxlen=_WINDOW_SIZE)
        self._has_warned = False
        self._rejected_count = 0

    def monitor_stream(self, results: PredictionStream) -> PredictionStream:
        """`results`, each of which is added as it passes."""
        return self._record_predictions(results) if self.is_enabled else results

    def add(self, *, is_rejected: bool) -> None:
        if len(self._window) == _WINDOW_SIZE:
            self._rejected_count -= self._window[0]
        self._window.append(is_rejected)
        self._rejected_count += is_rejected
        if self._rejected_count < _MIN_REJECTED_COUNT or len(self._window) < _WINDOW_SIZE:
            return
        if self.is_enabled and not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"the input has drifted from the training data: {self._rejected_count} of the "
                f"last {_WINDOW_SIZE} images are unknown, where {OOD_REJECTION_RATE:.0%} is "
                f"expected. Check the camera and the lighting, or train on images like these"
            )

    def _record_predictions(self, results: PredictionStream) -> PredictionStream:
        with closing(results):
            for result in results:
                if isinstance(result, Prediction):
                    self.add(is_rejected=result.ood)
                yield result
