"""Random access to a store's resized pixels, encoded samples and image digests."""

from collections.abc import Sequence

import numpy as np

from pipeline.store.manifest import DIGESTS_FILE, SPLITS, Shard, compute_image_digest, get_chunk_path
from pipeline.store.shards import read_index
from pipeline.store.store import Store


class PixelReader:
    """Reads the resized pixels of `splits` of `store` from memory-mapped chunks."""

    def __init__(self, store: Store, splits: Sequence[str]) -> None:
        preprocessing = store.preprocessing
        self.row_shape = (preprocessing.size, preprocessing.size, preprocessing.channels)
        self._chunk_rows = store.manifest.chunk_rows
        chunk_indices = self._list_chunk_indices(store, splits)
        paths = store.get_verified_paths(map(get_chunk_path, chunk_indices))
        self._chunks = {
            index: np.asarray(np.memmap(path, np.uint8, "r")).reshape(self._chunk_rows, *self.row_shape)
            for index, path in zip(chunk_indices, paths, strict=True)
        }

    def _list_chunk_indices(self, store: Store, splits: Sequence[str]) -> list[int]:
        chunk_indices: set[int] = set()
        for split in splits:
            if rows := store.get_rows(split):
                chunk_indices.update(range(rows[0] // self._chunk_rows, rows[-1] // self._chunk_rows + 1))
        return sorted(chunk_indices)

    def read(self, rows: np.ndarray) -> np.ndarray:
        """Return the pixels of `rows` as uint8 [rows, size, size, channels]."""
        pixels = np.empty((len(rows), *self.row_shape), np.uint8)
        chunk_indices, offsets = np.divmod(rows, self._chunk_rows)
        for chunk_index in np.unique(chunk_indices):
            mask = chunk_indices == chunk_index
            pixels[mask] = self._chunks[chunk_index][offsets[mask]]
        return pixels


class SampleReader:
    """Reads the encoded images of `splits` of `store` from memory-mapped shards, at the offsets in their indexes."""

    def __init__(self, store: Store, splits: Sequence[str]) -> None:
        self._shards: list[np.ndarray] = []
        self._locations = np.zeros((store.class_starts[-1], 4), np.int64)  # shard index, offset, size, is PNG
        for split in SPLITS:
            if split in splits:
                self._map_shards(store, store.manifest.splits[split].shards, store.get_rows(split).start)

    def _map_shards(self, store: Store, shards: Sequence[Shard], first_row: int) -> None:
        """Memory-map the consecutive `shards` of `store`, and record their samples' locations from `first_row` on."""
        tar_paths = store.get_verified_paths(shard.path for shard in shards)
        index_paths = store.get_verified_paths(shard.index for shard in shards)
        row = first_row
        for shard, tar_path, index_path in zip(shards, tar_paths, index_paths, strict=True):
            entries = read_index(index_path, shard.samples, tar_path.stat().st_size)
            shard_index = len(self._shards)
            locations = [(shard_index, offset, size, extension == "png") for extension, offset, size in entries]
            self._locations[row : row + len(locations)] = locations
            self._shards.append(np.asarray(np.memmap(tar_path, np.uint8, "r")))
            row += len(locations)

    @property
    def sizes(self) -> np.ndarray:
        """The size in bytes of each row's encoded image."""
        return self._locations[:, 2]

    def read(self, rows: np.ndarray) -> list[tuple[str, np.ndarray]]:
        """Return the extension and the encoded bytes of each of `rows`."""
        return [
            ("png" if is_png else "jpg", self._shards[shard_index][offset : offset + size])
            for shard_index, offset, size, is_png in self._locations[rows].tolist()
        ]


def read_image_digests(store: Store, split: str) -> np.ndarray:
    """Return `compute_image_digest` of each row of `split` of `store`. It is empty for episode shards without any."""
    rows = np.array(store.get_rows(split), np.int64)
    if DIGESTS_FILE in store.manifest.files:
        return np.fromfile(store.get_verified_path(DIGESTS_FILE), "<i8")[rows]
    samples = [] if store.is_episode_shards else SampleReader(store, [split]).read(rows)
    return np.array([compute_image_digest(encoded.data) for _, encoded in samples], np.int64)
