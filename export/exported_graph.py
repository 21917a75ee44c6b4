"""The intermediate type of every export source, and the model file that is built from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.errors import ExportError
from dnnpipe.export.ir_utils import serialize_model
from dnnpipe.export.passes.base import run_passes
from dnnpipe.export.passes.opencv_workarounds import OPENCV_WORKAROUNDS
from dnnpipe.export.targets import NO_CONSTRAINTS, TargetConstraints
from dnnpipe.export.validation import validate_in_opencv
from dnnpipe.models.metadata import INTERFACE_KEY, METADATA_KEY, BaseMetadata, create_metadata
from dnnpipe.models.model_file import ModelFile
from dnnpipe.models.outputs import NetworkOutputs
from dnnpipe.models.self_check import TOLERANCE, SelfCheck, create_synthetic_images

_SELF_CHECK_SEED = 2027
_SELF_CHECK_IMAGE_COUNT = 2

_DITHER_TRIAL_COUNT = 4
_DITHERED_PIXEL_FRACTION = 0.25
_INT8_TOLERANCE_MARGIN = 2
_MIN_INT8_TOLERANCE = 0.03
_TOLERANCE_DECIMALS = 3


class ValidatedModel(NamedTuple):
    model_file: ModelFile
    error: float
    """The largest difference between `cv2.dnn` and the reference, relative to an output's range."""


@dataclass(frozen=True)
class ExportedGraph:
    """A graph with the model file's input and outputs, before the OpenCV workarounds.

    Attributes:
        name: The source, for messages.
        metadata: The labels and the preprocessing.
        model: The graph. Passes work in place, so run them on `model.clone()`.
        compute_reference: Returns the correct outputs for a batch of preprocessed images.
        reference_name: The library that computes those, such as "PyTorch".
        constraints: Those of the device that `model` was converted for.
    """

    name: str
    metadata: BaseMetadata
    model: ir.Model
    compute_reference: Callable[[ImageArray], NetworkOutputs]
    reference_name: str
    constraints: TargetConstraints = NO_CONSTRAINTS

    def apply_constraints(self, constraints: TargetConstraints) -> "ExportedGraph":
        """Convert the graph for a device. `validate` then checks the rest of its constraints."""
        batch_size = constraints.batch_size or self.metadata.batch
        return replace(
            self,
            metadata=self.metadata.model_copy(update={"batch": batch_size}),
            model=constraints.convert_model(self.model),
            constraints=constraints,
        )

    def build_model_file(self) -> ModelFile:
        """The model file, which is not known to be correct until it passes its self-check."""
        expected = self._compute_expected_outputs(self._create_self_check_images())
        return self._serialize(self._apply_workarounds(), expected)

    def validate(self, real_images: Sequence[ImageArray] = ()) -> ValidatedModel:
        """Build the model file, and test it on the self-check's images and on `real_images`.

        Raises:
            ExportError: `cv2.dnn` disagrees with the reference, or a constraint is violated.
        """
        images = np.array([*self._create_self_check_images(), *real_images])
        expected = self._compute_expected_outputs(images)
        model = self._apply_workarounds()
        model_file = self._serialize(model, expected)
        self.constraints.validate_model(model, images)
        error = validate_in_opencv(model_file, images, expected, self.reference_name)
        return ValidatedModel(model_file, error)

    def _create_self_check_images(self) -> ImageArray:
        shape = self.metadata.input.shape
        return create_synthetic_images(_SELF_CHECK_SEED, shape, _SELF_CHECK_IMAGE_COUNT)

    def _compute_expected_outputs(self, images: ImageArray) -> NetworkOutputs:
        expected = self.compute_reference(images)
        if not all(np.isfinite(output).all() for output in expected.list_tensors()):
            raise ExportError(
                f"the outputs of {self.name} are not finite, even in {self.reference_name}; "
                f"train it again"
            )
        return expected

    def _apply_workarounds(self) -> ir.Model:
        return run_passes(self.model.clone(), OPENCV_WORKAROUNDS)

    def _serialize(self, model: ir.Model, expected: NetworkOutputs) -> ModelFile:
        """`expected` starts with the outputs for the self-check's images."""
        self_check_outputs = expected.select_rows(slice(_SELF_CHECK_IMAGE_COUNT))
        tolerance = None
        if self.metadata.precision == "int8":
            tolerance = self._measure_int8_tolerance(self_check_outputs)
        self_check = SelfCheck.from_outputs(_SELF_CHECK_SEED, self_check_outputs, tolerance)
        metadata = create_metadata(self.metadata, self_check)

        # Set on the protobuf, because onnx-ir would sort dnnpipe's keys in among the others.
        properties = model.metadata_props | {
            METADATA_KEY: metadata.to_json(),
            INTERFACE_KEY: metadata.compute_interface_digest(),
        }
        proto = serialize_model(model)
        onnx.helper.set_model_props(proto, properties)
        return ModelFile(self.name, metadata, proto.SerializeToString())

    def _measure_int8_tolerance(self, expected: NetworkOutputs) -> float:
        """Runtimes round differently, and INT8 layers amplify that by a factor of the file's own.

        Dithering the pixels by one level has the same effect, so it measures that factor.
        """
        images = self._create_self_check_images()
        generator = np.random.default_rng(0)
        errors = []
        for _ in range(_DITHER_TRIAL_COUNT):
            dither = generator.random(images.shape) < _DITHERED_PIXEL_FRACTION
            outputs = self.compute_reference(images + dither)
            errors.append(outputs.measure_error(expected, self.metadata.head))
        tolerance = max(_INT8_TOLERANCE_MARGIN * max(errors), _MIN_INT8_TOLERANCE)
        return round(min(tolerance, TOLERANCE["int8"]), _TOLERANCE_DECIMALS)
