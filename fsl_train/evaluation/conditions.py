"""The test conditions that every result reports, since each can change an accuracy by several points."""

from dataclasses import asdict, dataclass
from typing import Any

from fsl_train.models.backbones.timm import get_pretraining_warnings, is_pretrained
from fsl_train.models.methods import METHODS
from fsl_train.recipes.schema import Recipe
from pipeline.store import Store


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """The base class of every result that has an accuracy or a prediction."""

    transductive: bool  # a query's prediction depends on the other queries
    outside_data: bool  # the backbone was pretrained elsewhere
    test_time_augmentation: bool  # flip averaging
    partial: bool  # the store lacks some of its benchmark's images


def get_conditions(recipe: Recipe, store: Store | None = None) -> dict[str, Any]:
    """Return the fields of `Conditions` for a model of `recipe`, tested on `store`."""
    conditions = Conditions(
        transductive=METHODS[recipe.method].transductive,
        outside_data=is_pretrained(recipe.backbone),
        test_time_augmentation=bool(recipe.flip_average),
        partial=store is not None and store.manifest.source.partial is not None,
    )
    return asdict(conditions)


def describe_conditions(recipe: Recipe, store: Store | None = None) -> list[str]:
    """Return a sentence for each condition of `recipe`, and each property of `store`, that affects an accuracy."""
    notes = get_pretraining_warnings(recipe.backbone)
    if METHODS[recipe.method].transductive:
        notes.append(f"Transductive: {recipe.method} classifies each query with the help of the other queries.")
    if recipe.flip_average:
        notes.append("Test-time augmentation: each image's features are averaged with its mirror image's.")
    if store is not None:
        notes += _describe_store(store, recipe.images.resize)
    return notes


def _describe_store(store: Store, resize: int) -> list[str]:
    manifest = store.manifest
    notes = []
    if manifest.source.partial:
        notes.append(f"The store is partial ({manifest.source.partial}), so this is not the published benchmark.")
    if manifest.source_side < resize:
        notes.append(f"Most images were enlarged, from about {manifest.source_side} to {resize} px.")
    group_count = store.audit.count_stored_groups() if not store.is_benchmark and store.audit else 0
    if group_count:
        notes.append(
            f"The store holds {group_count:,} groups of near-identical images, which can make an accuracy too high. "
            "Its audit lists them."
        )
    return notes
