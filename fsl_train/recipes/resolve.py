"""Turns a recipe file, the user's options and a store into one complete recipe."""

import copy
from pathlib import Path
from typing import Any

from fsl_train.models.backbones.timm import get_native_arguments, get_pretrained_preprocessing, is_pretrained
from fsl_train.models.methods import METHODS
from fsl_train.recipes.loading import BUILTIN_RECIPES, TomlTable, merge_tables, read_recipe
from fsl_train.recipes.overrides import RecipeOverrides, apply_settings
from fsl_train.recipes.scaling import fit_lengths, fit_shapes
from fsl_train.recipes.schema import Recipe
from pipeline.sources import DATASETS
from pipeline.store import Store
from pipeline.utils.errors import FewshardError, get_choice


def resolve_recipe(overrides: RecipeOverrides, store: Store) -> Recipe:
    """Return the recipe that `overrides` select and change, with its shapes and lengths fitted to `store`."""
    name = _select_recipe(overrides)
    description = f"the recipe {name}"
    table = _apply_overlays(read_recipe(name), store, description)
    if overrides.backbone:
        table["backbone"] = overrides.backbone
    original = _parse_recipe(table, store, description)
    if overrides.method not in (None, original.method):
        table["method"] = overrides.method
        table["options"] = _get_method_options(overrides)
    overridden = apply_settings(table, _convert_to_settings(overrides, original))
    recipe = _parse_recipe(table, store, f"{description} with these options")
    recipe = fit_shapes(recipe, store, overridden)
    return fit_lengths(recipe, original, store, overrides.steps, overridden)


def _select_recipe(overrides: RecipeOverrides) -> str | Path:
    if overrides.recipe:
        return overrides.recipe
    if is_pretrained(overrides.backbone):
        return "finetune"
    if not overrides.method:
        return "default"
    return overrides.method if overrides.method in BUILTIN_RECIPES else "protonet"


def _get_method_options(overrides: RecipeOverrides) -> TomlTable:
    """Return the [options] of a method that replaces the recipe's: its own recipe's, unless the user named a recipe."""
    if overrides.recipe or overrides.method not in BUILTIN_RECIPES:
        return {}
    return read_recipe(overrides.method).get("options", {})


def _apply_overlays(table: TomlTable, store: Store, description: str) -> TomlTable:
    """Return a copy of `table` with the [on.<kind>] and then the [on.<dataset>] table of `store` merged in."""
    overlays = table.pop("on", {})
    valid_names = ["photos", "drawings", *DATASETS]
    is_valid = isinstance(overlays, dict) and all(
        name in valid_names and isinstance(overlay, dict) for name, overlay in overlays.items()
    )
    if not is_valid:
        raise FewshardError(f"In {description}, [on] takes only the tables {', '.join(valid_names)}.")
    source = store.manifest.source
    for name in (source.kind, source.dataset):
        table = merge_tables(table, overlays.get(name, {}))
    return copy.deepcopy(table)


def _parse_recipe(table: TomlTable, store: Store, description: str) -> Recipe:
    images = table.get("images", {})
    if isinstance(images, dict) and "size" in images:
        images = {"resize": images["size"], **images}
    fields = merge_tables(_get_defaults(table, store), {**_resolve_flips(table, store), "images": images})
    recipe = Recipe.parse(fields, description)
    return recipe if store.is_benchmark else recipe.adapt_to_own_images()


def _get_defaults(table: TomlTable, store: Store) -> TomlTable:
    """Return the defaults that depend on `store`, or on other keys of `table`."""
    defaults: TomlTable = {"images": store.preprocessing.to_dict()}
    backbone = str(table.get("backbone"))
    if is_pretrained(backbone):
        defaults["images"] |= get_pretrained_preprocessing(backbone)
        if get_native_arguments(backbone):
            defaults["native_embedding"] = True
    validation = table.get("validation")
    if isinstance(validation, dict) and "episodes" in validation:
        defaults["validation"] = {"min_episodes": validation["episodes"]}
    return defaults


def _resolve_flips(table: TomlTable, store: Store) -> TomlTable:
    """Replace each stage's `augment.flip = "auto"`: in a user's own images, a mirror image may be another class."""
    table = copy.deepcopy(table)
    if not isinstance(table.get("stages"), list):  # the schema reports it
        return table
    for stage in table["stages"]:
        augment = stage.get("augment") if isinstance(stage, dict) else None
        if isinstance(augment, dict) and augment.get("flip") == "auto":
            augment["flip"] = store.is_benchmark
    return table


def _convert_to_settings(overrides: RecipeOverrides, original: Recipe) -> dict[str, Any]:
    """Return the shape options and the settings of `overrides`, as --set keys of the `original` recipe."""
    settings = {
        "way": overrides.way,
        "shot": overrides.shot,
        "query": overrides.query,
        "episodes": overrides.episodes,
        "test.way": overrides.test_way,
        "test.shot": overrides.shot,
    }
    if not any(stage.is_episodic for stage in original.stages):  # its only episodes are those of testing
        settings |= {"shot": None, "query": None, "test.query": overrides.query}
        if overrides.test_way in (None, overrides.way):
            settings |= {"way": None, "test.way": overrides.way}
    elif overrides.test_way is None and get_choice(METHODS, overrides.method or original.method, "method").fixed_way:
        settings["test.way"] = overrides.way
    return {key: value for key, value in settings.items() if value is not None} | overrides.settings
