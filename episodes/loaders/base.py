"""The loaders' base class, which samples and prefetches batches on background threads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from episodes.augmentation.transforms import Augmenter, copy_to_device
from episodes.batch import Batch
from episodes.draws import Augment, AugmentationParameters, sample_augmentation_parameters
from episodes.loaders.decoded import DecodedImages
from episodes.sampler import EpisodeIndices, Sampler
from pipeline.images.formats import DECODE_ERRORS
from pipeline.images.preprocessing import Preprocessing
from pipeline.store import Store
from pipeline.utils.concurrency import map_ahead
from pipeline.utils.errors import FewshardError, format_truncated_list, get_error_message

CHUNK_IMAGES = 2**14  # sampled at a time, which amortises NumPy's per-call overhead over many steps
GPU_JOB_PIXELS = 2**23  # augmented at a time, which amortises the overhead of kernel launches


class LoadJob(NamedTuple):
    """The images that are fetched and augmented together: those of one or more steps, or one batch of rows."""

    rows: np.ndarray
    augmentation: AugmentationParameters
    episodes: EpisodeIndices | None = None  # None in `Loader.images`
    encoded_images: Sequence[np.ndarray] = ()  # each row's bytes, for the tar loaders
    decoded_images: DecodedImages | None = None  # where the rows are read from, unless they are encoded


type FetchFunction = Callable[[LoadJob], Any]


class Loader(ABC):
    """Loads augmented, normalised images from `splits` of `store` onto `device`.

    A subclass defines how rows are fetched. Several generators of one loader may be open concurrently.
    """

    description: str
    is_sequential = False  # whether `images` is fastest with rows in the order that the episodes first use them
    _thread_count = 1
    _max_job_pixels = 0  # consecutive steps are merged into one job, up to this size

    def __init__(
        self,
        store: Store,
        splits: Sequence[str],
        preprocessing: Preprocessing,
        augment: Augment,
        device: torch.device,
        cache_on_device: bool,
    ) -> None:
        self.store = store
        self.splits = tuple(splits)
        self.preprocessing = preprocessing
        self.augment = augment
        self.device = device
        self._cache_on_device = cache_on_device and device.type == "cuda"
        self._row_mask = np.zeros(store.class_starts[-1], bool)  # true for the rows that this loader can serve
        for rows in map(store.get_rows, splits):
            self._row_mask[rows.start : rows.stop] = True
        self.decoded_images: DecodedImages | None = None
        self._open_files()

    @cached_property
    def rows(self) -> np.ndarray:
        """Return the rows of the store that this loader can serve, in ascending order."""
        return np.flatnonzero(self._row_mask)

    def batches(
        self, sampler: Sampler, first: int, steps: int, per_step: int, rank_slice: slice = slice(None)
    ) -> Generator[Batch]:
        """Yield `steps` batches from `sampler`. Closing the generator stops its threads.

        Batch i holds `rank_slice` of the `per_step` episodes that start at the episode ID `first + i * per_step`.
        """
        self._validate_batch_arguments(sampler, per_step)
        # Counted from episode 0, since a resumed run finds the images that its start decoded.
        self._plan_reads((first + steps * per_step) * sampler.image_count)
        return self._generate_batches(sampler, first, steps, per_step, rank_slice)

    def _generate_batches(
        self, sampler: Sampler, first: int, steps: int, per_step: int, rank_slice: slice
    ) -> Generator[Batch]:
        decoded_images = self.decoded_images
        rank_start, rank_stop, _ = rank_slice.indices(per_step)
        episodes_per_batch = rank_stop - rank_start
        pixels_per_batch = episodes_per_batch * sampler.image_count * self.preprocessing.size**2
        episodes_per_job = episodes_per_batch * max(1, self._max_job_pixels // pixels_per_batch)
        episodes_per_chunk = per_step * max(1, CHUNK_IMAGES // (per_step * sampler.image_count))
        end_id = first + steps * per_step

        def sample_chunk_jobs(start_id: int) -> list[LoadJob]:
            episode_count = min(episodes_per_chunk, end_id - start_id)
            rank_indices = np.arange(episode_count).reshape(-1, per_step)[:, rank_start:rank_stop].ravel()
            episodes = sampler.sample_episodes(start_id, episode_count)[rank_indices]
            jobs = self._create_jobs(episodes, episodes_per_job)
            return [job._replace(decoded_images=decoded_images) for job in jobs]

        with (
            closing(map_ahead(sample_chunk_jobs, range(first, end_id, episodes_per_chunk), 1)) as chunks,  # type: ignore[type-var]
            closing(self._run_jobs(chain.from_iterable(chunks), episodes_per_job * sampler.image_count)) as results,
        ):
            for job, images in results:
                episodes = cast(EpisodeIndices, job.episodes)
                job_batch = Batch.from_indices(episodes, images.unflatten(0, episodes.rows.shape))
                yield from job_batch.split(episodes_per_batch)

    def images(self, rows: np.ndarray, batch: int) -> Generator[Tensor]:
        """Yield the images at `rows` in order, normalised but not augmented.

        Each tensor is channels-last [n, C, H, W], where n is `batch`, or less for the last one.
        """
        if batch < 1:
            raise FewshardError(f"`batch` must be at least 1 image, not {batch}.")
        rows = np.array(rows, np.int64)
        self._validate_rows(rows)
        decoded_images = None
        if self.augment.crop_from != "source":  # otherwise the decoded images are not the resized ones
            self._plan_reads(len(rows))
            decoded_images = self.decoded_images
        jobs = (
            LoadJob(rows[start : start + batch], AugmentationParameters(), decoded_images=decoded_images)
            for start in range(0, len(rows), batch)
        )
        with closing(self._run_jobs(jobs, batch)) as results:
            for _, images in results:
                yield images

    @abstractmethod
    def _open_files(self) -> None:
        """Verify and open the store's files, and set `description`."""

    def _plan_reads(self, image_count: int) -> None:  # noqa: B027
        """Prepare for reading `image_count` more images."""

    def _use_decoded_images(self, images: DecodedImages, location: str) -> str:
        """Read from `images` from now on. Return where they are: on the GPU if they fit, or else at `location`."""
        self.decoded_images = images
        if self.device.type == "cuda":
            self._max_job_pixels = GPU_JOB_PIXELS
        if not (self._cache_on_device and images.fits_on_device()):
            return location
        images.upload_pixels()
        return f"resident on {self.device}"

    def _create_fetch_function(self, max_job_images: int) -> FetchFunction:
        """Return the function that one generator runs on background threads, on jobs of up to `max_job_images`.

        It must not start a second OpenMP thread team, which would compete with the training step for cores.
        """
        return self._fetch_job

    def _fetch_job(self, job: LoadJob) -> Any:
        assert job.decoded_images
        return job.decoded_images.prefetch_images(job.rows, job.augmentation.source_boxes)

    def _finish_images(self, job: LoadJob, fetched: Any) -> Tensor:
        """Convert `fetched`, the fetch function's result for `job`, to model inputs, on the consumer's thread."""
        if job.decoded_images:
            return self._augmenter(job.decoded_images.finish_images(fetched), job.augmentation)
        return self._augmenter(copy_to_device(fetched, self.device), job.augmentation)

    @cached_property
    def _augmenter(self) -> Augmenter:
        return Augmenter(self.preprocessing, self.device)

    def _create_jobs(self, episodes: EpisodeIndices, episodes_per_job: int) -> list[LoadJob]:
        """Sample the augmentation of `episodes`, and divide them into jobs of `episodes_per_job`."""
        self._validate_rows(episodes.rows)
        augmentation = sample_augmentation_parameters(self.augment, episodes, self.store, self.preprocessing.size)
        episode_count, image_count = episodes.rows.shape
        jobs = []
        for start in range(0, episode_count, episodes_per_job):
            stop = start + episodes_per_job
            job_episodes = episodes[start:stop]
            job_augmentation = augmentation[start * image_count : stop * image_count]
            jobs.append(LoadJob(job_episodes.rows.ravel(), job_augmentation, job_episodes))
        return jobs

    def _run_jobs(self, jobs: Iterable[LoadJob], max_job_images: int) -> Generator[tuple[LoadJob, Tensor]]:
        """Yield each of `jobs` with its finished images, in order, while later jobs are prefetched."""
        fetch_images = self._create_fetch_function(max_job_images)

        def fetch_job(job: LoadJob) -> tuple[LoadJob, Any]:
            with self._explain_decode_errors(job.rows):
                return job, fetch_images(job)

        autocast_device = "cuda" if self.device.type == "cuda" else "cpu"
        with closing(map_ahead(fetch_job, jobs, self._thread_count)) as results:  # type: ignore[type-var]
            for job, fetched in results:
                with torch.autocast(autocast_device, enabled=False):
                    images = self._finish_images(job, fetched)
                yield job, images

    @contextmanager
    def _explain_decode_errors(self, rows: np.ndarray) -> Iterator[None]:
        try:
            yield
        except (*DECODE_ERRORS, MemoryError) as error:
            raise FewshardError(
                f"The loader could not read images of {self.store.location}, among rows "
                f"{format_truncated_list(rows)}: {type(error).__name__}: {get_error_message(error)}"
            ) from error

    def _validate_batch_arguments(self, sampler: Sampler, per_step: int) -> None:
        if per_step < 1:
            raise FewshardError(f"`per_step` must be at least 1 episode, not {per_step}.")
        if sampler.store.fingerprint != self.store.fingerprint:
            raise FewshardError(
                f"The sampler's store {sampler.store.path} differs from the loader's store {self.store.path}."
            )

    def _validate_rows(self, rows: np.ndarray) -> None:
        is_invalid = (rows < 0) | (rows >= len(self._row_mask)) | ~self._row_mask.take(rows, mode="clip")
        if is_invalid.any():
            raise FewshardError(
                f"The loader was opened for {' + '.join(self.splits)}, which does not hold rows "
                f"{format_truncated_list(rows[is_invalid])}. Open it for every split that is sampled."
            )
