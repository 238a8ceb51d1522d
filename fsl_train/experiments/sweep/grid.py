"""Reads a grid file, and expands it into cells."""

import itertools
import re
import string
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from fsl_train.recipes.loading import TomlTable, merge_tables, parse_toml
from pipeline.utils.config import BaseConfig
from pipeline.utils.errors import FewshardError, get_choice

GRID_DIRECTORY = Path(__file__).parent / "grids"
# In natural order, so that figure10 follows figure9.
BUILTIN_GRIDS = {
    path.stem: path
    for path in sorted(
        GRID_DIRECTORY.glob("*.toml"), key=lambda path: (path.stem.rstrip(string.digits), len(path.stem), path.stem)
    )
}
PUBLISHED_PATTERN = re.compile(r"(\d+(?:\.\d+)?)(?: ± (\d+(?:\.\d+)?))?(?: at (\d+))?")
Selection = dict[str, list[str]]  # the selected labels, by axis


class PublishedValue(NamedTuple):
    """A paper's result, as text so that 76.70 keeps its trailing zero."""

    value: str
    ci95: str | None
    step: str | None


@dataclass(frozen=True)
class Cell:
    """One combination of a grid's labels, with its merged settings."""

    labels: dict[str, str]  # by axis
    settings: TomlTable
    published: PublishedValue | None

    @property
    def name(self) -> str:
        """The cell's AXIS=LABEL pairs."""
        return " ".join(f"{axis}={label}" for axis, label in self.labels.items())


class Grid(BaseConfig):
    """The contents of a grid file."""

    description: str = ""
    notes: list[str] = Field(default_factory=list)
    measure: Literal["accuracy", "parameters"] = "accuracy"
    cell: TomlTable = Field(default_factory=dict)  # the base settings of every cell
    axes: dict[str, dict[str, TomlTable]] = Field(min_length=1)  # axis -> label -> settings
    rules: list[TomlTable] = Field(default_factory=list)
    only: TomlTable = Field(default_factory=dict)
    rows: list[str] = Field(default_factory=list)  # by default the first axis; the other axes make the columns
    best_of: str | None = None  # of this axis, a table shows the label that validated best
    published: dict[str, list[str]] = Field(default_factory=dict)

    @field_validator("axes", mode="before")
    @classmethod
    def _expand_list_axes(cls, axes: Any) -> Any:
        """Replace each list in `axes`, such as `lr = [0.1, 0.2]`, with labels that each set that key."""
        if not isinstance(axes, dict):
            return axes
        expanded_axes = dict(axes)
        for axis, values in axes.items():
            if isinstance(values, list):
                expanded_axes[axis] = {_format_label(value): _nest_value(axis, value) for value in values}
        return expanded_axes

    @model_validator(mode="after")
    def _validate_axes(self) -> Self:
        for axis in [*self.rows, *filter(None, [self.best_of])]:
            get_choice(self.axes, axis, "axis")
        if not all(self.axes.values()) or not self.table_axes:
            raise ValueError("every axis needs a value, and best_of cannot be the only axis")
        if self.best_of in self.rows or len(set(self.rows)) < len(self.rows):
            raise ValueError("rows and best_of name an axis twice")
        if not all(isinstance(rule.get("when"), dict) for rule in self.rules):
            raise ValueError("every rule needs a table such as when = { shot = 1 }")
        return self

    @cached_property
    def labels_by_axis(self) -> Selection:
        """The labels of every axis, after the grid's [only] table."""
        return {axis: list(labels) for axis, labels in self.axes.items()} | self._parse_selection(self.only)

    @property
    def table_axes(self) -> list[str]:
        """The axes that distinguish the cells of a table."""
        axes = [axis for axis in self.axes if axis != self.best_of]
        return [axis for axis in axes if len(self.labels_by_axis[axis]) > 1 or axis in self.rows] or axes[:1]

    @property
    def row_axes(self) -> list[str]:
        """The axes that distinguish the rows of a table."""
        return self.rows or self.table_axes[:1]

    @property
    def column_axes(self) -> list[str]:
        """The axes that distinguish the columns of a table."""
        return [axis for axis in self.table_axes if axis not in self.row_axes]

    def expand_cells(self, only: Sequence[str] = ()) -> list[Cell]:
        """Return the cells that match one of the AXIS=LABEL pairs in `only` on each axis that it names."""
        selection = self._parse_only_pairs(only)
        published_values = self._parse_published_values()
        rules = [
            (self._parse_selection(rule["when"]), {key: value for key, value in rule.items() if key != "when"})
            for rule in self.rules
        ]
        cells = []
        for combination in itertools.product(*self.labels_by_axis.values()):
            labels = dict(zip(self.labels_by_axis, combination, strict=True))
            layers = [self.axes[axis][label] for axis, label in labels.items()]
            layers += [changes for condition, changes in rules if _matches_selection(labels, condition)]
            settings = dict(self.cell)
            for layer in layers:
                settings = merge_tables(settings, layer)
            is_skipped = settings.pop("skip", False)
            if not is_skipped and _matches_selection(labels, selection):
                published = published_values.get(tuple(labels[axis] for axis in self.table_axes))
                cells.append(Cell(labels, settings, published))
        if not cells:
            condition_text = f" with {' and '.join(only)}" if only else ""
            raise FewshardError(f"The grid has no cell{condition_text}.")
        return cells

    def _parse_only_pairs(self, pairs: Sequence[str]) -> Selection:
        selection: Selection = {}
        for pair in pairs:
            axis, equals, label = pair.partition("=")
            if not equals:
                raise FewshardError(f"--only takes AXIS=LABEL, not {pair!r}. The axes are: {', '.join(self.axes)}.")
            selection.setdefault(axis, []).append(label)
        return self._parse_selection(selection)

    def _parse_selection(self, table: TomlTable) -> Selection:
        """Validate `table`, which maps axes to a label or a list of labels."""
        selection = {}
        for axis, value in table.items():
            values = value if isinstance(value, list) else [value]
            selection[axis] = list(dict.fromkeys(map(_format_label, values)))
            for label in selection[axis]:
                get_choice(get_choice(self.axes, axis, "axis"), label, axis)
        return selection

    def _parse_published_values(self) -> dict[tuple[str, ...], PublishedValue]:
        """Return the values of [published], by their labels on `table_axes`.

        A key joins a label of each of those axes but the last, and its list has an entry for each label of the last.
        """
        *leading_labels, last_labels = (self.labels_by_axis[axis] for axis in self.table_axes)
        labels_by_key = {" ".join(labels): labels for labels in itertools.product(*leading_labels)}
        values: dict[tuple[str, ...], PublishedValue] = {}
        for key, texts in self.published.items():
            labels = get_choice(labels_by_key, key, "key of [published]")
            if len(texts) != len(last_labels) or not all(PUBLISHED_PATTERN.fullmatch(text) for text in texts if text):
                raise FewshardError(
                    f'[published] needs a value like "49.42 ± 0.78" or "" for each of {", ".join(last_labels)} '
                    f"in {key!r}."
                )
            for label, text in zip(last_labels, texts, strict=True):
                if match := PUBLISHED_PATTERN.fullmatch(text):
                    values[*labels, label] = PublishedValue(*match.groups())
        return values


