"""Images of more than 8 bits: reading their values, and the single range that maps a source to 8 bits."""

import io
from collections.abc import Iterable

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from pipeline.images.formats import MAX_PIXELS, check_image_size, open_image

type IntensityRange = tuple[float, float]  # the values that map to 0 and 255

FULL_RANGE: IntensityRange = (0.0, 65535.0)
NOMINAL_MAXIMA = (1, *(2**bits - 1 for bits in range(8, 33)))
HEADER_BYTES = 32
MAX_DECODED_BYTES = 10**9  # of one image's values
PNG_SIGNATURE = b"\x89PNG"
PNG_BIT_DEPTH_OFFSET = 24
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
OUTLIER_FRACTION = 1e-4  # at each end of an image's values, so that a hot pixel does not set the range
MAX_MEASURED_VALUES = 2**20
MAX_VALID_MAGNITUDE = 1e30  # a larger float marks missing data
SCALING_BLOCK_ROWS = 256  # in float64, an entire large image would need gigabytes


def may_be_high_bit_depth(header: bytes) -> bool:
    """Return whether a file that starts with `header` can have more than 8 bits per value."""
    if header.startswith(PNG_SIGNATURE):
        return header[PNG_BIT_DEPTH_OFFSET : PNG_BIT_DEPTH_OFFSET + 1] == b"\x10"
    return header.startswith((*TIFF_SIGNATURES, b"P2", b"P5", b"Pf"))


def is_high_bit_depth(image: Image.Image) -> bool:
    """Return whether the mode of `image` has more than 8 bits per value."""
    return image.mode.startswith(("I", "F"))


def read_high_bit_depth_values(data: bytes) -> tuple[np.ndarray, int] | None:
    """Return the values [height, width, channels] and the orientation of the file `data`, or None if it is 8-bit.

    Pillow keeps only the high byte of 16-bit colour, and cannot open floating-point colour.
    """
    if not may_be_high_bit_depth(data[:HEADER_BYTES]):
        return None
    if data.startswith(TIFF_SIGNATURES):
        return _read_tiff(data)
    image = open_image(data)
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    if image.format != "PNG":
        return (np.atleast_3d(np.asarray(image)), orientation) if is_high_bit_depth(image) else None
    import imagecodecs

    return np.atleast_3d(imagecodecs.png_decode(data)), orientation


def _read_tiff(data: bytes) -> tuple[np.ndarray, int] | None:
    import tifffile

    try:
        with tifffile.TiffFile(io.BytesIO(data)) as file:
            page = file.pages.first
            if page.dtype is None or page.dtype.itemsize == 1 or page.photometric not in (0, 1, 2):
                return None
            max_pixels = min(MAX_PIXELS, MAX_DECODED_BYTES // (page.dtype.itemsize * page.samplesperpixel))
            check_image_size(page.imagewidth, page.imagelength * page.imagedepth, max_pixels)
            if page.samplesperpixel > 4 or page.dtype.kind == "c":
                raise ValueError(f"it has {page.samplesperpixel} bands of {page.dtype}. Save one or three of them")
            planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [planes, height, width, interleaved channels]
            values = np.concatenate(planes, axis=2)
            has_alpha = bool({1, 2} & set(page.extrasamples))
            if not has_alpha and values.shape[2] in (2, 4):
                raise ValueError(f"it has {values.shape[2]} bands. Save one or three of them")
            return values, int(page.tags.valueof("Orientation", 1))
    except tifffile.TiffFileError, KeyError, ZeroDivisionError:
        raise UnidentifiedImageError from None


def measure_range(values: np.ndarray) -> IntensityRange | None:
    """Return the range of the colour `values` of one image, without outliers, or None if no value is valid."""
    colors, _ = _split_alpha(np.atleast_3d(values))
    stride = max(1, round((colors.size / MAX_MEASURED_VALUES) ** 0.5))
    samples = colors[::stride, ::stride].astype(np.float64)
    valid_samples = samples[np.abs(samples) < MAX_VALID_MAGNITUDE]
    if not valid_samples.size:
        return None
    low, high = np.quantile(valid_samples, [OUTLIER_FRACTION, 1 - OUTLIER_FRACTION], method="nearest")
    if low < high:
        return float(low), float(high)
    return float(valid_samples.min()), float(valid_samples.max())


def select_range(image_ranges: Iterable[IntensityRange | None]) -> IntensityRange | None:
    """Return the nominal range that contains all `image_ranges` if they span half of it, and otherwise their union.

    A nominal range is from 0 to 1, or to the maximum of some bit depth. Two exports from one camera have the same one.
    """
    ranges = list(filter(None, image_ranges))
    if not ranges:
        return None
    low = min(image_low for image_low, _ in ranges)
    high = max(image_high for _, image_high in ranges)
    nominal_high = next((maximum for maximum in NOMINAL_MAXIMA if maximum >= high), high)
    is_narrow = 0 < high - low < nominal_high / 2
    if low >= 0 and not is_narrow:
        return 0.0, float(nominal_high)
    return (low, high) if high > low else (low, low + 1)


def scale_to_8_bit(values: np.ndarray, intensity_range: IntensityRange) -> Image.Image:
    """Map `intensity_range` of `values` to 0..255. Raise ValueError if that makes a non-constant image constant."""
    low, high = intensity_range
    colors, alpha = _split_alpha(np.atleast_3d(values))
    pixels = np.empty(colors.shape, np.uint8)
    for start in range(0, len(colors), SCALING_BLOCK_ROWS):
        rows = slice(start, start + SCALING_BLOCK_ROWS)
        block = np.nan_to_num(colors[rows].astype(np.float64), nan=low).clip(low, high)
        pixels[rows] = np.rint((block - low) * (255 / (high - low)))
    if pixels.min() == pixels.max():
        _require_constant_values(values, intensity_range)
    if alpha is not None:
        max_alpha = np.iinfo(alpha.dtype).max if alpha.dtype.kind in "iu" else 1
        pixels = np.dstack([pixels, np.rint(alpha.clip(0, max_alpha) * (255 / max_alpha)).astype(np.uint8)])
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _require_constant_values(values: np.ndarray, intensity_range: IntensityRange) -> None:
    """Raise ValueError if `values`, which `intensity_range` maps to a single level, are not all equal."""
    image_range = measure_range(values)
    if image_range and image_range[0] < image_range[1]:
        raise ValueError(
            f"its values, {image_range[0]:g} to {image_range[1]:g}, all map to one level in the intensity range "
            f"{intensity_range[0]:g} to {intensity_range[1]:g}"
        )


def _split_alpha(values: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the colour channels of `values` [height, width, channels], and the alpha channel or None."""
    return (values[..., :-1], values[..., -1]) if values.shape[2] in (2, 4) else (values, None)
