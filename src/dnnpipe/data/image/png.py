"""Parsing a PNG's chunks, and decoding the smallest PNG files without Pillow."""

import re
import struct
import zlib
from contextlib import suppress
from typing import NamedTuple, cast

import cv2
import numpy as np
from numpy.typing import NDArray

_SIGNATURE_BYTES = 8
_BIT_DEPTH_OFFSET = 24
_CHUNK_OVERHEAD_BYTES = 12  # Its length, type and checksum, of 4 bytes each.
_ANCILLARY_BIT = 0x20
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
# The only texts that matter: they may hold the orientation.
_ORIENTATION_KEYWORDS = (b"XML:com.adobe.xmp", b"Raw profile type exif", b"exif")
_MAX_TEXT_BYTES = 2**19
_MAX_PROFILE_BYTES = 2**24

_MAX_SMALL_PNG_BYTES = 2**14
# Complete, under 256 pixels a side, and 8-bit gray or RGB.
_SMALL_PNG = re.compile(rb"(?s)\x89PNG.{8}IHDR\0\0\0.\0\0\0.\x08[\0\2].*IEND.{4}")
# Transparency, animation and metadata.
_CHUNKS_THAT_NEED_PILLOW = re.compile(rb"tRNS|acTL|eXIf|iCCP|[iz]TXt|tEXt")


class Png(NamedTuple):
    data: bytes
    """The file without its damaged and needless ancillary chunks."""
    icc_profile: bytes | None
    significant_bits: int | None
    bit_depth: int


def decode_small_png(data: bytes) -> NDArray[np.uint8] | None:
    """None unless it is small and OpenCV reads it as a viewer does. Pillow is much slower there."""
    if len(data) > _MAX_SMALL_PNG_BYTES or not _SMALL_PNG.fullmatch(data):
        return None
    # Where only IEND follows the first IDAT chunk, the pixel data need not be searched.
    type_offset = data.find(b"IDAT")
    chunk_offset = type_offset - 4
    length = int.from_bytes(data[chunk_offset:type_offset], "big")
    is_last_chunk = chunk_offset + length + 2 * _CHUNK_OVERHEAD_BYTES == len(data)
    if _CHUNKS_THAT_NEED_PILLOW.search(data, 0, type_offset if is_last_chunk else len(data)):
        return None
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    return cast("NDArray[np.uint8] | None", pixels)


def parse_png(data: bytes) -> Png:
    """Drop the metadata that viewers skip, for which Pillow would reject the whole image.

    Damage to the critical chunks is left for the decoder to report.
    """
    view = memoryview(data)
    output_parts = [view[:_SIGNATURE_BYTES]]
    profile = significant_bits = None
    offset = _SIGNATURE_BYTES
    while offset + _CHUNK_OVERHEAD_BYTES <= len(data):
        length, chunk_type = struct.unpack_from(">I4s", data, offset)
        end = offset + length + _CHUNK_OVERHEAD_BYTES
        if end > len(data) or chunk_type == b"IEND":
            break
        chunk = view[offset:end]
        offset = end
        if chunk_type[0] & _ANCILLARY_BIT:
            # Without tRNS the pixels would differ, so its damage is the decoder's to report.
            is_intact = zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:], "big")
            if not is_intact and chunk_type != b"tRNS":
                continue
            body = bytes(chunk[8:-4])
            if chunk_type == b"iCCP":
                profile = _inflate_limited(body.partition(b"\0")[2][1:], _MAX_PROFILE_BYTES)
                continue
            if chunk_type in _TEXT_CHUNKS and not _may_hold_orientation(chunk_type, body):
                continue
            if chunk_type == b"sBIT":
                significant_bits = max(body[:3], default=None)
        output_parts.append(chunk)
    output_parts.append(view[offset:])
    bit_depth = int.from_bytes(data[_BIT_DEPTH_OFFSET : _BIT_DEPTH_OFFSET + 1], "big")
    return Png(b"".join(output_parts), profile, significant_bits, bit_depth)


def _may_hold_orientation(chunk_type: bytes, body: bytes) -> bool:
    keyword, _, remainder = body.partition(b"\0")
    if keyword not in _ORIENTATION_KEYWORDS or len(body) > _MAX_TEXT_BYTES:
        return False
    if chunk_type == b"zTXt":
        return _inflate_limited(remainder[1:], _MAX_TEXT_BYTES) is not None
    if chunk_type == b"iTXt" and remainder[:1] == b"\1":
        return _inflate_limited(remainder[2:].split(b"\0", 2)[-1], _MAX_TEXT_BYTES) is not None
    return True


def _inflate_limited(data: bytes, max_bytes: int) -> bytes | None:
    """None if it is damaged, or larger than `max_bytes`."""
    with suppress(zlib.error):
        decompressor = zlib.decompressobj()
        result = decompressor.decompress(data, max_bytes)
        return result if decompressor.eof else None
    return None
