"""Recognises image files, and opens them within limits. Importing it changes none of Pillow's settings."""

import io
import os
import threading
from typing import IO

from PIL import Image, UnidentifiedImageError

MAX_PHOTO_PIXELS = 250_000_000  # phones write up to 200 megapixels
PHOTO_FORMATS = ("JPEG", "MPO", "HEIF")
MAX_PIXELS = 160_000_000  # other formats, which need up to 12 bytes per pixel during conversion to RGB
MAX_DIMENSION = 65_535
# Identified by their signature alone. TIFF is excluded, since camera raw files have the same signature.
SIGNATURE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF")
# Excluding Pillow's other formats prevents it from starting Ghostscript.
FORMATS = (*SIGNATURE_FORMATS, "TIFF", "BMP", "PPM")
HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".tif", ".tiff", ".gif", ".bmp", ".ppm", ".pgm", ".pbm"}
    | {".pnm", ".pfm", ".avif", ".heic", ".heif", ".hif"}
)
# Reported when they are skipped.
UNSUPPORTED_SUFFIXES = frozenset(
    {".jp2", ".j2k", ".jpf", ".jpx", ".jxl", ".jxr", ".dcm", ".nii", ".fits", ".exr", ".hdr", ".psd", ".svg", ".eps"}
    | {".tga", ".ico", ".pcx", ".qoi", ".dds", ".czi", ".nd2", ".lsm", ".svs"}
    | {".nef", ".cr2", ".cr3", ".crw", ".arw", ".dng", ".raf", ".orf", ".rw2", ".pef", ".srw"}
)
# Pillow raises all of these on corrupt files.
DECODE_ERRORS = (
    OSError,
    RuntimeError,
    ValueError,
    TypeError,
    IndexError,
    SyntaxError,
    EOFError,
    MemoryError,
    Image.DecompressionBombError,
    Image.DecompressionBombWarning,
)
_LIMIT_LOCK = threading.Lock()


def describe_decode_error(error: Exception) -> str:
    """Return the cause of the decoding `error`, as a phrase that follows a file name."""
    if isinstance(error, MemoryError):
        return "there is not enough memory to decode it"
    return "not an image" if isinstance(error, UnidentifiedImageError) else str(error).strip()


def has_image_suffix(name: str) -> bool:
    """Return whether the file `name` has the suffix of a supported image format."""
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES


def has_unsupported_suffix(name: str) -> bool:
    """Return whether the file `name` has the suffix of an image format that cannot be decoded."""
    return os.path.splitext(name)[1].lower() in UNSUPPORTED_SUFFIXES


def has_image_signature(stream: IO[bytes]) -> bool:
    """Return whether `stream` starts with the header of HEIF or of one of `SIGNATURE_FORMATS`."""
    if _is_heif(stream.read(12)):
        return True
    try:
        Image.open(stream, formats=SIGNATURE_FORMATS)
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        return True
    except DECODE_ERRORS:
        return False
    return True


def open_image(data: bytes) -> Image.Image:
    """Read the header of the file `data`, and raise ValueError if the image is over a limit."""
    image: Image.Image
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        image = _open_large_image(data)
    except UnidentifiedImageError:
        if not _is_heif(data):
            raise
        image = _open_heif(data)
    check_image_size(*image.size, max_pixels=MAX_PHOTO_PIXELS if image.format in PHOTO_FORMATS else MAX_PIXELS)
    return image


def check_image_size(width: int, height: int, max_pixels: int) -> None:
    """Raise ValueError if `width` x `height` exceeds `max_pixels`, or if either exceeds `MAX_DIMENSION`."""
    if width * height > max_pixels or max(width, height) > MAX_DIMENSION:
        raise ValueError(
            f"{width:,} x {height:,} is over the limit of {max_pixels:,} pixels and {MAX_DIMENSION:,} per dimension"
        )


def _open_large_image(data: bytes) -> Image.Image:
    """Open `data` above Pillow's limit, which rejects phone photos. It is process-wide, so it is raised briefly."""
    with _LIMIT_LOCK:
        previous_limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = MAX_PHOTO_PIXELS
        try:
            return Image.open(io.BytesIO(data), formats=FORMATS)
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit


def _is_heif(data: bytes) -> bool:
    return data[4:8] == b"ftyp" and data[8:12] in HEIF_BRANDS


def _open_heif(data: bytes) -> Image.Image:
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise ValueError('HEIC needs the heif extra: run `pip install ".[heif]"` in a checkout of fewshard') from None
    return HeifImageFile(io.BytesIO(data))
