"""Decodes, orients, resizes and re-encodes images. Every image file is converted to pixels here."""

import io
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from pipeline.images.color import apply_transform, get_transform, remove_transparency
from pipeline.images.containers import encode_grey_png, is_intact_png, repair_jpeg
from pipeline.images.formats import open_image
from pipeline.images.intensity import (
    FULL_RANGE,
    PNG_BIT_DEPTH_OFFSET,
    IntensityRange,
    is_high_bit_depth,
    read_high_bit_depth_values,
    scale_to_8_bit,
)
from pipeline.images.preprocessing import Box, Preprocessing
from pipeline.images.rotations import can_rotate_as_array, resize_rotations

# Of the shorter side. A larger image is downscaled by an integer factor, which the JPEG decoder does at no cost.
MAX_SHARD_IMAGE_SIZE = 1280
MAX_LOSSLESS_PIXELS = 256 * 256  # a JPEG this small is re-encoded as PNG, since generation loss would be visible
LOSSY_FORMATS = ("JPEG", "MPO", "AVIF", "HEIF")
TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class EncodedImage(NamedTuple):
    """An upright 8-bit image, both encoded for a shard and resized for the pixel array."""

    encoded: bytes
    extension: str
    width: int
    height: int
    pixels: np.ndarray


class PendingRotations(NamedTuple):
    """The rotations of one file, between `start_rotations` and `finish_rotations`."""

    rotations: Sequence[int]
    images_by_rotation: dict[int, EncodedImage]  # those that are complete
    source_image: Image.Image | None = None  # for the others; `can_rotate_as_array` has accepted it


