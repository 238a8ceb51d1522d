"""Adapts a recipe's shapes and lengths to a store and to the options. A key that the user set is never changed."""

import math
import statistics
from collections.abc import Callable, Iterable, Set

from fsl_train.models.methods import METHODS
from fsl_train.recipes.overrides import KeyPath
from fsl_train.recipes.schema import MAX_STEPS, EvaluationConfig, Recipe, Stage
from pipeline.store import Store
from pipeline.utils.console import logger
from pipeline.utils.errors import FewshardError, get_choice

MIN_HALVED_SIZE = 64  # pixels; smaller images are cheap enough, and have too little detail at half size

type _Keys = set[str | int]


def fit_shapes(recipe: Recipe, store: Store, overridden: set[KeyPath]) -> Recipe:
    """Shrink the shapes of `recipe` whose keys are not in `overridden`, until a small `store` can serve them."""
    stages = list(recipe.stages)
    fixed_keys = [_get_keys(overridden, "stages", index) for index in range(len(stages))]
    if recipe.adapt:
        stages = [
            _fit_stage(stage, store, recipe.images.size, keys) for stage, keys in zip(stages, fixed_keys, strict=True)
        ]
    splits = ["val", "test"] if store.get_labels("test") else ["val"]
    test = recipe.test.replace(**_fit_shape(recipe.test, store, splits, _get_keys(overridden, "test"), "test."))
    # A head that is tied to one way or shot must train at the one that it is tested at.
    tied_keys = set(get_choice(METHODS, recipe.method, "method").get_fixed_keys())
    for index, stage in enumerate(stages):
        if stage.is_episodic:
            stages[index] = stage.replace(**{key: getattr(test, key) for key in tied_keys - fixed_keys[index]})
    return recipe.replace(stages=stages, test=test)


def fit_lengths(recipe: Recipe, original: Recipe, store: Store, steps: int | None, overridden: set[KeyPath]) -> Recipe:
    """Scale the stages of `recipe` for their episodes a step, then to `steps` in total, or to `max_epochs` of `store`.

    `original` is the recipe before its options. A stage whose `steps` is in `overridden` is left as it is.
    """
    if steps is not None and not 1 <= steps <= MAX_STEPS:
        raise FewshardError(f"--steps must be from 1 to {MAX_STEPS:,}.")
    fixed_keys = {stage.name: _get_keys(overridden, "stages", index) for index, stage in enumerate(recipe.stages)}
    pinned = {stage.name: stage for stage in recipe.stages if "steps" in fixed_keys[stage.name]}
    stages = _scale_for_episodes_per_step(recipe, original, fixed_keys)
    if not recipe.adapt or any(stage.steps == "best" for stage in stages):
        stages = [pinned.get(stage.name, stage) for stage in stages]
        return recipe.replace(stages=stages, stop_at=steps or recipe.stop_at)

    if steps is None:
        steps = _cap_total_steps(stages, recipe.max_epochs, store)
    elif len(pinned) == len(stages):  # --steps is the total, so these lengths give only the proportions
        stages = list(pinned.values())
        pinned = {}
    elif pinned:
        stages = [stage for stage in stages if stage.name not in pinned]
        steps -= sum(int(stage.steps) for stage in pinned.values())
        if steps < len(stages):
            raise FewshardError(f"--steps leaves no step for stage {stages[0].name}, after the steps that --set gives.")
    scaled = {stage.name: stage for stage in _scale_to_total(stages, steps, fixed_keys)} | pinned
    stages = [scaled[stage.name] for stage in recipe.stages if stage.name in scaled]
    return recipe.replace(stages=stages, max_epochs=None)


def scale_stage(stage: Stage, scale_count: Callable[[int], int], fixed_keys: Set[str | int] = frozenset()) -> Stage:
    """Apply `scale_count` to the steps of `stage`, and to its period and patience unless they are in `fixed_keys`."""
    keys = {"steps"} | ({"period", "patience"} - stage.get_unused_keys() - fixed_keys)
    counts = {key: getattr(stage, key) for key in keys}
    return stage.replace(**{key: scale_count(count) for key, count in counts.items() if isinstance(count, int)})


def _get_keys(paths: set[KeyPath], *prefix: str | int) -> _Keys:
    return {path[-1] for path in paths if path[:-1] == prefix}


