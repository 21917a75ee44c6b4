"""Telling a video that overstates its frame count from one that is truncated or damaged."""

import mmap
import struct
from collections.abc import Iterator
from pathlib import Path

_MP4_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free")
_MP4_PARENT_BOXES = (b"moov", b"trak", b"edts", b"mdia")
_MATROSKA_HEADER = 0x1A45DFA3
_MATROSKA_PARENTS = (0x18538067, 0x1F43B675)  # Segment and Cluster.
# Void, CRC-32, and what a Cluster holds. The ids of a Segment's children have four bytes.
_MATROSKA_SHORT_IDS = (0xEC, 0xBF, 0xE7, 0xA7, 0xAB, 0xA3, 0xA0)
_FLV_TAG_OVERHEAD = 11
_TS_PACKET_BYTES = 188
_TS_SYNC_BYTE = 0x47


def is_video_complete(path: Path, decoded_seconds: float) -> bool:
    """Whether the container shows that no frame is missing after `decoded_seconds`.

    An MP4's frame count includes what its edit list trims. Other containers have only a duration,
    which is that of their longest track; they are complete if their packets are all present.
    """
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            if data[4:8] in _MP4_FIRST_BOXES:
                return 0 < _get_edited_seconds(data) <= decoded_seconds
            if int.from_bytes(data[:4], "big") == _MATROSKA_HEADER:
                return _has_all_matroska_elements(data)
            if data[:3] == b"FLV":
                return _has_all_flv_tags(data)
        except (IndexError, struct.error, ZeroDivisionError):
            return False
        return _has_all_transport_stream_packets(data)


def _get_edited_seconds(data: mmap.mmap) -> float:
    """The length that the first video track's edit list presents; 0 if it has none."""
    timescale = duration = 0
    for box_type, offset in _iterate_mp4_boxes(data):
        is_64_bit = data[offset] == 1
        if box_type == b"mvhd":
            [timescale] = struct.unpack_from(">I", data, offset + (20 if is_64_bit else 12))
        elif box_type == b"trak":
            duration = 0
        elif box_type == b"elst":
            edit_format = struct.Struct(">Qq4x" if is_64_bit else ">Ii4x")
            [edit_count] = struct.unpack_from(">I", data, offset + 4)
            edits = edit_format.iter_unpack(
                data[offset + 8 : offset + 8 + edit_count * edit_format.size]
            )
            duration = sum(length for length, media_time in edits if media_time >= 0)
        elif box_type == b"hdlr" and data[offset + 8 : offset + 12] == b"vide":
            return duration / timescale
    return 0


def _iterate_mp4_boxes(data: mmap.mmap) -> Iterator[tuple[bytes, int]]:
    """Each box's type and the offset of its content, depth first."""
    offset = 0
    while offset + 8 < len(data):
        size, box_type = struct.unpack_from(">I4s", data, offset)
        if size == 1:
            [size] = struct.unpack_from(">Q", data, offset + 8)
        if size < 8:
            return
        yield box_type, offset + 8
        offset += 8 if box_type in _MP4_PARENT_BOXES else size


def _has_all_matroska_elements(data: mmap.mmap) -> bool:
    offset = declared_end = 0
    while offset < len(data):
        # The leading zero bits of an id, and of a size, tell its length.
        id_bytes = 9 - data[offset].bit_length()
        element = int.from_bytes(data[offset : offset + id_bytes], "big")
        if id_bytes != 4 and element not in _MATROSKA_SHORT_IDS:
            return False
        offset += id_bytes
        size_bytes = 9 - data[offset].bit_length()
        size = int.from_bytes(data[offset : offset + size_bytes], "big") - (1 << 7 * size_bytes)
        if size < 0:
            return False
        offset += size_bytes
        declared_end = max(declared_end, offset + size)
        if element not in _MATROSKA_PARENTS:
            offset += size
    return declared_end == len(data)


def _has_all_flv_tags(data: mmap.mmap) -> bool:
    offset = int.from_bytes(data[5:9], "big") + 4
    while offset < len(data):
        size = int.from_bytes(data[offset + 1 : offset + 4], "big") + _FLV_TAG_OVERHEAD
        if data[offset + size : offset + size + 4] != size.to_bytes(4, "big"):
            return False
        offset += size + 4
    # The metadata's size tells a file that was cut between two tags.
    start = data.find(b"filesize\0") + len(b"filesize\0")
    return bool(struct.unpack_from(">d", data, start)[0] == len(data))


def _has_all_transport_stream_packets(data: mmap.mmap) -> bool:
    return len(data) % _TS_PACKET_BYTES == 0 and set(data[::_TS_PACKET_BYTES]) == {_TS_SYNC_BYTE}
