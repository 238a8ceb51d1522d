"""Scores fixed episodes: each image is embedded once, then episodes are scored in batches."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from episodes.loaders.base import Loader
from episodes.sampler import EpisodeIndices
from fsl_train.evaluation.embeddings import (
    allocate_embedding_buffer,
    embed_batches,
    load_cached_features,
    should_cache_features,
)
from fsl_train.evaluation.statistics import compute_mean_ci95
from fsl_train.models.model import FewShotModel
from fsl_train.runtime.device import DeviceConfig


@dataclass(frozen=True)
class Scores:
    """The results of a set of E episodes."""

    accuracies: np.ndarray  # [E], in percent
    losses: np.ndarray  # [E]
    predictions: np.ndarray  # [E, queries]

    @property
    def accuracy(self) -> float:
        """The mean accuracy, in percent."""
        return float(self.accuracies.mean())

    @property
    def ci95(self) -> float:
        """Half the width of the 95% interval of `accuracy`."""
        return compute_mean_ci95(self.accuracies)

    @property
    def loss(self) -> float:
        """The mean loss."""
        return float(self.losses.mean())

    def get_true_and_predicted_classes(self, episodes: EpisodeIndices) -> tuple[np.ndarray, np.ndarray]:
        """Return the store's label of every query in the scored `episodes`, and that of its predicted class."""
        true_classes = np.take_along_axis(episodes.classes, _get_query_labels(episodes), 1)
        predicted_classes = np.take_along_axis(episodes.classes, self.predictions, 1)
        return true_classes.ravel(), predicted_classes.ravel()


@torch.no_grad()
def score_episodes(
    model: FewShotModel,
    loader: Loader,
    episode_sets: Sequence[EpisodeIndices],
    device_config: DeviceConfig,
    advance: Callable[[float], None] = lambda _: None,
) -> list[Scores]:
    """Return the scores of `model` on each of `episode_sets`, with images from `loader`, on `device_config`.

    `advance` receives increments of progress, which sum to the episode count.
    """
    model.eval()
    sampled_rows = np.concatenate([episodes.rows.ravel() for episodes in episode_sets])
    rows = np.flatnonzero(np.bincount(sampled_rows))
    if loader.is_sequential:  # it reads rows in the order of their first use
        first_uses = np.unique(sampled_rows, return_index=True)[1]
        rows = rows[first_uses.argsort()]
    index_by_row = np.zeros(sampled_rows.max() + 1, np.int64)
    index_by_row[rows] = np.arange(len(rows))

    episode_count = sum(len(episodes.rows) for episodes in episode_sets)
    progress_per_image = episode_count / (len(rows) + sampled_rows.size * model.head.cost)

    def advance_embedding(image_count: float) -> None:
        advance(image_count * progress_per_image)

    def advance_scoring(image_count: int) -> None:
        advance(image_count * model.head.cost * progress_per_image)

    with device_config.autocast():
        with closing(_embed_rows(model, loader, rows, device_config, advance_embedding)) as batches:
            embeddings = _concatenate_batches(batches, len(rows))
        return [
            _score_set(model, embeddings, index_by_row[episodes.rows], episodes, device_config.device, advance_scoring)
            for episodes in episode_sets
        ]


def _get_query_labels(episodes: EpisodeIndices) -> np.ndarray:
    return episodes.labels[:, episodes.way * episodes.shot :]


def _embed_rows(
    model: FewShotModel, loader: Loader, rows: np.ndarray, device_config: DeviceConfig, advance: Callable[[float], None]
) -> Generator[Tensor]:
    """Yield the embeddings of `rows` in batches, from the feature cache if that is faster."""
    batch_size = device_config.get_embedding_batch_size(loader.preprocessing)
    if should_cache_features(model, loader, len(rows)):
        get_features = load_cached_features(
            model, loader, device_config, lambda image_count: advance(image_count * len(rows) / len(loader.rows))
        )
        for start in range(0, len(rows), batch_size):
            yield model.embed_features(get_features(rows[start : start + batch_size]))
        return
    with closing(loader.images(rows, batch_size)) as batches:
        for embeddings in embed_batches(model, batches, device_config):
            yield embeddings
            advance(len(embeddings))


def _concatenate_batches(batches: Generator[Tensor], row_count: int) -> Tensor:
    """Copy `batches`, which have `row_count` rows in total, into one buffer."""
    buffer = torch.empty(0)
    offset = 0
    for batch in batches:
        if offset == 0:
            buffer = allocate_embedding_buffer(row_count, batch)
        buffer[offset : offset + len(batch)] = batch
        offset += len(batch)
    return buffer


def _score_set(
    model: FewShotModel,
    embeddings: Tensor,
    embedding_indices: np.ndarray,
    episodes: EpisodeIndices,
    device: torch.device,
    advance: Callable[[int], None],
) -> Scores:
    """Score `episodes`, whose images are at `embedding_indices` [E, images] of `embeddings`."""
    labels = torch.from_numpy(_get_query_labels(episodes)).to(device)
    indices = torch.from_numpy(embedding_indices).to(embeddings.device)
    chunk_size = max(1, model.head.test_batch_values // (indices.shape[1] * embeddings[0].numel()))
    # Filled in place: small results allocated between large temporaries would keep the heap from reusing them.
    predictions = torch.empty_like(labels)
    losses = torch.empty(len(labels), device=device)
    for start in range(0, len(labels), chunk_size):
        chunk = slice(start, start + chunk_size)
        chunk_indices = indices[chunk]
        chunk_embeddings = embeddings.index_select(0, chunk_indices.flatten()).to(device)
        logits = model.compute_logits(chunk_embeddings.unflatten(0, chunk_indices.shape), episodes.way, episodes.shot)
        predictions[chunk] = logits.argmax(-1)
        losses[chunk] = model.head.loss(logits, labels[chunk])
        advance(chunk_indices.numel())
    accuracies = 100 * (predictions == labels).double().mean(1)
    return Scores(accuracies.cpu().numpy(), losses.double().cpu().numpy(), predictions.cpu().numpy())
