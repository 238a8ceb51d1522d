"""Compares how fast cells converge: the cost to reach an accuracy, and the accuracy at a cost."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from fsl_train.experiments.plots import COST_NAMES, Curve
from fsl_train.experiments.sweep.results import CellResult, average_records, get_validation_points

Column = Sequence[tuple[CellResult, Sequence[Curve]]]  # cells that are compared with each other, with a curve a seed


def add_cost_to_target(column: Column) -> None:
    """Set `target` and `cost_to_target` of the results in `column`.

    The default target is the highest validation accuracy that every run of the column reaches, rounded down to 0.1.
    """
    peak_accuracies = [_get_peak_accuracy(curve) for _, curves in column for curve in curves]
    common_target = math.floor(10 * min(peak_accuracies)) / 10
    for result, curves in column:
        result.target = result.target or common_target
        points = [_find_first_point(curve, result.target) for curve in curves]
        if all(points):
            result.cost_to_target = average_records(list(filter(None, points)), list(COST_NAMES))


def get_common_costs(column: Column) -> dict[str, float]:
    """Return the largest amount of each cost up to which every validated run of `column` has validations."""
    validations = [get_validation_points(curve) for _, curves in column for curve in curves]
    last_points = [points[-1] for points in validations if points]
    return {cost: min((point[cost] for point in last_points), default=0) for cost in COST_NAMES}


def interpolate_accuracy(curves: Sequence[Curve], cost: str, amount: float) -> float | None:
    """Return the mean validation accuracy of `curves` where `cost` equals `amount`, or None if one does not span it."""
    accuracies = []
    for points in map(get_validation_points, curves):
        costs = [point[cost] for point in points]
        if not points or not costs[0] <= amount <= costs[-1]:
            return None
        accuracies.append(float(np.interp(amount, costs, [point["accuracy"] for point in points])))
    return fmean(accuracies)


def _get_peak_accuracy(curve: Curve) -> float:
    return max((point["accuracy"] for point in get_validation_points(curve)), default=0)


def _find_first_point(curve: Curve, min_accuracy: float) -> Mapping[str, Any] | None:
    return next((point for point in get_validation_points(curve) if point["accuracy"] >= min_accuracy), None)
