"""The `sidx` box of an MP4 file (ISO/IEC 14496-12, 8.16.3), which lists its segments."""

import struct

from surefoot.base.errors import InputError
from surefoot.streaming.readers.files import File
from surefoot.streaming.video import MAX_CHUNKS

_MAX_BOXES_BEFORE = 32
_MAX_INDEX_BYTES = 40 + 12 * 65_535


def read_segment_index(file: File, start: int, location: str) -> list[tuple[int, float]]:
    """Each segment's bytes and seconds, from the first index at or after the byte `start`."""
    segments: list[tuple[int, float]] = []
    pending: list[int | tuple[int, float]] = [start]  # Segments, and the places of further indexes.
    try:
        while pending:
            if isinstance(entry := pending.pop(), int):
                pending += reversed(_references(file, entry, location))
            else:
                segments.append(entry)
            if len(segments) + len(pending) > MAX_CHUNKS:
                raise InputError(f"{location}: it has over {MAX_CHUNKS:,} segments, the limit.")
    except (struct.error, IndexError, ZeroDivisionError):
        raise InputError(f"{location}: the sidx box of {file.label} is damaged.") from None
    return segments


def _references(file: File, position: int, location: str) -> list[int | tuple[int, float]]:
    box, position = _find_index(file, position, location)
    has_64_bits = box[0] > 0
    layout = ">8xI8xQ2xH" if has_64_bits else ">8xI4xI2xH"
    timescale, first_offset, count = struct.unpack_from(layout, box)
    position += first_offset
    references: list[int | tuple[int, float]] = []
    for index in range(count):
        word, duration = struct.unpack_from(">II", box, struct.calcsize(layout) + 12 * index)
        is_index, size = divmod(word, 1 << 31)
        references.append(position if is_index else (size, duration / timescale))
        position += size
    if position > file.size:
        raise InputError(f"{location}: {file.label} is shorter than its sidx box says.")
    return references


def _find_index(file: File, position: int, location: str) -> tuple[bytes, int]:
    """The box's content, and where it ends."""
    for _ in range(_MAX_BOXES_BEFORE):
        header = file.read_bytes(position, 8)
        size, kind = int.from_bytes(header[:4]), header[4:]
        if size < 8 or kind in (b"moof", b"mdat"):
            break
        if kind == b"sidx":
            return file.read_bytes(position + 8, min(size - 8, _MAX_INDEX_BYTES)), position + size
        position += size
    raise InputError(
        f"{location}: {file.label} has no sidx box to list its segments. It must be a fragmented "
        "MP4 file with an index; WebM's is not read."
    )
