"""The public `draw_episode`, for `info --episode`: one episode of a recipe, loaded and augmented as in training."""

from pathlib import Path

import torch

from episodes.draws import Augment
from episodes.loaders import open_loader
from episodes.sampler import EpisodeSampler, Shape
from episodes.visualization import render_episode
from fsl_train.recipes.overrides import RecipeOverrides
from fsl_train.recipes.resolve import resolve_recipe
from fsl_train.recipes.schema import Recipe
from pipeline.locate import open_full_store
from pipeline.store import Store
from pipeline.utils.console import suppress_output
from pipeline.utils.errors import FewshardError
from pipeline.utils.filesystem import get_unique_path, open_atomically

MAX_WAY = 20  # more classes would not fit a screen


def draw_episode(
    store: str | Path | Store | None = None,
    out: str | Path | None = None,
    *,
    split: str = "train",
    recipe: str | Path | None = None,
    seed: int = 0,
) -> Path:
    """Save at `out` an image of one episode of `split` of `store`, as the model of `recipe` sees it.

    `seed` selects the episode. Training episodes are augmented.
    """
    store = open_full_store(store)
    output_path = get_unique_path(Path("episode.png")) if out is None else Path(out)
    if output_path.exists():
        raise FewshardError(f"{output_path} already exists. Choose another --out.")
    with suppress_output():
        resolved_recipe = resolve_recipe(RecipeOverrides(recipe=recipe), store)
    shape, augment = _get_episode_settings(resolved_recipe, split)
    sampler = EpisodeSampler(store, [split], _fit_shape(shape, store, split), seed)
    loader = open_loader("auto", store, [split], resolved_recipe.images, augment, torch.device("cpu"))
    (batch,) = loader.batches(sampler, 0, 1, 1)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomically(output_path) as file:
        render_episode(batch, resolved_recipe.images).save(file, "PNG")
    return output_path


def _get_episode_settings(recipe: Recipe, split: str) -> tuple[Shape, Augment]:
    if split != "train":
        return recipe.test.shape, Augment()
    stage = recipe.stages[-1]
    shape = stage.shape if stage.is_episodic else recipe.test.shape
    return shape, stage.augment


def _fit_shape(shape: Shape, store: Store, split: str) -> Shape:
    """Shrink `shape` until `split` can serve it: a preview is useful even for a store that is only for testing."""
    class_sizes = store.class_sizes[store.get_labels(split)].tolist()
    usable_sizes = sorted((size for size in class_sizes if size > 1), reverse=True)
    way = min(shape.way, MAX_WAY, len(usable_sizes))
    if way < 2:
        raise FewshardError(
            f"An episode needs 2 classes of 2 images, and the {split} split of {store.path} has {way}. "
            "Choose another --split."
        )
    min_size = usable_sizes[way - 1]
    shot = min(shape.shot, min_size - 1)
    return Shape(way, shot, min(shape.query, min_size - shot))
