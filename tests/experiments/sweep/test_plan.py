"""The runs that the built-in grids resolve to."""

import pytest

from fsl_train.experiments.sweep.grid import describe_sweeps, read_grid
from fsl_train.experiments.sweep.plan import Planner, PlanSummary
from fsl_train.experiments.sweep.stores import StoreCatalog
from tests.helpers.stores import make_store


@pytest.fixture(scope="module")
def plan_grid(tmp_path_factory):
    """Return a function that plans a built-in grid, on generated stores that can serve the papers' test episodes."""
    directory = tmp_path_factory.mktemp("builtin")
    class_sizes = {"train": [20] * 5, "val": [20] * 5, "test": [20] * 20}
    paths = [
        make_store(directory / name, class_sizes, dataset=name, size_range=(8, 8)).path
        for name in ("omniglot", "miniimagenet", "cub")
    ]
    planner = Planner(directory, StoreCatalog(paths), 1, 1, "cpu")
    planner._summarize_plan = lambda recipe, store: PlanSummary(0, (), True)  # the registry's tests cover the models
    return lambda name, *only: [planner.plan_cell(cell) for cell in read_grid(name).expand_cells(only)]


@pytest.mark.parametrize("name", describe_sweeps())
def test_builtin_grid_resolves(plan_grid, name):
    plans = plan_grid(name)
    assert [plan.error for plan in plans if plan.error] == []
    if "table" in name or name.startswith("proxynet"):
        assert all(plan.cell.published for plan in plans)


def test_builtin_grids_follow_published_protocols_and_share_runs(plan_grid):
    def plan_runs(name, *only):
        return [plan.runs[0] for plan in plan_grid(name, *only)]

    stages = [run.recipe.stages[0] for run in plan_runs("multi-table3", "metric=cosine", "shot=1-shot")]
    assert [(stage.episodes, stage.steps, stage.period) for stage in stages] == [
        (episodes, steps, period)
        for episodes, steps in [(1, 450000), (3, 150000), (5, 90000)]
        for period in (2000, 6000, 10000)
    ]

    expected_runs = plan_runs("multi-table2", "training=E=1", "test=20-way")
    for way in (5, 20):
        assert plan_runs("multi-table4", "training=20-way", f"test={way}-way") == expected_runs

    finetuned_runs = plan_runs("multi-table5", "training=30-way FT")
    assert [run.parent for run in finetuned_runs] == plan_runs("multi-table5", "training=30-way")
    assert {(run.recipe.stages[0].way, run.recipe.stop_at) for run in finetuned_runs} == {(5, 20000)}

    expected_runs = plan_runs("proxynet-table5", "backbone=conv4", "shot=5-shot")
    assert plan_runs("proxynet-figure4", "representative=learned") == expected_runs
