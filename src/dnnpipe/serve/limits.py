"""What the server accepts from its clients. docs/serve.md lists the same limits."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int = 32 * 2**20
    max_buffered_bytes: int = 256 * 2**20
    """Of all request bodies that are in memory."""
    max_json_bytes: int = 8 * 2**20
    """Parsed JSON takes up to 16 times the memory of its text."""
    max_header_bytes: int = 64 * 2**10
    max_pixels: int = 64_000_000
    """Of one image, and of all images that are being decoded."""
    max_regions: int = 1024
    max_batch_size: int = 128
    max_queue_length: int = 256
    max_connections: int = 512
    idle_timeout_seconds: float = 10
    """For a request's headers, for each part of its body, and for reading the response."""
    body_timeout_seconds: float = 60
    drain_timeout_seconds: int = 30
