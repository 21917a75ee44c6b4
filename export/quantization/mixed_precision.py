"""The mixed-precision search: INT8 graphs with more and more of the sensitive layers in float."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.export.quantization.calibration import Calibration
from dnnpipe.export.quantization.quantizer import Int8Quantizer
from dnnpipe.export.reference_runtime import compute_outputs
from dnnpipe.utils.logging import logger
from dnnpipe.utils.progress import track_progress

# Each layer's sensitivity is measured on this many pixels: 16 photos, or more of smaller images.
_SENSITIVITY_PIXELS = 16 * 224 * 224
_MIN_SENSITIVITY_IMAGE_COUNT = 4
# Each candidate should have this fraction of the previous one's squared error.
_ERROR_DECAY = 1 / 3


class QuantizationCandidate(NamedTuple):
    model: ir.Model
    float_layers: tuple[str, ...]


def generate_int8_candidates(
    model: ir.Model, calibration_images: ImageArray, on_step: Callable[[], None] = lambda: None
) -> Iterator[QuantizationCandidate]:
    """Yield the fully quantized graph, and then graphs with ever more layers in float.

    It stops at half of the layers, past which the file would hardly be INT8.

    Args:
        model: The FP32 graph.
        calibration_images: Preprocessed images that are like those the model will see.
        on_step: Called between the steps. It may raise to end the search.
    """
    quantizer = Int8Quantizer(model)
    calibration = quantizer.calibrate(calibration_images)
    layer_names = quantizer.layer_names
    yield QuantizationCandidate(quantizer.quantize(layer_names, calibration), ())

    max_float_count = len(layer_names) // 2
    if max_float_count == 0:
        return
    logger.info(f"finding which of the {len(layer_names)} layers INT8 harms most")
    sensitivities = _measure_sensitivities(quantizer, calibration, calibration_images, on_step)
    ranking = np.argsort(-sensitivities, kind="stable")
    # Element n estimates the squared error that remains with the first n of `ranking` in float.
    remaining_errors = np.append(np.cumsum(sensitivities[ranking][::-1])[::-1], 0)
    float_count = 0
    while float_count < max_float_count:
        on_step()
        target_error = remaining_errors[float_count] * _ERROR_DECAY
        sufficient_count = int(np.argmax(remaining_errors <= target_error))
        float_count = min(max(sufficient_count, float_count + 1), max_float_count)
        float_layers = tuple(layer_names[index] for index in sorted(ranking[:float_count]))
        int8_layers = set(layer_names) - set(float_layers)
        yield QuantizationCandidate(quantizer.quantize(int8_layers, calibration), float_layers)


def _measure_sensitivities(
    quantizer: Int8Quantizer,
    calibration: Calibration,
    images: ImageArray,
    on_step: Callable[[], None],
) -> NDArray[np.float64]:
    """For each layer, the variance of the error in the logits when it alone is quantized."""
    _, height, width, _ = images.shape
    images = images[: max(_SENSITIVITY_PIXELS // (height * width), _MIN_SENSITIVITY_IMAGE_COUNT)]
    float_logits = compute_outputs(quantizer.float_model, images).logits
    layer_names = quantizer.layer_names
    sensitivities = []
    for layer_name in track_progress(layer_names, len(layer_names), "trying each layer"):
        on_step()
        logits = compute_outputs(quantizer.quantize([layer_name], calibration), images).logits
        sensitivities.append((logits - float_logits).var(1).mean())
    return np.array(sensitivities, np.float64)