def describe_sweeps() -> dict[str, str]:
    """Return the description of each built-in grid, by name."""
    return {name: read_grid(name).description for name in BUILTIN_GRIDS}


def read_grid(name_or_file: str | Path) -> Grid:
    """Return the built-in grid or the TOML file `name_or_file`, merged over any grid that it extends."""
    path = _resolve_grid_path(str(name_or_file), Path())
    return Grid.parse(_read_grid_table(path, ()), f"the grid {name_or_file}")


def _resolve_grid_path(name: str, directory: Path) -> Path:
    is_file = name not in BUILTIN_GRIDS and ((directory / name).is_file() or name.endswith(".toml"))
    return directory / name if is_file else get_choice(BUILTIN_GRIDS, name, "sweep")


def _read_grid_table(path: Path, extended_by: tuple[Path, ...]) -> TomlTable:
    if path.resolve() in extended_by:
        raise FewshardError(f"The grid {path} extends itself.")
    try:
        table = parse_toml(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise FewshardError(f"Cannot read the grid {path}: {error}") from None
    if "extends" not in table:
        return table
    base_path = _resolve_grid_path(str(table.pop("extends")), path.parent)
    base = _read_grid_table(base_path, (*extended_by, path.resolve()))
    base.pop("published", None)  # those values belong to the base's own cells
    merged = merge_tables(base, table)
    for key in ("rules", "notes"):
        if isinstance(base.get(key), list) and isinstance(table.get(key), list):
            merged[key] = base[key] + table[key]
    return merged


def _matches_selection(labels: dict[str, str], selection: Selection) -> bool:
    return all(labels[axis] in selected_labels for axis, selected_labels in selection.items())


def _format_label(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _nest_value(dotted_key: str, value: Any) -> TomlTable:
    for key in reversed(dotted_key.split(".")):
        value = {key: value}
    return value
