"""The interface of a destination for predictions."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from dnnpipe.data.failure import Failure

if TYPE_CHECKING:
    from dnnpipe.infer.sinks.canvas import Canvas

Prepared = TypeVar("Prepared")
SinkType = TypeVar("SinkType", bound="Sink[Any]")


class Sink(ABC, Generic[Prepared]):
    """A destination for the results of a stream. It is a context manager."""

    @abstractmethod
    def prepare(self, canvas: "Canvas") -> Prepared:
        """Do the slow part, such as drawing and encoding. Worker threads call it, in any order."""

    @abstractmethod
    def write(self, prepared: Prepared) -> None:
        """Store one result. The consumer's thread calls it, in input order."""

    def write_failure(self, failure: Failure) -> None:
        """Record an input that could not be read."""

    def should_continue(self) -> bool:
        """Called once the consumer has taken a result. False ends the stream."""
        return True

    def is_own_output(self, source: str, path: str) -> bool:
        """Whether `path`, which the directory or glob `source` led to, is this sink's output."""
        return False

    def close(self) -> None:
        """Finish any open output."""

    def __enter__(self: SinkType) -> SinkType:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()
