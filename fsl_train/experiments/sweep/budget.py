"""Applies --budget, which scales the cost of every cell by the same factor."""

from fsl_train.recipes.scaling import scale_stage
from fsl_train.recipes.schema import Recipe

# Below this budget, testing would cost more than training, so it is scaled too.
MIN_FULL_EVALUATION_BUDGET = 0.01


def scale_recipe(recipe: Recipe, budget: float) -> Recipe:
    """Multiply the step counts of `recipe` by `budget`, rounding to nearest, and scale its validation episodes."""

    def scale_steps(steps: int) -> int:
        return max(1, round(steps * budget))

    validation = recipe.validation.replace(
        every=scale_steps(recipe.validation.every),
        episodes=scale_evaluation_count(recipe.validation.episodes, budget),
    )
    return recipe.replace(
        stages=[scale_stage(stage, scale_steps) for stage in recipe.stages],
        stop_at=recipe.stop_at and scale_steps(recipe.stop_at),
        validation=validation,
    )


def scale_evaluation_count(count: int, budget: float) -> int:
    """Return `count` episodes or queries, reduced to no fewer than 2 if `budget` is very small."""
    return min(count, max(2, round(count * budget / MIN_FULL_EVALUATION_BUDGET)))


def describe_budget(budget: float) -> list[str]:
    """Return the note on what `budget` has scaled, or no note if it is 1."""
    if budget == 1:
        return []
    evaluation_text = ""
    if budget < MIN_FULL_EVALUATION_BUDGET:
        evaluation_text = f", and {budget / MIN_FULL_EVALUATION_BUDGET:g} times its validation and test episodes"
    return [
        f"Budget {budget:g}: every cell has {budget:g} times its steps, schedule periods and patience"
        f"{evaluation_text}. These are not the grid's full runs."
    ]
