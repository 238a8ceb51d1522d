"""The tar loaders' base class, which streams encoded images from shards, or decodes them all once."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import ClassVar

import numpy as np
import PIL
from torch import Tensor

from episodes.cropping.pyramid import PyramidLayout
from episodes.draws import AugmentationParameters
from episodes.episode_file import read_shards_episode_file
from episodes.loaders.base import Loader, LoadJob
from episodes.loaders.decoded import DecodedImages, ResizedImages, SourceImages
from episodes.loaders.disk_cache import open_cached_array
from pipeline.store.manifest import SPLITS, Shard
from pipeline.store.readers import SampleReader
from pipeline.utils.checksums import compute_json_digest
from pipeline.utils.concurrency import map_ahead
from pipeline.utils.console import logger, show_progress
from pipeline.utils.errors import FewshardError
from pipeline.utils.filesystem import get_cache_directory

MIN_READS_PER_IMAGE = 1.5  # on average; with fewer, decoding everything once is slower than streaming
DECODE_CHUNK_PIXELS = 2**22  # of source images that are decoded in one call
MAX_CHUNK_IMAGES = 256
CACHE_LAYOUT_VERSION = 1  # a change to what the cached files hold must change this

type EncodedImages = list[np.ndarray]  # each image's bytes
type RowStream = Iterator[tuple[int, np.ndarray]]  # each image's row and bytes


class TarLoader(Loader):
    """Reads a store's shards by random access, and episode shards sequentially. A subclass decodes the images."""

    library: ClassVar[str]

    def _open_files(self) -> None:
        self._planned_reads = 0
        self.is_sequential = self.store.is_episode_shards
        if self.is_sequential:
            self._episode_rows = read_shards_episode_file(self.store).rows
            # Episode shards hold only the rows that their episodes use.
            row_count = len(self._row_mask)
            self._row_mask &= np.bincount(self._episode_rows.ravel(), minlength=row_count)[:row_count] > 0
        else:
            self._reader = SampleReader(self.store, self.splits)

    @abstractmethod
    def _read_episode_shard(
        self, tar_path: Path, index_path: Path, episode_count: int, image_count: int
    ) -> Iterator[EncodedImages]:
        """Yield the `episode_count` episodes of `image_count` images in `tar_path`, using the library's own reader."""

    @abstractmethod
    def _decode_all(self, jobs: Iterable[LoadJob], max_job_images: int, resize: bool) -> Iterator[bytes]:
        """Yield the images of `jobs` in order: with `resize` as pixels, and otherwise as pyramids."""

    def _plan_reads(self, image_count: int) -> None:
        threshold = MIN_READS_PER_IMAGE * len(self.rows)
        crosses_threshold = self._planned_reads < threshold <= self._planned_reads + image_count
        self._planned_reads += image_count
        if crosses_threshold and not self.is_sequential:
            self._open_decoded_images()

    def _open_decoded_images(self) -> None:
        rows = self.rows
        preprocessing = self.preprocessing
        resize = self.augment.crop_from != "source"
        layout = PyramidLayout(self.store.source_sizes[rows], preprocessing.channels)
        shape = (len(rows), preprocessing.size, preprocessing.size, preprocessing.channels)
        byte_count = math.prod(shape) if resize else layout.byte_count
        cached = open_cached_array(self._get_cache_path(resize), byte_count, partial(self._generate_chunks, resize))
        if cached is None:
            logger.warning(f"There is no room for {byte_count / 1e6:,.0f} MB of decoded images, so they are streamed.")
            return
        pixels, location = cached
        images: DecodedImages
        if resize:
            resized = pixels.reshape(shape)
            images = ResizedImages(lambda batch: resized[rows.searchsorted(batch)], rows, preprocessing, self.device)
        else:
            images = SourceImages(pixels, layout, rows, preprocessing, self.device)
        self.description = f"{self.library}, decoded once, {self._use_decoded_images(images, location)}"

    def _get_cache_path(self, resize: bool) -> Path:
        manifest = self.store.manifest
        shards = [shard for split in SPLITS if split in self.splits for shard in manifest.splits[split].shards]
        key = {
            "layout": CACHE_LAYOUT_VERSION,
            "shards": [manifest.files[shard.path].sha256 for shard in shards],
            "decoder": self._describe_decoder(),
            "preprocessing": self.preprocessing.to_dict() if resize else self.preprocessing.channels,
        }
        return get_cache_directory() / "decoded" / f"{self.store.fingerprint[:12]}-{compute_json_digest(key)[:20]}"

    def _describe_decoder(self) -> str:
        """Return what decides the decoded values, besides the shards and the preprocessing."""
        return f"Pillow {PIL.__version__}"

    def _generate_chunks(self, resize: bool) -> Iterator[bytes]:
        rows = self.rows
        chunk_size = max(1, int(DECODE_CHUNK_PIXELS // self.store.source_sizes[rows].prod(1).mean()))
        chunk_size = min(chunk_size, MAX_CHUNK_IMAGES)
        with show_progress("decode", len(rows), "images") as advance:

            def generate_jobs() -> Iterator[LoadJob]:
                for start in range(0, len(rows), chunk_size):
                    job = LoadJob(rows[start : start + chunk_size], AugmentationParameters())
                    yield job._replace(encoded_images=self._read_by_offset(job))
                    advance(len(job.rows))

            with self._explain_decode_errors(rows):
                yield from self._decode_all(generate_jobs(), chunk_size, resize)

    def _run_jobs(self, jobs: Iterable[LoadJob], max_job_images: int) -> Generator[tuple[LoadJob, Tensor]]:
        read_images = self._create_sequential_reader() if self.is_sequential else self._read_by_offset

        def attach_images(job: LoadJob) -> LoadJob:
            return job if job.decoded_images else job._replace(encoded_images=read_images(job))

        with (
            closing(map_ahead(attach_images, jobs, 1)) as jobs_with_images,  # type: ignore[type-var]
            closing(super()._run_jobs(jobs_with_images, max_job_images)) as results,
        ):
            yield from results

    def _read_by_offset(self, job: LoadJob) -> EncodedImages:
        return [encoded_image for _, encoded_image in self._reader.read(job.rows)]

    def _create_sequential_reader(self) -> Callable[[LoadJob], EncodedImages]:
        """Return a function that reads consecutive jobs from one stream, which starts at the first job's episode."""
        stream: RowStream | None = None

        def read_images(job: LoadJob) -> EncodedImages:
            nonlocal stream
            if stream is None:
                first_id = 0 if job.episodes is None else int(job.episodes.episode_ids[0])
                stream = self._stream_rows(first_id)
            # Every occurrence of a row is the same image, so the next occurrence in the stream serves.
            return [_read_next_occurrence(stream, row) for row in job.rows.tolist()]

        return read_images

    def _stream_rows(self, first_id: int) -> RowStream:
        """Yield the row and bytes of every image from the episode ID `first_id` on, wrapping around indefinitely."""
        shards = self.store.manifest.episodes or []
        shard_starts = itertools.accumulate((shard.samples for shard in shards), initial=0)
        skip_count = first_id % len(self._episode_rows)
        for shard, shard_start in itertools.cycle(zip(shards, shard_starts, strict=False)):
            if skip_count < shard.samples:
                yield from self._stream_shard_rows(shard, shard_start, skip_count)
            skip_count = max(0, skip_count - shard.samples)

    def _stream_shard_rows(self, shard: Shard, shard_start: int, skip_count: int) -> RowStream:
        """Yield the images of `shard`, whose first episode ID is `shard_start`, after `skip_count` episodes."""
        tar_path, index_path = self.store.get_verified_paths([shard.path, shard.index])
        episode_rows = self._episode_rows[shard_start : shard_start + shard.samples]
        episode_images = self._read_episode_shard(tar_path, index_path, shard.samples, episode_rows.shape[1])
        try:
            episodes = zip(episode_rows, episode_images, strict=True)
            for rows, encoded_images in itertools.islice(episodes, skip_count, None):
                yield from zip(rows.tolist(), encoded_images, strict=True)
        except (ValueError, RuntimeError) as error:
            raise FewshardError(f"{tar_path} does not hold the episodes that its manifest lists.") from error


def _read_next_occurrence(stream: RowStream, target_row: int) -> np.ndarray:
    """Advance `stream` to the next occurrence of `target_row`, and return that image's bytes."""
    return next(encoded_image for row, encoded_image in stream if row == target_row)
