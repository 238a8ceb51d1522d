"""Decodes images that are not in a store: files, Pillow images and arrays, with the same result as `prepare`."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from pipeline.images.codec import convert_image, read_image, remove_padding, to_pil_image
from pipeline.images.formats import DECODE_ERRORS, describe_decode_error, has_unsupported_suffix
from pipeline.images.intensity import (
    HEADER_BYTES,
    IntensityRange,
    is_high_bit_depth,
    may_be_high_bit_depth,
    measure_range,
    read_high_bit_depth_values,
    select_range,
)
from pipeline.images.preprocessing import Preprocessing
from pipeline.sources.archives import FileFinder, SourceFile, Spool, read_file
from pipeline.sources.class_splits import name_classes
from pipeline.sources.image_folder import ImageFolder
from pipeline.sources.labels.labelling import LabelOptions, describe_labelling, exclude_outputs, is_image, label_images
from pipeline.store.manifest import compute_image_digest
from pipeline.utils.concurrency import map_ahead
from pipeline.utils.console import logger
from pipeline.utils.errors import FewshardError, format_truncated_list
from pipeline.utils.text import make_printable

type ImageInput = str | os.PathLike[str] | SourceFile | Image.Image | np.ndarray

LAYOUT_HINT = "Pass a directory that contains one subdirectory of images per class."


class DecodeResult(NamedTuple):
    """The pixels of one input, or the reason why it could not be decoded."""

    name: str
    pixels: np.ndarray | None
    error_message: str | None
    digest: int | None = None  # that a store would record for it, if it is a file
    unpadded: np.ndarray | None = None  # for finding near-duplicates


class LabelledFiles(NamedTuple):
    """Image files and the class name of each."""

    files: list[SourceFile]
    labels: list[str]
    notes: list[str]  # about excluded files


@contextmanager
def open_temporary_spool() -> Iterator[Spool]:
    """Yield a spool in a temporary directory. The archive members in it can be read until the block ends."""
    with tempfile.TemporaryDirectory() as directory, closing(Spool(Path(directory, "spool"))) as spool:
        yield spool


@contextmanager
def open_labelled_files(source: Path, options: LabelOptions) -> Iterator[LabelledFiles]:
    """Yield the images of `source` with the classes that `prepare folder` would assign under `options`."""
    if not source.exists():
        raise FewshardError(f"{source} does not exist. {LAYOUT_HINT}")
    with open_temporary_spool() as spool:
        files, _ = ImageFolder().find_files([source], spool)
        labelling = label_images(files, options)
        if not labelling.labels:
            raise FewshardError(" ".join([f"Found no images in {source}.", LAYOUT_HINT, *labelling.notes]))
        names_by_label, _ = name_classes(set(labelling.labels.values()), options.class_split)
        classes = sorted(set(names_by_label.values()))
        logger.info(
            f"{describe_labelling(labelling)} Found {len(classes):,} classes: {format_truncated_list(classes)}."
        )
        class_names = [names_by_label[label] for label in labelling.labels.values()]
        yield LabelledFiles(list(labelling.labels), class_names, labelling.notes)


@contextmanager
def open_image_files(sources: Iterable[str | Path]) -> Iterator[Iterator[ImageInput]]:
    """Yield an iterator over the files in `sources` and the images under its directories, including unreadable ones."""

    def iterate_files(finder: FileFinder) -> Iterator[ImageInput]:
        for source in map(Path, sources):
            if source.is_dir():
                files = exclude_outputs(list(finder.iterate_files(source)))
                yield from (file for file in files if has_unsupported_suffix(file.name) or is_image(file))
            else:
                yield source

    with open_temporary_spool() as spool:
        yield iterate_files(FileFinder(spool, lambda _: True, lambda _: False))  # include every file, open no archive


def find_intensity_range(sources: Sequence[ImageInput], threads: int | None = None) -> IntensityRange | None:
    """Return the common range of the `sources` with over 8 bits, or None if there are none, on `threads` threads."""
    candidates = filter(_may_be_high_bit_depth_input, sources)
    return select_range(map_ahead(_measure_input_range, candidates, threads))


def _may_be_high_bit_depth_input(source: ImageInput) -> bool:
    if not isinstance(source, str | os.PathLike | SourceFile):
        return isinstance(source, Image.Image) and is_high_bit_depth(source)
    with suppress(OSError):
        file = _to_source_file(source)
        header = replace(file, size=min(file.size, HEADER_BYTES)).read()
        return may_be_high_bit_depth(header)
    return False


def _measure_input_range(source: ImageInput) -> IntensityRange | None:
    with suppress(*DECODE_ERRORS):  # reported when it is decoded
        if isinstance(source, Image.Image):
            return measure_range(np.asarray(source))
        if decoded := read_high_bit_depth_values(read_file(_to_source_file(source))):
            values, _ = decoded
            return measure_range(values)
    return None


def _to_source_file(source: Any) -> SourceFile:
    if isinstance(source, SourceFile):
        return source
    path = Path(source)
    if not path.is_file():
        return SourceFile(str(path), "", 0, 0)  # `read_file` reports it as missing
    return SourceFile(str(path), str(path), 0, path.stat().st_size)


def decode_images(sources: Iterable[ImageInput], preprocessing: Preprocessing) -> Iterator[DecodeResult]:
    """Decode `sources` with `preprocessing`, in order and on every core. Errors are returned in the results."""

    def decode_indexed_input(indexed_source: tuple[int, ImageInput]) -> DecodeResult:
        index, source = indexed_source
        name = get_input_name(source, index)
        try:
            pixels, size, digest = _decode_input(source, preprocessing)
            return DecodeResult(name, pixels, None, digest, remove_padding(pixels, preprocessing, *size))
        except DECODE_ERRORS as error:
            cause = "unsupported format" if has_unsupported_suffix(name) else describe_decode_error(error)
            return DecodeResult(name, None, make_printable(cause))

    return map_ahead(decode_indexed_input, enumerate(sources))


def get_input_name(source: ImageInput, index: int) -> str:
    """Return the path of `source`, or a name made from its `index` if it is not a file."""
    if isinstance(source, SourceFile):
        return source.disk_path if source.is_standalone else source.path
    return os.fspath(source) if isinstance(source, str | os.PathLike) else f"image {index}"


def _decode_input(source: ImageInput, preprocessing: Preprocessing) -> tuple[np.ndarray, tuple[int, int], int | None]:
    """Return the pixels of `source`, its width and height, and its digest if it is a file."""
    if isinstance(source, str | os.PathLike | SourceFile):
        image = read_image(read_file(_to_source_file(source)), preprocessing)
        return image.pixels, (image.width, image.height), compute_image_digest(image.encoded)
    pil_image = source if isinstance(source, Image.Image) else _convert_array(np.asarray(source))
    pixels, size = convert_image(pil_image, preprocessing)
    return pixels, size, None


def _convert_array(array: np.ndarray) -> Image.Image:
    if array.dtype.kind == "f" and array.size and 0 <= array.min() <= array.max() <= 1:
        array = np.rint(array * 255).astype(np.uint8)
    has_image_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))
    if array.dtype != np.uint8 or not has_image_shape:
        raise ValueError(
            "an array must be [height, width] or [height, width, 1, 3 or 4 channels], of uint8 or of floats from 0 to "
            f"1, and this is {list(array.shape)} of {array.dtype}"
        )
    return to_pil_image(np.atleast_3d(array))