def to_pil_image(pixels: np.ndarray) -> Image.Image:
    """Convert `pixels` [height, width, channels] to a Pillow image."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def read_image(data: bytes, preprocessing: Preprocessing, rotation: int = 0, box: Box | None = None) -> EncodedImage:
    """Decode the file `data`, crop it to `box`, rotate it and resize it by `preprocessing`.

    `rotation` is 0, 90, 180 or 270 degrees, anticlockwise.
    """
    return read_rotations(data, preprocessing, [rotation], box)[0]


def read_rotations(
    data: bytes, preprocessing: Preprocessing, rotations: Sequence[int], box: Box | None = None
) -> list[EncodedImage]:
    """Return `read_image` of `data`, `preprocessing` and `box` for each of `rotations`, which share one decoding."""
    return finish_rotations([start_rotations(data, preprocessing, rotations, box)], preprocessing)[0]


def start_rotations(
    data: bytes, preprocessing: Preprocessing, rotations: Sequence[int], box: Box | None = None
) -> PendingRotations:
    """Run the first step of `read_rotations` with the same parameters. Only this step raises a decoding error."""
    data = repair_jpeg(data)
    image = _open_with_intensity_range(data, preprocessing)
    max_size = max(MAX_SHARD_IMAGE_SIZE, 2 * preprocessing.resize)
    images_by_rotation = {}
    if 0 in rotations and box is None and min(image.size) <= max_size and _can_keep_bytes(image, data, preprocessing):
        extension = "jpg" if image.format == "JPEG" else "png"
        images_by_rotation[0] = EncodedImage(data, extension, *image.size, _resize_image(image, preprocessing))
    if remaining_rotations := set(rotations) - images_by_rotation.keys():
        if images_by_rotation:  # resizing may have decoded it at a smaller scale
            image = open_image(data)
        is_lossy = image.format in LOSSY_FORMATS
        image = _decode_for_shard(image, preprocessing, box, max_size)
        if any(remaining_rotations) and can_rotate_as_array(image, preprocessing):
            return PendingRotations(rotations, images_by_rotation, image)
        for rotation in remaining_rotations:
            rotated_image = image.rotate(rotation, expand=True) if rotation else image
            images_by_rotation[rotation] = _reencode_image(rotated_image, preprocessing, max_size, is_lossy)
    return PendingRotations(rotations, images_by_rotation)


def finish_rotations(files: Sequence[PendingRotations], preprocessing: Preprocessing) -> list[list[EncodedImage]]:
    """Encode the incomplete rotations of `files` and resize them by `preprocessing`. Return each file's images.

    Each stage runs over all the files, which is faster on small images than running all the stages on each file.
    """
    pending = [(file, file.source_image, np.asarray(file.source_image)) for file in files if file.source_image]
    resized_pixels = [resize_rotations(source_pixels, preprocessing) for _, _, source_pixels in pending]
    for rotation in sorted({rotation for file in files for rotation in file.rotations}):
        for (file, image, source_pixels), pixels in zip(pending, resized_pixels, strict=True):
            if rotation in file.rotations and rotation not in file.images_by_rotation:
                # An upright image keeps the digest that it has in any other store, and as an input of `predict`.
                encoded = encode_grey_png(np.rot90(source_pixels, rotation // 90)) if rotation else _encode_png(image)
                file.images_by_rotation[rotation] = EncodedImage(encoded, "png", *image.size, pixels[rotation])
    return [[file.images_by_rotation[rotation] for rotation in file.rotations] for file in files]


def decode_pixels(shard_sample: bytes, preprocessing: Preprocessing) -> np.ndarray:
    """Decode `shard_sample` and resize it by `preprocessing` to uint8 [size, size, channels]."""
    return _resize_image(open_image(shard_sample), preprocessing)


def convert_image(image: Image.Image, preprocessing: Preprocessing) -> tuple[np.ndarray, tuple[int, int]]:
    """Return an open `image` after `preprocessing`, uint8 [size, size, channels], and its upright width and height."""
    image = _convert_to_8_bit(_apply_orientation(image), preprocessing)
    return _resize_image(image, preprocessing), image.size


def remove_padding(pixels: np.ndarray, preprocessing: Preprocessing, width: int, height: int) -> np.ndarray:
    """Stretch the `width` x `height` image in `pixels` over the padding that `preprocessing` added.

    Padding would make low-contrast images look like duplicates.
    """
    if preprocessing.fit != "pad" or width == height:
        return pixels
    _, left, top, inner_width, inner_height = preprocessing.compute_layout(width, height)
    content = to_pil_image(pixels[top : top + inner_height, left : left + inner_width])
    return np.atleast_3d(np.asarray(content.resize(pixels.shape[:2], Image.Resampling.BICUBIC)))


def _open_with_intensity_range(data: bytes, preprocessing: Preprocessing) -> Image.Image:
    """Open the file `data`. Apply the intensity range if Pillow cannot open it or would reduce it to 8 bits wrongly."""
    try:
        image = open_image(data)
    except UnidentifiedImageError:
        decoded = read_high_bit_depth_values(data)
        if decoded is None:
            raise
        profile = None
    else:
        if is_high_bit_depth(image) or preprocessing.intensity_range in (None, FULL_RANGE):
            return image
        decoded = read_high_bit_depth_values(data)
        if decoded is None:
            return image
        profile = image.info.get("icc_profile")
    values, orientation = decoded
    image = scale_to_8_bit(values, _get_intensity_range(values, preprocessing))
    image.info["icc_profile"] = profile
    image.getexif()[ExifTags.Base.Orientation] = orientation
    return image


def _get_intensity_range(values: np.ndarray, preprocessing: Preprocessing) -> IntensityRange:
    """Return the range of `values` to map to 0..255.

    With no recorded range, floats span 0..1 or 0..255. They may also span 0..1 in a source of full-range 16-bit files.
    """
    intensity_range = preprocessing.intensity_range
    if values.dtype.kind != "f" or intensity_range not in (None, FULL_RANGE):
        return intensity_range or FULL_RANGE
    if np.nan_to_num(values).max() <= 1:
        return 0, 1
    return intensity_range or (0, 255)


def _can_keep_bytes(image: Image.Image, data: bytes, preprocessing: Preprocessing) -> bool:
    """Return whether every decoder reads the file `data` as the same upright, opaque, 8-bit `image`."""
    # Pillow reports 16-bit colour as mode RGB.
    is_8_bit_png = image.format == "PNG" and data[PNG_BIT_DEPTH_OFFSET] == 8 and is_intact_png(data)
    return (
        (image.format == "JPEG" or is_8_bit_png)
        and image.mode in ("L", "RGB")
        and not image.has_transparency_data
        and image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        and not (preprocessing.color_profiles and get_transform(image))
    )


def _decode_for_shard(image: Image.Image, preprocessing: Preprocessing, box: Box | None, max_size: int) -> Image.Image:
    """Return `image` upright, in 8 bits and cropped to `box`. Without `box`, it may be downscaled for `max_size`."""
    if box is None and image.format != "HEIF":  # a HEIF's draft is an embedded preview
        min_size = max_size // 2 + 1
        image.draft(None, (min_size, min_size))
    image = _convert_to_8_bit(_apply_orientation(image), preprocessing)
    return image if box is None else image.crop(_clip_box(box, image))


def _reencode_image(image: Image.Image, preprocessing: Preprocessing, max_size: int, is_lossy: bool) -> EncodedImage:
    """Encode `image` without metadata, with a shorter side of at most `max_size`. `is_lossy` permits JPEG."""
    reduction_factor = math.ceil(min(image.size) / max_size)
    if reduction_factor > 1:
        image = image.reduce(reduction_factor)
        is_lossy = True
    if is_lossy and image.width * image.height > MAX_LOSSLESS_PIXELS:
        encoded = _encode_image(image, "JPEG", quality=95, subsampling=0)
        # The array's row must equal what a loader decodes from the shard.
        return EncodedImage(encoded, "jpg", *image.size, decode_pixels(encoded, preprocessing))
    return EncodedImage(_encode_png(image), "png", *image.size, _resize_image(image, preprocessing))


def _encode_png(image: Image.Image) -> bytes:
    # Checkpoints identify their training images by digests of these bytes, so the parameters must not change.
    return _encode_image(image, "PNG", compress_level=1)


def _encode_image(image: Image.Image, image_format: str, **parameters: int) -> bytes:
    """Encode `image` in `image_format` with the encoder's `parameters`, and without metadata."""
    image.info = {}
    buffer = io.BytesIO()
    image.save(buffer, image_format, **parameters)
    return buffer.getvalue()


