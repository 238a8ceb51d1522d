"""Writes plots as PNG files, without pyplot's global state and without a display."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.utils.filesystem import open_atomically

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Curve = Sequence[Mapping[str, Any]]  # the lines of a metrics.jsonl
Line = tuple[Sequence[float], Sequence[float]]  # x and y

COST_NAMES = {"step": "steps", "episodes": "episodes", "seconds": "seconds"}  # by their keys in metrics.jsonl
METRIC_NAMES = {
    ("train", "loss"): "training loss",
    ("val", "loss"): "validation loss",
    ("val", "accuracy"): "validation accuracy (%)",
}
MAX_LINE_POINTS = 200  # a longer curve is averaged in chunks
LINE_STYLES = ("-", "--", ":", "-.")


def plot_curves(path: Path, curves: Mapping[str, Sequence[Curve]], title: str) -> None:
    """Plot loss and accuracy against each cost at `path`, under `title`.

    Each key of `curves` gets a colour, and a line for each of its runs.
    """
    with _create_figure(path, title, list(curves), len(METRIC_NAMES), len(COST_NAMES)) as grid:
        for row, ((split, metric), metric_name) in zip(grid, METRIC_NAMES.items(), strict=True):
            for axes, (cost, cost_name) in zip(row, COST_NAMES.items(), strict=True):
                groups = [[_extract_line(run, split, cost, metric) for run in runs] for runs in curves.values()]
                _draw_lines(axes, groups)
                axes.set(xlabel=cost_name, ylabel=metric_name)


def plot_spectra(path: Path, spectra: Mapping[str, Sequence[Sequence[float]]], title: str) -> None:
    """Plot eigenvalues against their rank at `path`, under `title`.

    Each key of `spectra` gets a colour, and a line for each of its runs.
    """
    with _create_figure(path, title, list(spectra), 1, 1) as ((axes,),):
        _draw_lines(axes, [[(range(1, len(values) + 1), values) for values in runs] for runs in spectra.values()])
        axes.set(xlabel="rank", ylabel="eigenvalue of the Hessian")
        axes.locator_params(axis="x", integer=True)


def _extract_line(curve: Curve, split: str, cost: str, metric: str) -> Line:
    points = [point for point in curve if point["split"] == split]
    chunk_size = len(points) // MAX_LINE_POINTS + 1
    chunks = [points[start : start + chunk_size] for start in range(0, len(points), chunk_size)]
    x = [chunk[-1][cost] for chunk in chunks]
    y = [sum(point[metric] for point in chunk) / len(chunk) for chunk in chunks]
    return x, y


def _draw_lines(axes: Axes, groups: Sequence[Sequence[Line]]) -> None:
    for index, lines in enumerate(groups):
        for x, y in lines:
            marker = "." if len(x) < 30 else ""
            # Earlier lines are on top, so that a fine-tuned model's line does not hide that of its pretraining.
            axes.plot(x, y, marker=marker, linewidth=1, zorder=1000 - index, **_get_line_style(index))
    axes.grid(alpha=0.3)


def _get_line_style(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "linestyle": LINE_STYLES[index // 10 % len(LINE_STYLES)]}


@contextmanager
def _create_figure(path: Path, title: str, names: list[str], row_count: int, column_count: int) -> Iterator[Any]:
    """Yield a grid of axes, then add `title` and a legend of `names`, and save the figure at `path`."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    legend_columns = column_count + 1 if max(map(len, names)) < 25 else 1
    width = 3 * column_count + 3.5
    height = 2.4 * row_count + 1.6 + 0.22 * len(names) / legend_columns
    with rc_context({"text.parse_math": False, "text.usetex": False}):  # a name may contain dollar signs
        figure = Figure((width, height), layout="constrained")
        yield figure.subplots(row_count, column_count, squeeze=False)
        figure.suptitle(textwrap.fill(title, int(11 * width)), fontsize="medium")
        handles = [Line2D([], [], **_get_line_style(index)) for index in range(len(names))]
        figure.legend(handles, names, loc="outside lower center", ncols=legend_columns, fontsize="small", frameon=False)
        with open_atomically(path) as file:
            figure.savefig(file, format="png", dpi=90)