def _fit_stage(stage: Stage, store: Store, image_size: int, fixed_keys: _Keys) -> Stage:
    if stage.is_episodic:
        changes = _fit_shape(stage, store, ["train"], fixed_keys, "")
    else:
        changes = {"batch": min(stage.batch, max(2, len(store.get_rows("train"))))}
    if image_size < MIN_HALVED_SIZE:
        changes["half_size"] = 0
    return stage.replace(**{key: value for key, value in changes.items() if key not in fixed_keys})


def _fit_shape(
    shape: Stage | EvaluationConfig, store: Store, splits: Iterable[str], fixed_keys: _Keys, key_prefix: str
) -> dict[str, int]:
    """Return the changes that let every one of `splits` serve `shape`, and log them with `key_prefix`."""
    split_sizes = [sorted(store.class_sizes[store.get_labels(split)].tolist()) for split in splits]
    if not all(split_sizes):
        return {}
    way = min(shape.way, max(2, min(map(len, split_sizes))))
    min_size = min(sizes[0] for sizes in split_sizes)
    if not store.is_benchmark:  # its smallest classes are excluded from episodes instead
        min_way = shape.way if "way" in fixed_keys else 2
        split_sizes = [sizes[_count_outliers(sizes, shape, min_way) :] for sizes in split_sizes]
        way = min(way, max(2, min(map(len, split_sizes))))
        min_size = min(sizes[max(0, min(len(sizes) // 4, len(sizes) - shape.way))] for sizes in split_sizes)
    shot = shape.shot if "shot" in fixed_keys else min(shape.shot, max(1, min_size // 2, min_size - 5))
    fitted = {"way": way, "shot": shot, "query": min(shape.query, max(1, min_size - shot))}
    changes = {key: value for key, value in fitted.items() if key not in fixed_keys and value != getattr(shape, key)}
    for key, value in changes.items():
        logger.info(f"{key_prefix}{key} is {value} instead of {getattr(shape, key)}, to fit this store.")
    return changes


def _count_outliers(sizes: list[int], shape: Stage | EvaluationConfig, min_way: int) -> int:
    """Count the classes that are too small for `shape` and under half the median size, while `min_way` remain."""
    threshold = min(shape.shot + shape.query, statistics.median(sizes) / 2)
    return max(0, min(sum(size < threshold for size in sizes), len(sizes) - min_way))


def _scale_for_episodes_per_step(recipe: Recipe, original: Recipe, fixed_keys: dict[str, _Keys]) -> list[Stage]:
    """Return the stages of `recipe`, each with as many episodes in total as it has in `original`.

    A `steps` in `fixed_keys` is ignored here, so that setting one stage's length does not change another's.
    """
    original_stages = {stage.name: stage for stage in original.stages}
    stages = []
    for stage in recipe.stages:
        original_stage = original_stages.get(stage.name, stage)
        keys = fixed_keys[stage.name]
        if "steps" in keys and "best" not in (stage.steps, original_stage.steps):
            stage = stage.replace(steps=original_stage.steps)
        if recipe.period_unit == "steps":
            keys = keys | {"period", "patience"}
        stages.append(_scale_rounding_up(stage, original_stage.episodes, stage.episodes, keys))
    return stages


def _cap_total_steps(stages: list[Stage], max_epochs: float | None, store: Store) -> int:
    """Return the total steps of `stages`, reduced to `max_epochs` passes over the train split of `store`."""
    image_count = sum(int(stage.steps) * stage.images_per_step for stage in stages)
    max_image_count = (max_epochs or math.inf) * max(1, len(store.get_rows("train")))
    fraction = min(1, max_image_count / image_count)
    return max(len(stages), round(sum(int(stage.steps) for stage in stages) * fraction))


def _scale_to_total(stages: list[Stage], steps: int, fixed_keys: dict[str, _Keys]) -> list[Stage]:
    if steps < len(stages):  # every stage needs a step, so only the last ones run
        first_stage, *later_stages = stages[-steps:]
        stages = [first_stage.replace(start="last"), *later_stages]
    lengths = [int(stage.steps) for stage in stages]
    new_lengths = [max(1, length * steps // sum(lengths)) for length in lengths]
    new_lengths[lengths.index(max(lengths))] += steps - sum(new_lengths)
    return [
        _scale_rounding_up(stage, max(1, new_length), length, fixed_keys[stage.name])
        for stage, length, new_length in zip(stages, lengths, new_lengths, strict=True)
    ]


def _scale_rounding_up(stage: Stage, numerator: int, denominator: int, fixed_keys: _Keys) -> Stage:
    """Scale `stage` by `numerator` / `denominator`, rounding up."""
    return scale_stage(stage, lambda count: -(-count * numerator // denominator), fixed_keys)
