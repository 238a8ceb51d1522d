"""Checks, repairs and writes the structure of JPEG and PNG files. Pillow tolerates errors that others reject."""

import re
import struct
import zlib
from collections.abc import Buffer

import numpy as np

from pipeline.images.formats import open_image

START_OF_IMAGE = b"\xff\xd8"
END_OF_IMAGE = b"\xff\xd9"
START_OF_SCAN = 0xDA
SEGMENT_MARKER_PATTERN = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])")  # the markers that have a length field
PROBE_BYTES = 64
PNG_FILE_SIGNATURE = b"\x89PNG\r\n\x1a\n"


def repair_jpeg(data: bytes) -> bytes:
    """Return `data` without stray bytes between its header's segments, and with an end marker. No pixel changes."""
    if not data.startswith(START_OF_IMAGE):
        return data
    segments = [START_OF_IMAGE]
    offset = len(START_OF_IMAGE)
    has_gap = False
    while match := SEGMENT_MARKER_PATTERN.search(data, offset):
        has_gap |= match.start() > offset
        if match[1][0] == START_OF_SCAN:
            repaired = b"".join([*segments, data[match.start() :]]) if has_gap else data
            has_end_marker = data.rfind(END_OF_IMAGE) > match.start()
            return repaired if has_end_marker else _append_end_marker(repaired)
        segment_length = int.from_bytes(data[match.end() : match.end() + 2])
        offset = match.end() + max(2, segment_length)
        segments.append(data[match.start() : offset])
    return data


def _append_end_marker(data: bytes) -> bytes:
    """Return the JPEG `data` with an end marker. Raise ValueError if its scan is truncated."""
    body = data.removesuffix(b"\xff")
    # The decoder completes a truncated scan from the following bytes, so only a complete scan ignores the filler.
    pixel_checksums = {
        zlib.crc32(open_image(body + filler * PROBE_BYTES + END_OF_IMAGE).tobytes()) for filler in (b"\x00", b"\xa5")
    }
    if len(pixel_checksums) > 1:
        raise ValueError("image file is truncated")
    return body + END_OF_IMAGE


def is_intact_png(data: bytes) -> bool:
    """Return whether the PNG `data` has an IEND chunk, and a valid checksum on every chunk up to it."""
    view = memoryview(data)
    offset = len(PNG_FILE_SIGNATURE)
    while offset + 12 <= len(data):
        end = offset + 8 + int.from_bytes(view[offset : offset + 4])
        if zlib.crc32(view[offset + 4 : end]).to_bytes(4) != view[end : end + 4]:
            return False
        if view[offset + 4 : offset + 8] == b"IEND":
            return True
        offset = end + 4
    return False


def encode_grey_png(pixels: np.ndarray) -> bytes:
    """Encode uint8 `pixels` [height, width] as a PNG with no row filter, which is fast and suits drawings."""
    import imagecodecs

    height, width = pixels.shape
    scanlines = np.zeros((height, 1 + width), np.uint8)  # each starts with its filter type, 0
    scanlines[:, 1:] = pixels
    header = struct.pack(">IIB4x", width, height, 8)  # 8 bits, greyscale, not interlaced
    chunks = [
        _build_png_chunk(b"IHDR", header),
        _build_png_chunk(b"IDAT", imagecodecs.zlibng_encode(scanlines, level=1)),
        _build_png_chunk(b"IEND", b""),
    ]
    return PNG_FILE_SIGNATURE + b"".join(chunks)


def _build_png_chunk(chunk_type: bytes, data: Buffer) -> bytes:
    content = chunk_type + data
    return (len(content) - len(chunk_type)).to_bytes(4) + content + zlib.crc32(content).to_bytes(4)
