"""The record of an input that could not be read."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Failure:
    """An input that could not be read.

    Attributes:
        source: Its name, as a `Prediction` would have it.
        error: The cause.
    """

    source: str
    error: str
