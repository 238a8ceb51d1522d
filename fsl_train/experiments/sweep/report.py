"""Formats a sweep's results as tables, notes and plots."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from statistics import fmean
from typing import Any

from fsl_train.evaluation.conditions import Conditions
from fsl_train.evaluation.tables import Table, format_csv, format_latex, format_markdown
from fsl_train.experiments.plots import COST_NAMES, Curve, plot_curves, plot_spectra
from fsl_train.experiments.sweep.budget import describe_budget
from fsl_train.experiments.sweep.convergence import Column, add_cost_to_target, get_common_costs, interpolate_accuracy
from fsl_train.experiments.sweep.grid import Grid
from fsl_train.experiments.sweep.results import VALIDATION_KEYS, CellResult, get_labels
from pipeline.utils.errors import format_truncated_list
from pipeline.utils.filesystem import write_text_atomically

NOT_COMPARABLE_MARK = "†"
# The columns of results.csv that hold a field of `CellResult`, and those that hold one key of a field.
CSV_PUBLISHED_COLUMNS = ("published", "published_ci95", "published_step")
CSV_FIELDS = (
    "chosen",
    "accuracy",
    "ci95",
    "episodes_ci95",
    "test_episodes",
    "parameters",
    "target",
    "accuracies",
    "not_comparable",
    "error",
    "store",
    "fingerprint",
    "runs",
)
CSV_NESTED_FIELDS = (
    *(("validation", key) for key in VALIDATION_KEYS),
    *((name, cost) for name in ("cost", "cost_to_target") for cost in COST_NAMES),
)


class SweepReport:
    """The report on the `results` of `grid`. `curves` holds each trained cell's, by its index in `results`.

    Creating it sets the results' `target` and `cost_to_target`, which depend on the other cells of a column.
    """

    def __init__(
        self,
        title: str,
        grid: Grid,
        results: Sequence[CellResult],
        curves: Mapping[int, Sequence[Curve]],
        budget: float,
        seed_count: int,
    ) -> None:
        self._title = title
        self._grid = grid
        self._results = results
        self._budget = budget
        self._seed_count = seed_count
        self._selected_results = [result for result in results if result.chosen]
        self._key_axes = [*grid.column_axes, *grid.row_axes]  # they identify a row of a table with one row a cell
        self._columns: dict[tuple[str, ...], list[tuple[CellResult, Sequence[Curve]]]] = {}
        for index, cell_curves in curves.items():
            result = results[index]
            if result.chosen:
                self._columns.setdefault(get_labels(result, grid.column_axes), []).append((result, cell_curves))
        for column in self._columns.values():
            add_cost_to_target(column)

    def build_tables(self) -> list[Table]:
        """Return the main table, and each other table that has rows."""
        if self._grid.measure == "parameters":
            return [self._build_main_table("Trainable parameters", lambda result: f"{result.parameters:,}")]
        main_table = self._build_main_table("Test accuracy (%)", self._format_accuracy)
        other_tables = [self._build_convergence_table(), self._build_equal_cost_table(), self._build_spectrum_table()]
        return [main_table, *(table for table in other_tables if table.rows)]

    def build_notes(self) -> list[str]:
        """Return the lines to print under the tables."""
        notes = describe_budget(self._budget)
        if counts := sorted({result.test_episodes for result in self._results if result.test_episodes}):
            episodes = f"{' or '.join(f'{count:,}' for count in counts)} test episodes"
            if self._seed_count == 1:
                notes.append(
                    f"Intervals are 95%, over {episodes}. With one seed, they leave out the variation between seeds."
                )
            else:
                notes.append(
                    f"Means of {self._seed_count} seeds, with Student's 95% interval over them. "
                    f"All see the same {episodes}."
                )
            if self._grid.best_of:
                notes.append(f"In brackets: the {self._grid.best_of} that validated best.")
        return [*notes, *self._grid.notes, *collect_warnings(self._results)]

    def write_files(self, directory: Path) -> list[Path]:
        """Write the tables and the plots to `directory`, and return their paths."""
        plot_paths = list(self._write_plots(directory))
        tables = self.build_tables()
        notes = self.build_notes()
        texts = {
            "results.md": format_markdown(self._title, tables, notes, [path.name for path in plot_paths]),
            "results.csv": format_csv(self._build_csv_rows()),
            "results.tex": format_latex(tables, notes),
        }
        for name, text in texts.items():
            write_text_atomically(directory / name, text)
        return [*(directory / name for name in texts), *plot_paths]

    def _build_main_table(self, title: str, format_value: Callable[[CellResult], str]) -> Table:
        """Return the grid's rows and columns, with a column of published values beside each column that has any."""
        row_axes = self._grid.row_axes
        column_axes = self._grid.column_axes
        results_by_position = {
            (get_labels(result, row_axes), get_labels(result, column_axes)): result for result in self._selected_results
        }
        header = list(row_axes)
        rows = {row_labels: list(row_labels) for row_labels in self._list_label_combinations(row_axes)}
        for column_labels in self._list_label_combinations(column_axes):
            results = [results_by_position.get((row_labels, column_labels)) for row_labels in rows]
            header.append(_format_caption(column_axes, column_labels) or "ours")
            for row, result in zip(rows.values(), results, strict=True):
                row.append(_format_result(result, format_value))
            if any(result and result.published for result in results):
                header.append("published")
                for row, result in zip(rows.values(), results, strict=True):
                    row.append(_format_published_value(result))
        return Table(title, header, list(rows.values()))

    def _list_label_combinations(self, axes: Sequence[str]) -> list[tuple[str, ...]]:
        """Return the selected results' distinct labels on `axes`, in the order of the grid file."""

        def get_label_indices(labels: tuple[str, ...]) -> list[int]:
            return [self._grid.labels_by_axis[axis].index(label) for axis, label in zip(axes, labels, strict=True)]

        return sorted({get_labels(result, axes) for result in self._selected_results}, key=get_label_indices)

    def _format_accuracy(self, result: CellResult) -> str:
        text = f"{result.accuracy:.2f} ± {result.ci95:.2f}"
        if self._grid.best_of:
            text += f" ({result.labels[self._grid.best_of]})"
        if result.not_comparable:
            text += NOT_COMPARABLE_MARK
        return text

    def _iterate_distinct_columns(self) -> Iterator[tuple[tuple[str, ...], Column]]:
        """Yield the columns with their labels, except those that only test an earlier column's runs differently."""
        seen_runs = []
        for labels, column in self._columns.items():
            runs = [result.runs for result, _ in column]
            if runs not in seen_runs:
                seen_runs.append(runs)
                yield labels, column

    def _build_convergence_table(self) -> Table:
        has_published_steps = any(map(_format_published_step, self._selected_results))
        header = [*self._key_axes, "target (%)", *COST_NAMES.values(), "best step"]
        if has_published_steps:
            header.append("published best step")
        rows = []
        for _, column in self._iterate_distinct_columns():
            for result, _ in column:
                row = [*get_labels(result, self._key_axes), f"{result.target:g}"]
                if result.cost_to_target:
                    row += [_format_cost(result.cost_to_target[cost]) for cost in COST_NAMES]
                else:
                    row += ["not reached", "", ""]
                row.append(f"{result.validation['step']:,.0f}" if result.validation else "")
                if has_published_steps:
                    row.append(_format_published_step(result))
                rows.append(row)
        return Table("Cost to the first validation at the target accuracy, with any pretraining", header, rows)

    def _build_equal_cost_table(self) -> Table:
        rows = []
        for _, column in self._iterate_distinct_columns():
            if len(column) == 1:
                continue
            common_costs = get_common_costs(column)
            for result, curves in column:
                row = list(get_labels(result, self._key_axes))
                for cost, amount in common_costs.items():
                    accuracy = interpolate_accuracy(curves, cost, amount)
                    row.append("" if accuracy is None else f"{accuracy:.2f} at {_format_cost(amount)}")
                rows.append(row)
        header = [*self._key_axes, *COST_NAMES.values()]
        return Table("Validation accuracy (%) at equal cost, interpolated", header, rows)

    def _build_spectrum_table(self) -> Table:
        header = [*self._key_axes, "largest, by seed", "mean of the top", "loss", "weight norm", "converged"]
        rows = [
            [*get_labels(result, self._key_axes), *_summarize_spectra(result.spectra)]
            for result in self._selected_results
            if result.spectra
        ]
        return Table("Eigenvalues of the Hessian", header, rows)

    def _write_plots(self, directory: Path) -> Iterator[Path]:
        for index, (labels, column) in enumerate(self._iterate_distinct_columns(), 1):
            path = directory / _format_plot_filename("curves", index, labels)
            curves = {self._format_legend_label(result): cell_curves for result, cell_curves in column}
            plot_curves(path, curves, self._format_plot_title(directory, labels))
            yield path
        for index, (labels, column) in enumerate(self._columns.items(), 1):
            eigenvalues = {
                self._format_legend_label(result): [spectrum["eigenvalues"] for spectrum in result.spectra]
                for result, _ in column
                if result.spectra
            }
            if eigenvalues:
                path = directory / _format_plot_filename("hessian", index, labels)
                plot_spectra(path, eigenvalues, self._format_plot_title(directory, labels))
                yield path

    def _format_plot_title(self, directory: Path, column_labels: tuple[str, ...]) -> str:
        title = f"{directory.resolve().name} {_format_caption(self._grid.column_axes, column_labels)}"
        return title if self._budget == 1 else f"{title} (budget {self._budget:g})"

    def _format_legend_label(self, result: CellResult) -> str:
        axes = [*self._grid.row_axes, *filter(None, [self._grid.best_of])]
        return _format_caption(axes, get_labels(result, axes))

    def _build_csv_rows(self) -> Iterator[list[Any]]:
        """Yield the header and a row for every cell, including those that best_of did not select."""
        condition_names = [field.name for field in fields(Conditions)]
        yield [
            *self._grid.axes,
            "budget",
            "seeds",
            *CSV_PUBLISHED_COLUMNS,
            *CSV_FIELDS,
            *map("_".join, CSV_NESTED_FIELDS),
            *condition_names,
            "notes",
        ]
        for result in self._results:
            values = (getattr(result, name) for name in CSV_FIELDS)
            yield [
                *result.labels.values(),
                self._budget,
                self._seed_count,
                *(result.published or [None] * len(CSV_PUBLISHED_COLUMNS)),
                *("; ".join(map(str, value)) if isinstance(value, list) else value for value in values),
                *((getattr(result, name) or {}).get(key) for name, key in CSV_NESTED_FIELDS),
                *((result.conditions or {}).get(name) for name in condition_names),
                " ".join(result.notes),
            ]


