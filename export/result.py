"""The result of `export_model`. `reporting.export` renders it."""

from dataclasses import dataclass
from pathlib import Path

from dnnpipe.export.accuracy import AccuracyDrop
from dnnpipe.models.metadata import ModelMetadata

# A smaller gain than this is within the noise of so short a timing.
MIN_SIGNIFICANT_SPEEDUP = 1.15


@dataclass(frozen=True)
class Throughput:
    """The speed of the network alone, without decoding, on this machine's CPU.

    Attributes:
        backend: The backend that was timed.
        images_per_second: The exported file's throughput.
        fp32_images_per_second: The FP32 file's throughput.
        fp32_compute_precision: What the backend computed the FP32 file in. OpenVINO may use BF16.
    """

    backend: str
    images_per_second: float
    fp32_images_per_second: float
    fp32_compute_precision: str


@dataclass(frozen=True)
class ExportResult:
    """A model file that `export_model` has validated and written.

    Attributes:
        path: The model file.
        labels_path: The side file with one label on each line.
        resize_path: The side file with the resize configuration.
        thresholds_path: The side file with a multi-label model's thresholds, or None.
        metadata: The labels, input and precision that the model file holds.
        reference_name: The library that `cv2.dnn` was compared with, such as "PyTorch".
        real_pictures: The number of real images in that comparison, besides the synthetic ones.
        error: The FP32 graph's largest difference from the reference, as a fraction of an
            output's range.
        matching_label_count: For a source that is INT8 already, how many of the real images get
            the reference's label. Otherwise None.
        size: The model file's size in bytes.
        fp32_size: The FP32 file's size in bytes, or None unless this export quantized it.
        speeds: The throughput on each backend that was timed.
        drop: The accuracy lost to quantization. It is None for an FP32 file, and for an FP16 file
            that had no images to be measured on.
        max_drop: The accuracy loss that was allowed, in percentage points.
    """

    path: Path
    labels_path: Path
    resize_path: Path
    thresholds_path: Path | None
    metadata: ModelMetadata
    reference_name: str
    real_pictures: int
    error: float
    matching_label_count: int | None
    size: int
    fp32_size: int | None
    speeds: list[Throughput]
    drop: AccuracyDrop | None
    max_drop: float
