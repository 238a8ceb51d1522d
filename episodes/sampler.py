"""Selects each episode's images, as a pure function of store, splits, shape, seed, stream and episode ID."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from episodes.rng import CounterRng, sample_without_replacement
from pipeline.store import Store
from pipeline.utils.errors import FewshardError, format_truncated_list


@dataclass(frozen=True)
class Shape:
    """The size of an episode: `way` classes, with `shot` support images and `query` query images per class."""

    way: int
    shot: int
    query: int

    @property
    def image_count(self) -> int:
        """Return the number of support and query images in one episode."""
        return self.way * (self.shot + self.query)

    def __str__(self) -> str:
        return f"{self.way}-way {self.shot}-shot {self.query}-query"


@dataclass(frozen=True, eq=False)
class EpisodeIndices:
    """E episodes of n images: the support images class by class, then the shuffled queries. Arrays are int64."""

    rows: np.ndarray  # [E, n], rows of the store
    labels: np.ndarray  # [E, n]
    classes: np.ndarray  # [E, way], the store's label for each of the episode's labels
    episode_ids: np.ndarray  # [E]
    way: int  # 0 for the batches of `ClassBatchSampler`, as is `shot`
    shot: int
    rng: CounterRng

    def __getitem__(self, index: slice | np.ndarray) -> EpisodeIndices:
        return replace(
            self,
            rows=self.rows[index],
            labels=self.labels[index],
            classes=self.classes[index],
            episode_ids=self.episode_ids[index],
        )

    def sample_uniform(self, purpose: str, counters: np.ndarray | None = None) -> np.ndarray:
        """Return one value in [0, 1) per image for `purpose`, as [E * n].

        Images of one episode with equal `counters` get equal values. The default is each image's index in its episode.
        """
        if counters is None:
            counters = np.arange(self.rows.shape[1])
        bits = self.rng.generate_bits(purpose, self.episode_ids[:, None], counters)
        return (bits >> np.uint64(11)).ravel() * 2.0**-53


class Sampler(ABC):
    """An infinite sequence of episodes from `splits` of `store`, with random access by episode ID."""

    image_count: int  # per episode
    class_count: int
    left_out: Sequence[str] = ()  # the names of classes that are excluded for having too few images

    def __init__(self, store: Store, splits: Sequence[str], seed: int, stream: str) -> None:
        self.store = store
        self.splits = tuple(splits)
        self._rng = CounterRng(seed, self.splits, stream)
        self._classes = np.array(sorted({label for split in splits for label in store.get_labels(split)}), np.int64)
        self._split_description = f"the {' + '.join(splits)} split of {store.path}"
        if not len(self._classes):
            raise FewshardError(f"There are no classes in {self._split_description}. Choose another split or store.")

    @abstractmethod
    def sample_episodes(self, first_id: int, episode_count: int) -> EpisodeIndices:
        """Return `episode_count` consecutive episodes, starting at the episode ID `first_id`."""


class EpisodeSampler(Sampler):
    """Samples classes, and then images of each class, uniformly and without replacement."""

    def __init__(self, store: Store, splits: Sequence[str], shape: Shape, seed: int, stream: str = "") -> None:
        super().__init__(store, splits, seed, stream)
        self.shape = shape
        self._validate_shape()
        self._exclude_small_classes()
        self.image_count = shape.image_count
        self.class_count = len(self._classes)

    def sample_episodes(self, first_id: int, episode_count: int) -> EpisodeIndices:
        """Return `episode_count` consecutive episodes, starting at the episode ID `first_id`."""
        shape = self.shape
        episode_ids = np.arange(first_id, first_id + episode_count)
        classes = self._sample_classes(episode_ids)
        rows = self._sample_rows(episode_ids, classes)
        support_rows = rows[..., : shape.shot].reshape(episode_count, shape.way * shape.shot)
        support_labels = np.tile(np.arange(shape.way).repeat(shape.shot), (episode_count, 1))
        query_rows = rows[..., shape.shot :].reshape(episode_count, shape.way * shape.query)
        # Queries are shuffled, so that a query's index does not leak its label to a model.
        query_order = self._rng.generate_permutation("queries", episode_ids, shape.way * shape.query)
        return EpisodeIndices(
            rows=np.hstack([support_rows, np.take_along_axis(query_rows, query_order, axis=1)]),
            labels=np.hstack([support_labels, query_order // shape.query]),
            classes=np.ascontiguousarray(classes),
            episode_ids=episode_ids,
            way=shape.way,
            shot=shape.shot,
            rng=self._rng,
        )

    def _sample_classes(self, episode_ids: np.ndarray) -> np.ndarray:
        """Return the store's labels of the classes of `episode_ids`, as [E, way]."""
        bits = self._rng.generate_bits("classes", episode_ids, np.arange(self.shape.way)[:, None])
        return self._classes[sample_without_replacement(bits, self.class_count).T]

    def _sample_rows(self, episode_ids: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """Return the rows that `episode_ids` take from `classes` [E, way], as [E, way, shot + query]."""
        image_indices = np.arange(self.shape.shot + self.shape.query)
        counters = np.arange(self.shape.way) << 32 | image_indices[:, None, None]
        bits = self._rng.generate_bits("images", episode_ids[:, None], counters)
        offsets = sample_without_replacement(bits, self.store.class_sizes[classes])
        return (self.store.class_starts[classes] + offsets).transpose(1, 2, 0)

    def _validate_shape(self) -> None:
        shape = self.shape
        if shape.way < 2 or shape.shot < 1 or shape.query < 1:
            raise FewshardError(f"A {shape} episode is invalid: it needs at least 2 ways, 1 shot and 1 query.")
        class_count = len(self._classes)
        if shape.way > class_count:
            hint = "Lower the way." if class_count > 1 else "Choose a split or a store with 2 classes or more."
            raise FewshardError(
                f"A {shape} episode needs {shape.way} classes, and {self._split_description} has {class_count}. {hint}"
            )

    def _exclude_small_classes(self) -> None:
        """Move classes with fewer than shot + query images to `left_out`, or raise an error if that is not allowed."""
        store = self.store
        class_sizes = store.class_sizes[self._classes]
        required_size = self.shape.shot + self.shape.query
        small_classes = self._classes[class_sizes < required_size]
        # Excluding a class would change a benchmark, so only a store of a user's own images may lose any.
        required_class_count = len(class_sizes) if store.is_benchmark else self.shape.way
        max_size = np.sort(class_sizes)[-required_class_count]
        if max_size < required_size:
            size_list = format_truncated_list(
                f"{store.classes[label].name} has {store.class_sizes[label]}" for label in small_classes
            )
            hint = f"Lower shot + query to {max_size} or less." if max_size > 1 else "Add images."
            raise FewshardError(
                f"A {self.shape} episode needs {required_size} images of a class, and {len(small_classes):,} of the "
                f"{len(class_sizes):,} classes in {self._split_description} have fewer: {size_list}. {hint}"
            )
        self.left_out = [store.classes[label].name for label in small_classes]
        self._classes = self._classes[class_sizes >= required_size]


class ClassBatchSampler(Sampler):
    """Samples batches of `batch` images for standard classification. Each batch counts as one episode.

    Each epoch is a new permutation of the images, and its incomplete last batch is dropped.
    """

    def __init__(self, store: Store, splits: Sequence[str], batch: int, seed: int, stream: str = "") -> None:
        super().__init__(store, splits, seed, stream)
        self._rows = np.concatenate([np.arange(*store.class_starts[label : label + 2]) for label in self._classes])
        row_count = len(self._rows)
        if not 1 <= batch <= row_count:
            raise FewshardError(
                f"A batch size of {batch:,} is invalid: {self._split_description} has {row_count:,} images. "
                f"Choose a batch size from 1 to {row_count:,}."
            )
        self.image_count = batch
        self.class_count = len(self._classes)
        self.batches_per_epoch = row_count // batch
        self._labels = np.arange(self.class_count).repeat(store.class_sizes[self._classes])
        self._get_epoch_permutation = lru_cache(maxsize=2)(self._generate_epoch_permutation)

    def sample_episodes(self, first_id: int, episode_count: int) -> EpisodeIndices:
        """Return `episode_count` consecutive batches, starting at the batch with the episode ID `first_id`."""
        episode_ids = np.arange(first_id, first_id + episode_count)
        indices = np.empty((episode_count, self.image_count), np.int64)
        for batch_indices, episode_id in zip(indices, episode_ids.tolist(), strict=True):
            epoch, batch_index = divmod(episode_id, self.batches_per_epoch)
            start = batch_index * self.image_count
            batch_indices[:] = self._get_epoch_permutation(epoch)[start : start + self.image_count]
        return EpisodeIndices(
            rows=self._rows[indices],
            labels=self._labels[indices],
            classes=np.empty((episode_count, 0), np.int64),
            episode_ids=episode_ids,
            way=0,
            shot=0,
            rng=self._rng,
        )

    def _generate_epoch_permutation(self, epoch: int) -> np.ndarray:
        return self._rng.generate_permutation("epoch", np.array([epoch]), len(self._rows))[0]
