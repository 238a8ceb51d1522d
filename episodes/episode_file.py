"""Episode files: the rows and labels of a fixed sequence of episodes, tied to a store's fingerprint."""

import io
import json
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import PositiveInt

from episodes.sampler import EpisodeIndices, EpisodeSampler, Sampler, Shape
from pipeline.locate import open_store
from pipeline.remote import is_url, open_remote
from pipeline.remote.cache import RemoteUnavailableError, get_document_cache_path, read_cached_document
from pipeline.store import Store
from pipeline.store.manifest import EPISODE_FILE, SplitName, check_version
from pipeline.utils.checksums import CHECKSUM_BYTES, append_checksum, is_checksum_valid
from pipeline.utils.config import BaseConfig
from pipeline.utils.errors import FewshardError

FORMAT_VERSION = 1
ARRAY_DTYPE = "<u4"
MAX_IMAGES = 2**28  # over all episodes, counting repeats
MAX_MEMBER_BYTES = 4 * MAX_IMAGES + 1024  # of one uncompressed array, with its .npy header
CHUNK_IMAGES = 2**18  # sampled or validated at a time


class EpisodeFileHeader(BaseConfig):
    """The store and the sampler settings that an episode file was created from."""

    format_version: int = FORMAT_VERSION
    fingerprint: str
    split: SplitName
    way: PositiveInt
    shot: PositiveInt
    query: PositiveInt
    episodes: PositiveInt
    seed: int

    @property
    def shape(self) -> Shape:
        """Return the shape of every episode in the file."""
        return Shape(self.way, self.shot, self.query)


@dataclass(frozen=True, eq=False)
class EpisodeFile:
    """A decoded episode file. `EpisodeFileSampler` validates its rows and labels against a store."""

    header: EpisodeFileHeader
    rows: np.ndarray  # uint32 [episodes, images], in the order of `EpisodeIndices`
    labels: np.ndarray
    location: str
    checksum: str
    shards: Store | None = None  # the episode shards that contain this file, if any

    def require_options(self, **options: object) -> None:
        """Raise an error if one of `options` is neither None nor equal to the header's field of that name."""
        for key, requested in options.items():
            actual = getattr(self.header, key)
            if requested not in (None, actual):
                raise FewshardError(f"{self.location} was frozen with --{key} {actual}, not {requested}. Omit --{key}.")


def encode_episode_file(store: Store, header: EpisodeFileHeader) -> bytes:
    """Sample the episodes that `header` describes from `store`, and return the bytes of their episode file."""
    sampler = EpisodeSampler(store, [header.split], header.shape, header.seed)
    max_episodes = MAX_IMAGES // sampler.image_count
    if header.episodes > max_episodes:
        raise FewshardError(
            f"An episode file holds at most {max_episodes:,} {header.shape} episodes, not {header.episodes:,}."
        )
    rows = np.empty((header.episodes, sampler.image_count), ARRAY_DTYPE)
    labels = np.empty_like(rows)
    chunk_size = _get_chunk_size(header.shape)
    for start in range(0, header.episodes, chunk_size):
        episodes = sampler.sample_episodes(start, min(chunk_size, header.episodes - start))
        rows[start : start + chunk_size] = episodes.rows
        labels[start : start + chunk_size] = episodes.labels
    buffer = io.BytesIO()
    np.savez_compressed(buffer, header=np.array(json.dumps(header.to_dict()).encode()), rows=rows, labels=labels)
    return append_checksum(buffer)


def decode_episode_file(data: bytes, location: str, shards: Store | None = None) -> EpisodeFile:
    """Verify and parse the episode file `data`, read from `location`, which is in `shards` if that is not None."""
    corrupt_error = FewshardError(f"{location} is corrupt, or is not an episode file. Pull or freeze it again.")
    if not is_checksum_valid(data):
        raise corrupt_error
    try:
        with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
            if any(member.file_size > MAX_MEMBER_BYTES for member in arrays.zip.infolist()):
                raise corrupt_error
            header_fields = json.loads(arrays["header"].item())
            check_version(location, header_fields["format_version"], FORMAT_VERSION)
            header = EpisodeFileHeader.parse(header_fields, location)
            rows = arrays["rows"]
            labels = arrays["labels"]
    except ValueError, KeyError, TypeError, OSError, MemoryError, zipfile.BadZipFile:
        raise corrupt_error from None
    expected_shape = (header.episodes, header.shape.image_count)
    if any(array.dtype != ARRAY_DTYPE or array.shape != expected_shape for array in (rows, labels)):
        raise corrupt_error
    checksum = data[-CHECKSUM_BYTES:].decode()
    return EpisodeFile(header, rows, labels, location, checksum, shards)


def open_episode_file(location: str | Path) -> EpisodeFile:
    """Open the episode file or the directory of episode shards at `location`, which is a path or a URL."""
    if is_url(location):
        return _open_remote_episode_file(location)
    path = Path(location)
    if not path.exists():
        raise FewshardError(f"There is no episode file {path}. Create one with `fewshard freeze`.")
    if path.is_dir():
        return _open_episode_shards(path)
    return decode_episode_file(path.read_bytes(), str(path.resolve()))


