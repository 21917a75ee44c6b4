"""Detecting image and video files, by their signatures and their suffixes."""

import os
import re
from pathlib import Path

HEADER_BYTES = 512

# Strict enough that no line of text matches one: a list of paths may start with "BMW".
_IMAGE_PATTERNS = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG",
    "WebP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "BMP": rb"BM.{12}[\x0c\x10\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "PNM": rb"P[1-6]\s+(#[^\n]*\s+)*[0-9]+\s+[#0-9]",
    "AVIF": rb"....ftyp(avi[fs]|m[is]f1(....){1,8}?avi[fs])",
    "HEIC": rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)",
}
_IMAGE_SIGNATURE = re.compile(
    b"|".join(
        b"(?P<%s>%s)" % (name.encode(), pattern) for name, pattern in _IMAGE_PATTERNS.items()
    ),
    re.DOTALL,
)
# Containers only. FFmpeg would also follow a playlist, to whatever address it names.
_VIDEO_SIGNATURE = re.compile(
    rb"\0...(ftyp|moov|wide|free)|....mdat"  # MP4 and QuickTime.
    rb"|RIFF....AVI "
    rb"|\x1aE\xdf\xa3"  # Matroska and WebM.
    rb"|\0\0\x01[\xba\xb3]"  # MPEG program and video streams.
    rb"|FLV\x01"
    rb"|OggS"
    rb"|0&\xb2u\x8ef\xcf"  # ASF and WMV.
    rb"|G.{187}G.{187}G|....G.{191}G.{191}G"  # MPEG transport streams.
    rb"|\0?\0\0\x01[\x09\x27\x40\x46\x47\x67]",  # Raw H.264 and H.265.
    re.DOTALL,
)
IMAGE_SUFFIX = re.compile(
    r"\.(jpe?g|jpe|jfif|mpo|a?png|webp|avif|tiff?|bmp|gif|p[bgpn]m|hei[cf]|hif)$", re.I
)
VIDEO_SUFFIX = re.compile(
    r"\.(mp4|m4v|mov|avi|mkv|webm|mpe?g|m2?ts|wmv|flv|ogv|3gp|h26[45])$", re.I
)
IMAGE_FORMAT_NAMES = "JPEG, PNG, WebP, AVIF, HEIC, TIFF, BMP, GIF or PNM"


def detect_image_format(header: bytes) -> str | None:
    match = _IMAGE_SIGNATURE.match(header)
    return match.lastgroup if match else None


def has_video_signature(header: bytes) -> bool:
    return bool(_VIDEO_SIGNATURE.match(header)) and not detect_image_format(header)


def _read_header(path: str) -> bytes:
    """Empty if it is not a regular file, or cannot be read."""
    try:
        if not Path(path).is_file():
            return b""
        with Path(path).open("rb") as file:
            return file.read(HEADER_BYTES)
    except (OSError, ValueError):
        return b""


def is_image(path: str) -> bool:
    """Whether a file is meant as an image, by its name or else by its first bytes."""
    if IMAGE_SUFFIX.search(path):
        return True
    image_format = detect_image_format(_read_header(path))
    if image_format == "TIFF":
        # A camera's raw file starts as a TIFF does, and would show only its thumbnail.
        return not os.path.splitext(path)[1]  # noqa: PTH122
    return image_format is not None


def is_video(path: str) -> bool:
    return not IMAGE_SUFFIX.search(path) and has_video_signature(_read_header(path))
