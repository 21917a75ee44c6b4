"""The result of `classify_on_ray`. Importing it needs no extra."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class RayResult:
    """What one call of `classify_on_ray` did.

    Attributes:
        path: The directory of Parquet files.
        classified: The number of images that this call classified.
        skipped: The number that an earlier call had classified.
        failed: The number that could not be read. `failed.parquet` lists them.
    """

    path: Path
    classified: int
    skipped: int
    failed: int