def _open_remote_episode_file(url: str | Path) -> EpisodeFile:
    """Open `url` as episode shards, unless it is a cached episode file or has no manifest."""
    remote = open_remote(url)
    if not get_document_cache_path(remote, "").exists():
        with suppress(RemoteUnavailableError):
            return _open_episode_shards(url)
    decode = partial(decode_episode_file, location=remote.location)
    return decode(read_cached_document(remote, "", decode))


def _open_episode_shards(location: str | Path) -> EpisodeFile:
    shards = open_store(location)
    if not shards.is_episode_shards:
        raise FewshardError(f"{shards.location} is a store. Pass it to --store, or freeze episodes from it.")
    episode_file = read_shards_episode_file(shards)
    episode_count = sum(shard.samples for shard in shards.manifest.episodes or ())
    if episode_count != episode_file.header.episodes:
        raise FewshardError(
            f"The shards of {shards.location} hold {episode_count:,} episodes, and its episode file lists "
            f"{episode_file.header.episodes:,}. Freeze them again."
        )
    return episode_file


def read_shards_episode_file(shards: Store) -> EpisodeFile:
    """Verify and decode the episode file inside the episode shards `shards`."""
    [path] = shards.get_verified_paths([EPISODE_FILE])
    return decode_episode_file(path.read_bytes(), shards.location, shards)


def _get_chunk_size(shape: Shape) -> int:
    """Return how many episodes of `shape` to sample or validate at a time."""
    return max(1, CHUNK_IMAGES // shape.image_count)


class EpisodeFileSampler(Sampler):
    """Serves the episodes of `episode_file`, which must have been frozen from `store`.

    Episode IDs past the file's end wrap around, with new augmentation. Callers decide whether to allow that.
    """

    def __init__(self, episode_file: EpisodeFile, store: Store) -> None:
        header = episode_file.header
        if store.fingerprint != header.fingerprint:
            raise FewshardError(
                f"{episode_file.location} was frozen from another store ({header.fingerprint[:12]}) than "
                f"{store.location} ({store.fingerprint[:12]}). Pass the matching store to --store."
            )
        super().__init__(episode_file.shards or store, [header.split], header.seed, stream="")
        self.episode_file = episode_file
        self.shape = header.shape
        self.image_count = header.shape.image_count
        self.class_count = len(self._classes)
        self._class_by_row = np.arange(len(store.classes)).repeat(store.class_sizes)
        if not self._is_file_valid(store.get_rows(header.split)):
            raise FewshardError(
                f"{episode_file.location} does not hold {self.shape} episodes of the {header.split} split."
            )

    def sample_episodes(self, first_id: int, episode_count: int) -> EpisodeIndices:
        """Return `episode_count` consecutive episodes of the file, starting at the episode ID `first_id`."""
        shape = self.shape
        episode_ids = np.arange(first_id, first_id + episode_count)
        file_indices = episode_ids % len(self.episode_file.rows)
        rows = self.episode_file.rows[file_indices].astype(np.int64)
        first_support_rows = rows[:, : shape.way * shape.shot : shape.shot]  # one per class
        return EpisodeIndices(
            rows=rows,
            labels=self.episode_file.labels[file_indices].astype(np.int64),
            classes=np.ascontiguousarray(self._class_by_row[first_support_rows]),
            episode_ids=episode_ids,
            way=shape.way,
            shot=shape.shot,
            rng=self._rng,
        )

    def _is_file_valid(self, split_rows: range) -> bool:
        """Return whether the file, which is untrusted input, holds only valid episodes of `split_rows`."""
        rows = self.episode_file.rows
        if rows.min() < split_rows.start or rows.max() >= split_rows.stop:
            return False
        if self.episode_file.labels.max() >= self.shape.way:
            return False
        chunk_size = _get_chunk_size(self.shape)
        chunks = (self.sample_episodes(start, chunk_size) for start in range(0, len(rows), chunk_size))
        return all(map(self._are_episodes_valid, chunks))

    def _are_episodes_valid(self, episodes: EpisodeIndices) -> bool:
        """Return whether the labels of `episodes` are correct and balanced, and no episode repeats a row or a class."""
        support_labels, query_labels = np.split(episodes.labels, [episodes.way * episodes.shot], axis=1)
        labels = np.arange(episodes.way)
        return bool(
            (self._class_by_row[episodes.rows] == np.take_along_axis(episodes.classes, episodes.labels, 1)).all()
            and (support_labels == labels.repeat(episodes.shot)).all()
            and (np.sort(query_labels) == labels.repeat(self.shape.query)).all()
            and np.diff(np.sort(episodes.rows)).all()
            and np.diff(np.sort(episodes.classes)).all()
        )
