"""From a built-in recipe and options to a complete recipe."""

import pytest
import tomli_w

from fsl_train.recipes.loading import BUILTIN_RECIPES
from fsl_train.recipes.overrides import RecipeOverrides
from fsl_train.recipes.resolve import resolve_recipe
from fsl_train.recipes.schema import Recipe
from fsl_train.training.optimizers import compute_learning_rate
from tests.helpers.stores import GREY, make_store


@pytest.mark.parametrize("name", BUILTIN_RECIPES)
def test_resolved_recipe_resolves_to_itself(name, store, tmp_path):
    recipe = resolve_recipe(RecipeOverrides(recipe=name, steps=50), store)
    (tmp_path / "saved.toml").write_text(tomli_w.dumps(recipe.to_dict()))
    assert resolve_recipe(RecipeOverrides(recipe="saved.toml"), store) == recipe
    assert Recipe.parse(recipe.to_dict(), name) == recipe
    assert sum(recipe.get_max_steps()) == 50


@pytest.mark.parametrize(("episodes", "max_steps"), [(1, 450_000), (3, 150_000), (5, 90_000)])
def test_protonet_paper_recipe_has_published_step_limits_and_schedule(store, episodes, max_steps):
    recipe = resolve_recipe(RecipeOverrides(recipe="protonet-paper", episodes=episodes, steps=4001), store)
    (stage,) = recipe.stages
    assert stage.steps == max_steps
    assert recipe.stop_at == 4001
    assert recipe.validation.select == "loss"
    rates = [compute_learning_rate(stage, step, max_steps, 0) for step in (0, 1999, 2000, 4000)]
    assert rates == [1e-3, 1e-3, 5e-4, 2.5e-4]


def test_omniglot_overlay_adds_retraining_stage(tmp_path):
    omniglot = make_store(tmp_path / "omniglot", preprocessing=GREY, dataset="omniglot")
    _, stage = resolve_recipe(RecipeOverrides(recipe="protonet-paper"), omniglot).stages
    assert stage.splits == ("train", "val")
    assert stage.start == "scratch"
    assert stage.steps == "best"


def test_way_applies_to_training_and_shot_to_training_and_testing(store):
    recipe = resolve_recipe(RecipeOverrides(method="protonet", way=6, shot=2, query=3, test_way=3), store)
    assert str(recipe.stages[0].shape) == "6-way 2-shot 3-query"
    assert str(recipe.test.shape) == "3-way 2-shot 4-query"


@pytest.mark.parametrize("name", [name for name in BUILTIN_RECIPES if not name.endswith(("-paper", "-chen"))])
def test_user_images_are_not_flipped_by_default(store, name):
    recipe = resolve_recipe(RecipeOverrides(recipe=name), store)
    assert not recipe.flip_average
    assert not any(stage.augment.flip for stage in recipe.stages)


def test_benchmark_is_flipped_by_default_and_user_images_on_request(store, tmp_path):
    cub = make_store(tmp_path / "cub", dataset="cub")
    for recipe in (
        resolve_recipe(RecipeOverrides(), cub),
        resolve_recipe(RecipeOverrides(settings={"flip_average": True, "augment.flip": True}), store),
    ):
        assert recipe.flip_average
        assert all(stage.augment.flip for stage in recipe.stages)
