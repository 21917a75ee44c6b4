"""Where a network runs."""

from typing import NamedTuple


class Runtime(NamedTuple):
    """Where a network runs.

    Attributes:
        backend: The backend's name, such as "opencv".
        target: The device, such as "cpu".
        precision: What it computes in: "fp32", "tf32", "fp16", "bf16" or "int8".
        library: The library that runs it, with its version.
    """

    backend: str
    target: str
    precision: str
    library: str

    def __str__(self) -> str:
        return f"{self.backend}/{self.target} in {self.precision} ({self.library})"
