"""The keys and values of --set."""

import pytest

from fsl_train.models.model import FewShotModel
from fsl_train.recipes.overrides import RecipeOverrides, parse_settings
from fsl_train.recipes.resolve import resolve_recipe
from pipeline.utils.errors import FewshardError


def test_settings_reach_every_nesting_level(store):
    pairs = ["lr=0.5", "stages.episodes.lr=0.25", "augment.pad=2", "options.metric=euclidean", "images.size=32"]
    recipe = resolve_recipe(RecipeOverrides(settings=parse_settings(pairs)), store)
    assert [stage.lr for stage in recipe.stages] == [0.5, 0.25]
    assert all(stage.augment.pad == 2 and stage.augment.jitter == 0.4 for stage in recipe.stages)
    assert recipe.options["metric"] == "euclidean"
    assert recipe.images.size == recipe.images.resize == 32


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("learning_rate=1", "learning_rate: unknown key"),
        ("augment.flop=true", "flop: unknown key"),
        ("options.metrik=cosine", "metrik: unknown key"),
        ("stages.nope.lr=1", "stages are episodes"),
        ("batch=64", "no effect"),
        ("period=10", "no effect"),
        ("period=2000", "no effect"),
        ("lr=-1", "greater than 0"),
        ("lr=nan", "finite"),
        ("splits=['test']", "'train' or 'val'"),
        ("start=best", "no validated stage"),
        ("stages=3", "stages"),
        ("lr", "KEY=VALUE"),
        pytest.param(f"options.x={'[' * 5000}{']' * 5000}", "over 32 levels", id="nested value"),
        pytest.param(f"{'a.' * 5000}a=1", "at most 32 components", id="nested key"),
        ("backbone=conv5", "conv4"),
    ],
)
def test_invalid_setting_is_named_in_error(store, setting, message):
    with pytest.raises(FewshardError, match=message):
        FewShotModel(resolve_recipe(RecipeOverrides(method="protonet", settings=parse_settings([setting])), store))


def test_invalid_stage_field_is_the_only_problem_reported(store):
    with pytest.raises(FewshardError) as caught:
        resolve_recipe(RecipeOverrides(method="protonet", settings={"lr": -1}), store)
    assert caught.value.message.splitlines()[1:] == ["  stages.0.lr: Input should be greater than 0 (got -1)"]


@pytest.mark.parametrize("episodes", [None, 5])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("options.batch", 4),
        ("options.steps", 4),
        ("options.way", 2),
        ("options.half_size", 0),
        ("stages.pretrain.steps", 7),
        ("stages.episodes.steps", 7),
        ("stages.episodes.query", 1),
        ("stages.pretrain.batch", 5),
        ("stages.pretrain.half_size", 0.5),
    ],
)
def test_setting_changes_only_its_own_key(store, key, value, episodes):
    *parents, field = key.split(".")
    may_change_image_count = parents[0] == "stages" and field != "steps"
    settings = {"max_epochs": 1e9} if may_change_image_count else {}  # max_epochs counts images
    expected = resolve_recipe(RecipeOverrides(episodes=episodes, settings=settings), store).to_dict()
    if parents[0] == "stages":
        (table,) = (stage for stage in expected["stages"] if stage["name"] == parents[1])
    else:
        table = expected[parents[0]]
    table[field] = value
    actual = resolve_recipe(RecipeOverrides(episodes=episodes, settings={key: value, **settings}), store).to_dict()
    assert actual == expected
