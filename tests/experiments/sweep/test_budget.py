"""The scaling of a sweep by --budget."""

from pathlib import Path

from fsl_train.checkpoint import Checkpoint


def test_budget_scales_steps_and_periods_and_is_reported(run_sweep, learning_rates):
    body = "[axes.run]\nlong = { stages.episodes = { steps = 6000, period = 2000 }, test.episodes = 50 }"
    result = run_sweep(body, budget=0.001)
    assert learning_rates == [1e-3, 1e-3, 5e-4, 5e-4, 2.5e-4, 2.5e-4]
    assert result.cells[0].test_episodes == 5
    assert Checkpoint.load(Path(result.cells[0].runs[0], "last.pt")).recipe.stages[0].patience == 20
    assert "Budget 0.001" in result.text
    for name in ("results.md", "results.tex"):
        assert result.out / name in result.files
        assert "Budget 0.001" in (result.out / name).read_text("utf-8")