def _apply_orientation(image: Image.Image) -> Image.Image:
    """Return `image` upright. ImageOps.exif_transpose also rewrites the metadata, which fails on a malformed tag."""
    image.load()  # Pillow applies a TIFF's orientation while loading
    method = TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if method is None else image.transpose(method)


def _convert_to_8_bit(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    """Return `image` in mode L or RGB, with the intensity range and colour management of `preprocessing`."""
    transform = get_transform(image) if preprocessing.color_profiles else None
    if is_high_bit_depth(image):
        values = np.asarray(image)
        image = scale_to_8_bit(values, _get_intensity_range(values, preprocessing))
    elif image.has_transparency_data:
        image = remove_transparency(image, is_foreground_dark=min(preprocessing.std) < 0)
    elif image.mode != "CMYK":
        image = image.convert("L" if image.mode in ("1", "L") else "RGB")
    if transform:
        image = apply_transform(image, transform)
    return image.convert("RGB") if image.mode == "CMYK" else image


def _clip_box(box: Box, image: Image.Image) -> tuple[int, int, int, int]:
    """Round `box` to integer coordinates inside `image`. Raise ValueError if it is then empty."""
    left = max(0, round(box[0]))
    top = max(0, round(box[1]))
    right = min(image.width, round(box[2]))
    bottom = min(image.height, round(box[3]))
    if right <= left or bottom <= top:
        raise ValueError(f"its bounding box {box} is outside the {image.width} x {image.height} image")
    return left, top, right, bottom


def _decode_at_scale(image: Image.Image, preprocessing: Preprocessing, box: Box, size: int) -> tuple[Image.Image, Box]:
    """Return `image` in the mode of `preprocessing`, and `box` in it, at a scale sufficient for `box` at `size`."""
    width, height = image.size
    left, top, right, bottom = box
    scale = 1.0
    # A JPEG decodes much faster at 1/2, 1/4 or 1/8 scale. Stopping at twice the target keeps the error within a level.
    min_scale = 2 * size / min(right - left, bottom - top)
    if min_scale <= 0.5 and preprocessing.resample != "nearest":
        draft = image.draft(None, (math.ceil(width * min_scale), math.ceil(height * min_scale)))
        scale = draft[1][2] / width if draft else 1
    mode = "L" if preprocessing.channels == 1 else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    return image, (left * scale, top * scale, right * scale, bottom * scale)


def _resize_image(image: Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    """Resize, crop and pad `image` by `preprocessing` to uint8 [size, size, channels]."""
    size = preprocessing.size
    layout = preprocessing.compute_layout(*image.size)
    image, box = _decode_at_scale(image, preprocessing, layout.source_box, min(layout.width, layout.height))
    resized = image.resize((layout.width, layout.height), Image.Resampling[preprocessing.resample.upper()], box)
    if resized.size != (size, size):
        canvas = Image.new(resized.mode, (size, size), preprocessing.fill_color)
        canvas.paste(resized, (layout.left, layout.top))
        resized = canvas
    return np.frombuffer(resized.tobytes(), np.uint8).reshape(size, size, -1)