def collect_warnings(results: Sequence[CellResult]) -> list[str]:
    """Return lines on the conditions of `results`, on stores that differ from their specification, and on failures."""
    warnings = []
    planned_results = [result for result in results if result.conditions]
    for note in dict.fromkeys(note for result in planned_results for note in result.notes):
        names = [result.name for result in planned_results if note in result.notes]
        warnings.append(note if len(names) == len(planned_results) else f"{note} This applies to: {'; '.join(names)}.")

    mismatches = (
        f"{result.store}, where {'; '.join(result.not_comparable)}" for result in results if result.not_comparable
    )
    for mismatch in dict.fromkeys(mismatches):
        warnings.append(f"{NOT_COMPARABLE_MARK} Not comparable with the published values: on {mismatch}.")

    for error in dict.fromkeys(result.error for result in results if result.error):
        names = [result.name for result in results if result.error == error]
        warnings.append(f"Failed: {format_truncated_list(names, 3)}. {error}")
    return warnings


def _format_result(result: CellResult | None, format_value: Callable[[CellResult], str]) -> str:
    if result is None:
        return ""
    if result.error and result.accuracy is None:
        return "failed"
    return format_value(result)


def _summarize_spectra(spectra: Sequence[Mapping[str, Any]]) -> list[str]:
    converged = [flag for spectrum in spectra for flag in spectrum["converged"]]
    return [
        ", ".join(f"{spectrum['eigenvalues'][0]:.4g}" for spectrum in spectra),
        f"{fmean(fmean(spectrum['eigenvalues']) for spectrum in spectra):.4g}",
        f"{fmean(spectrum['loss'] for spectrum in spectra):.4g}",
        f"{fmean(spectrum['weight_norm'] for spectrum in spectra):.4g}",
        f"{sum(converged)} of {len(converged)}",
    ]


def _format_plot_filename(prefix: str, index: int, column_labels: tuple[str, ...]) -> str:
    words = re.findall("[a-z0-9]+", " ".join(column_labels).lower()[:60])
    return f"{'-'.join([prefix, str(index), *words])}.png"


def _format_caption(axes: Sequence[str], labels: Sequence[str]) -> str:
    """Join `labels`, and prefix each number or boolean with its name in `axes`, without which it is ambiguous."""
    return " ".join(
        f"{axis}={label}" if re.fullmatch(r"[\d.e+-]+|true|false", label) else label
        for axis, label in zip(axes, labels, strict=True)
    )


def _format_cost(amount: float) -> str:
    return f"{amount:,.0f}" if amount >= 10 else f"{amount:.2g}"


def _format_published_value(result: CellResult | None) -> str:
    if result is None or result.published is None:
        return ""
    value, ci95, _ = result.published
    text = f"{int(value):,}" if value.isdigit() else value
    return f"{text} ± {ci95}" if ci95 else text


def _format_published_step(result: CellResult) -> str:
    return f"{int(result.published.step):,}" if result.published and result.published.step else ""
