"""The JSON document inside a model file. docs/model-file.md defines it."""

import hashlib
import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, FiniteFloat, model_validator

from dnnpipe.data.image.resize import ResizeConfig
from dnnpipe.models.outputs import OOD_SCORE, REQUIRED_OUTPUTS, Head
from dnnpipe.models.self_check import SelfCheck

FORMAT_VERSION = 3
METADATA_KEY = "dnnpipe"
INTERFACE_KEY = "dnnpipe_interface"
INPUT_NAME = "image"
# Every `ood_score` is scaled so that this fraction of held-out images lies above this threshold.
OOD_REJECTION_RATE = 0.02
OOD_THRESHOLD = 1.0
_INTERFACE_DIGEST_LENGTH = 32

FilePrecision = Literal["fp32", "fp16", "int8"]


class BaseMetadata(BaseModel, frozen=True, extra="forbid"):
    """The metadata that is known before the self-check is recorded."""

    architecture: str
    head: Head = "softmax"
    labels: Annotated[tuple[str, ...], Field(min_length=2)]
    input: ResizeConfig
    batch: Literal[1] | None = None
    """None where the batch size is dynamic."""
    precision: FilePrecision = "fp32"
    needs_fp32: bool = False
    """Any coarser rounding changes its outputs, as with the step activation."""
    split: str | None = None
    """A digest of which images it was trained and tested on; None for a pretrained model."""
    thresholds: tuple[Annotated[float, Field(gt=0, lt=1)], ...] | None = None
    """For a multi-label model: the score from which an image has each label."""
    ood_threshold: FiniteFloat | None = None
    """For a model with the output `ood_score`: the score above which an image is unknown."""

    def compute_interface_digest(self) -> str:
        """A digest of all that a program must know about the model besides its graph."""
        resize_config = self.input.model_dump(exclude_defaults=True)
        interface: list[object] = [self.labels, resize_config, self.thresholds]
        if self.ood_threshold is not None:
            interface.append(self.ood_threshold)
        document = json.dumps(interface, sort_keys=True)
        return hashlib.sha256(document.encode()).hexdigest()[:_INTERFACE_DIGEST_LENGTH]

    @property
    def checked_outputs(self) -> tuple[str, ...]:
        """The names of the outputs that the self-check covers."""
        return REQUIRED_OUTPUTS if self.ood_threshold is None else (*REQUIRED_OUTPUTS, OOD_SCORE)

    @property
    def compute_precision(self) -> str:
        """What the graph computes in. An FP16 file only stores its weights in FP16."""
        return "int8" if self.precision == "int8" else "fp32"


class ModelMetadata(BaseMetadata, frozen=True):
    """The JSON document that a model file carries. docs/model-file.md defines every key.

    Attributes:
        architecture: The network's name.
        labels: The class names, in the order of the outputs.
        input: The input size, and how an image is resized to it.
        head: "softmax" or "sigmoid".
        thresholds: For a multi-label model, the score from which an image has each label.
        ood_threshold: The out-of-distribution score above which an image is unknown. None for a
            model without that score.
        precision: "fp32", "fp16" or "int8".
        format_version: The version of the model file format.
    """

    format_version: int = 1
    self_check: SelfCheck

    def to_json(self) -> str:
        """Without the unused keys that an earlier format lacks."""
        excluded: dict[str, Any] = {
            key: True for key in ("needs_fp32", "thresholds") if not getattr(self, key)
        }
        excluded["self_check"] = {key for key, value in self.self_check if value is None}
        if self.ood_threshold is None:
            excluded["ood_threshold"] = True
        return self.model_dump_json(exclude=excluded)

    @model_validator(mode="after")
    def _validate_label_count(self) -> "ModelMetadata":
        output_count = len(self.self_check.logits[0])
        if output_count != len(self.labels):
            raise ValueError(f"it has {len(self.labels)} labels for {output_count} outputs")
        if self.thresholds is not None and len(self.thresholds) != len(self.labels):
            raise ValueError(f"it has {len(self.thresholds)} thresholds for its labels")
        if (self.ood_threshold is None) != (self.self_check.ood_scores is None):
            raise ValueError("it has only one of ood_threshold and the self-check's ood_scores")
        return self


def create_metadata(base: BaseMetadata, self_check: SelfCheck) -> ModelMetadata:
    """In the oldest format that can hold it, so that older releases read what they can."""
    format_version = 1
    if self_check.tolerance or base.thresholds or base.input.filter == "linear":
        format_version = 2
    if base.input.bit_depth or base.input.filter == "halving" or base.ood_threshold is not None:
        format_version = 3
    return ModelMetadata(**dict(base), format_version=format_version, self_check=self_check)
