"""Fitting a recipe's lengths and shapes to the options and the store."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from episodes.sampler import EpisodeSampler
from fsl_train.recipes.overrides import RecipeOverrides
from fsl_train.recipes.resolve import resolve_recipe
from fsl_train.training.optimizers import compute_learning_rate
from pipeline.utils.errors import FewshardError
from tests.helpers.stores import make_store


def count_stage_images(recipe):
    return [stage.steps * stage.images_per_step for stage in recipe.stages]


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 100_000))
def test_steps_sets_total_and_last_stage_always_runs(store, steps):
    recipe = resolve_recipe(RecipeOverrides(steps=steps), store)
    assert sum(recipe.get_max_steps()) == steps
    assert recipe.stages[-1].is_episodic


def test_default_recipe_image_count_is_independent_of_episodes_per_step(store):
    single, batched = (
        resolve_recipe(RecipeOverrides(episodes=episodes, settings={"max_epochs": 1e9}), store) for episodes in (1, 5)
    )
    assert [stage.kind for stage in batched.stages] == ["classes", "episodes"]
    assert batched.stages[1].episodes == 5
    assert count_stage_images(single) == count_stage_images(batched)


def test_overridden_stage_length_is_kept_within_total(store):
    overrides = RecipeOverrides(steps=100, settings={"stages.episodes.steps": 40})
    assert resolve_recipe(overrides, store).get_max_steps() == [60, 40]
    with pytest.raises(FewshardError, match="no step for stage pretrain"):
        resolve_recipe(overrides.replace(steps=40), store)


def test_period_scales_with_steps_unless_overridden(store):
    stage = resolve_recipe(RecipeOverrides(recipe="dn4-paper", episodes=5), store).stages[-1]
    assert compute_learning_rate(stage, stage.steps - 1, stage.steps, 0) == pytest.approx(1.25e-5)
    for changes, expected_period in (({}, 1020), ({"period": 300}, 300)):
        (stage,) = resolve_recipe(RecipeOverrides(recipe="proxynet-paper", episodes=5, settings=changes), store).stages
        assert stage.steps == 12_000
        assert stage.period == expected_period


@pytest.mark.parametrize(
    ("val_sizes", "test_way", "expected_shape"),
    [
        ([20] * 5 + [3], None, (5, 5, 15)),
        ([20] * 4 + [3], None, (4, 5, 15)),
        ([20, 20, 3], 2, (2, 5, 15)),
        ([20] * 4 + [3], 5, (5, 1, 2)),
        ([8] * 5, None, (5, 4, 4)),
    ],
)
def test_small_class_is_excluded_before_shape_shrinks(tmp_path, val_sizes, test_way, expected_shape):
    store = make_store(tmp_path / "store", {"train": [20] * 2, "val": val_sizes, "test": [20] * 5}, size_range=(4, 4))
    test = resolve_recipe(RecipeOverrides(method="protonet", test_way=test_way), store).test
    assert (test.way, test.shot, test.query) == expected_shape
    EpisodeSampler(store, ["val"], test.shape, 0)
