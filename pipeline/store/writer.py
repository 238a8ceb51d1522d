"""Streams images into a store's arrays and shards."""

import hashlib
import json
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import zarr

from pipeline.images.codec import EncodedImage, remove_padding
from pipeline.images.preprocessing import DECODING_KEYS, Preprocessing
from pipeline.store.manifest import (
    ARRAYS_DIRECTORY,
    DIGESTS_FILE,
    FORMAT_VERSION,
    ORIGINS_FILE,
    SPLITS,
    FileRecord,
    ImageClass,
    Manifest,
    SkippedFile,
    SourceMetadata,
    Split,
    SplitName,
    compute_image_digest,
    get_chunk_path,
)
from pipeline.store.shards import ShardWriter
from pipeline.utils.checksums import compute_file_digest, compute_json_digest
from pipeline.utils.concurrency import map_ahead

CHUNK_BYTES = 64 * 2**20


class StoreWriter:
    """Writes a store with `preprocessing` into `directory`, from images ordered by split and then by class.

    `max_row_count` is an upper bound on the number of images, which determines the chunk size.
    """

    def __init__(self, directory: Path, preprocessing: Preprocessing, max_row_count: int) -> None:
        self.directory = directory
        self.preprocessing = preprocessing
        self._row_shape = (preprocessing.size, preprocessing.size, preprocessing.channels)
        chunk_count = math.ceil(max_row_count * preprocessing.row_bytes / CHUNK_BYTES)
        self._chunk_rows = math.ceil(max_row_count / chunk_count)
        self._chunk = np.zeros((self._chunk_rows, *self._row_shape), np.uint8)
        self._group = zarr.create_group(str(directory / ARRAYS_DIRECTORY), zarr_format=3)
        self._images = self._create_array("images", (max_row_count, *self._row_shape), self._chunk.shape, "uint8")
        self._shard_writers = {split: ShardWriter(directory, split) for split in SPLITS}
        self._class_hashes: dict[tuple[SplitName, str], hashlib._Hash] = defaultdict(hashlib.sha256)
        self._pixel_hash = hashlib.sha256()
        self._labels: list[int] = []
        self._source_sizes: list[tuple[int, int]] = []
        self._origins: list[str] = []
        self._image_digests: list[int] = []

    @property
    def row_count(self) -> int:
        """The number of images that have been added."""
        return len(self._labels)

    @property
    def class_names(self) -> list[str]:
        """The names of the classes that have been added, in label order."""
        return [name for _, name in self._class_hashes]

    def add(self, split: SplitName, class_name: str, image: EncodedImage, origin: str) -> None:
        """Append `image` to the class `class_name` of `split`. `origin` is the name of its source file."""
        row = self.row_count
        self._class_hashes[split, class_name].update(image.encoded)
        label = len(self._class_hashes) - 1
        self._shard_writers[split].add(f"{row:09d}", {image.extension: image.encoded, "cls": str(label).encode()})
        self._labels.append(label)
        self._source_sizes.append((image.width, image.height))
        self._origins.append(origin)
        self._image_digests.append(compute_image_digest(image.encoded))
        self._chunk[row % self._chunk_rows] = image.pixels
        if (row + 1) % self._chunk_rows == 0:
            self._write_chunk(self._chunk_rows)

    def read_row(self, row: int) -> np.ndarray:
        """Return the pixels of a `row` that has been added, as uint8 [size, size, channels]."""
        chunk_index, offset = divmod(row, self._chunk_rows)
        if chunk_index == self.row_count // self._chunk_rows:  # not written yet
            return self._chunk[offset]
        path = self.directory / get_chunk_path(chunk_index)
        row_bytes = self.preprocessing.row_bytes
        return np.fromfile(path, np.uint8, row_bytes, offset=offset * row_bytes).reshape(self._row_shape)

    def read_unpadded_row(self, row: int) -> np.ndarray:
        """Return the pixels of `row`, stretched over any padding."""
        return remove_padding(self.read_row(row), self.preprocessing, *self._source_sizes[row])

    def finish(self, source: SourceMetadata, skipped: Sequence[SkippedFile] = ()) -> None:
        """Write the remaining files, and last the manifest, which records `source` and the `skipped` files."""
        source_sizes = np.array(self._source_sizes, "<i4")
        self._finish_pixel_array()
        self._write_row_metadata(source_sizes)
        self.close()
        splits = self._build_splits()
        manifest = Manifest(
            format_version=_get_min_format_version(self.preprocessing),
            fingerprint=self._compute_fingerprint(splits, source_sizes),
            source=source,
            source_side=int(np.median(source_sizes.min(axis=1))),
            preprocessing=self.preprocessing,
            chunk_rows=self._chunk_rows,
            splits=splits,
            files=compute_file_records(self.directory),
            skipped=list(skipped) or None,
        )
        manifest.write(self.directory)

    def close(self) -> None:
        """Close the open shards."""
        for shard_writer in self._shard_writers.values():
            shard_writer.close()

    def _create_array(self, name: str, shape: tuple[int, ...], chunks: tuple[int, ...], dtype: str) -> zarr.Array:
        # Uncompressed chunks can be memory-mapped. All-zero chunks are written too, so a missing one means corruption.
        return self._group.create_array(
            name, shape=shape, chunks=chunks, dtype=dtype, compressors=None, config={"write_empty_chunks": True}
        )

    def _write_chunk(self, buffered_row_count: int) -> None:
        pixels = self._chunk[:buffered_row_count]
        self._images[self.row_count - buffered_row_count : self.row_count] = pixels
        self._pixel_hash.update(pixels.data)

    def _finish_pixel_array(self) -> None:
        self._images.resize((self.row_count, *self._row_shape))
        if buffered_row_count := self.row_count % self._chunk_rows:
            self._write_chunk(buffered_row_count)

    def _write_row_metadata(self, source_sizes: np.ndarray) -> None:
        """Write each row's label, entry of `source_sizes`, origin and digest."""
        for name, values in {"labels": np.array(self._labels, "<i8"), "source_sizes": source_sizes}.items():
            array = self._create_array(name, values.shape, values.shape, values.dtype.str)
            array[:] = values
        (self.directory / ORIGINS_FILE).write_text(json.dumps(self._origins, indent=0), newline="\n")
        np.array(self._image_digests, "<i8").tofile(self.directory / DIGESTS_FILE)

    def _build_splits(self) -> dict[SplitName, Split]:
        splits = {split: Split(shards=self._shard_writers[split].shards) for split in SPLITS}
        class_sizes = np.bincount(self._labels).tolist()
        for ((split, name), class_hash), size in zip(self._class_hashes.items(), class_sizes, strict=True):
            splits[split].classes.append(ImageClass(name=name, images=size, digest=class_hash.hexdigest()[:24]))
        return splits

    def _compute_fingerprint(self, splits: dict[SplitName, Split], source_sizes: np.ndarray) -> str:
        content = {
            "pixels": self._pixel_hash.hexdigest(),
            "source_sizes": hashlib.sha256(source_sizes.tobytes()).hexdigest(),
            "classes": {
                name: [[image_class.name, image_class.images] for image_class in split.classes]
                for name, split in splits.items()
            },
            "preprocessing": {
                key: value for key, value in self.preprocessing.to_dict().items() if key not in DECODING_KEYS
            },
        }
        return compute_json_digest(content)


def _get_min_format_version(preprocessing: Preprocessing) -> int:
    """Return the lowest format version that can represent `preprocessing`."""
    has_decoding_keys = bool(DECODING_KEYS & preprocessing.to_dict().keys())
    return FORMAT_VERSION if preprocessing.fit == "pad" or has_decoding_keys else 1


def compute_file_records(directory: Path) -> dict[str, FileRecord]:
    """Sync every file under `directory` to disk, and return each one's size and digest by relative path."""
    paths = sorted(path for path in directory.rglob("*") if path.is_file())
    names = [path.relative_to(directory).as_posix() for path in paths]
    return dict(zip(names, map_ahead(_sync_and_hash_file, paths), strict=True))


def _sync_and_hash_file(path: Path) -> FileRecord:
    with path.open("r+b") as file:
        os.fsync(file.fileno())  # so that the store survives a power failure once it is visible
    return FileRecord(size=path.stat().st_size, sha256=compute_file_digest(path))
