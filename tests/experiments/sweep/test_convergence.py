"""The cost to a target accuracy, and the accuracy at a cost."""

from fsl_train.experiments.sweep.convergence import add_cost_to_target, interpolate_accuracy
from fsl_train.experiments.sweep.results import CellResult


def build_curve(*accuracies, episodes_per_step=1):
    """Return a curve with one validation of `accuracies` every 10 steps, which take one second."""
    return [
        {
            "split": "val",
            "step": 10 * index,
            "episodes": 10 * index * episodes_per_step,
            "seconds": index,
            "accuracy": accuracy,
        }
        for index, accuracy in enumerate(accuracies, 1)
    ]


def test_default_target_is_highest_accuracy_that_all_runs_reach():
    slow = CellResult("slow", {}, None)
    fast = CellResult("fast", {}, None)
    unreached = CellResult("unreached", {}, None, target=99)
    add_cost_to_target(
        [
            (slow, [build_curve(50, 80.26, 70)]),
            (fast, [build_curve(85, 90, episodes_per_step=5)]),
            (unreached, [build_curve(98), build_curve(99)]),
        ]
    )
    assert slow.target == 80.2
    assert slow.cost_to_target == {"step": 20, "episodes": 20, "seconds": 2}
    assert fast.cost_to_target == {"step": 10, "episodes": 50, "seconds": 1}
    assert unreached.cost_to_target is None


def test_accuracy_is_interpolated_only_between_validations():
    assert interpolate_accuracy([build_curve(50, 60), build_curve(60, 80)], "step", 15) == 62.5
    assert interpolate_accuracy([build_curve(50, 60)], "step", 5) is None
