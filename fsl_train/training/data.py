"""Batches of episodes for a user's own training loop."""

from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any

from episodes.batch import Batch
from episodes.draws import Augment
from episodes.loaders import open_loader
from episodes.sampler import EpisodeSampler, Shape
from fsl_train.runtime.device import select_device
from fsl_train.runtime.process import configure_process
from pipeline.locate import open_full_store
from pipeline.store import Store
from pipeline.utils.errors import FewshardError


def episodes(
    store: str | Path | Store | None = None,
    split: str = "train",
    *,
    way: int = 5,
    shot: int = 5,
    query: int = 15,
    steps: int,
    per_step: int = 1,
    first_step: int = 0,
    seed: int = 0,
    augment: Mapping[str, Any] | None = None,
    loader: str = "auto",
    device: str = "cpu",
) -> Generator[Batch]:
    """Yield `steps` batches of `per_step` episodes from `split` of `store`, starting at `first_step`.

    `way`, `shot`, `query` and `seed` select the episodes, which are those of `evaluate`. `augment` holds the keys of
    `Augment`. `loader` and `device` work as in `train`.
    """
    if steps < 0 or per_step < 1 or first_step < 0:
        raise FewshardError("per_step must be 1 or more, and steps and first_step cannot be negative.")
    configure_process()
    store = open_full_store(store)
    augmentation = Augment.parse(augment or {}, "augment")
    sampler = EpisodeSampler(store, [split], Shape(way, shot, query), seed)
    reader = open_loader(loader, store, [split], store.preprocessing, augmentation, select_device(device))
    return reader.batches(sampler, first_step * per_step, steps, per_step)
