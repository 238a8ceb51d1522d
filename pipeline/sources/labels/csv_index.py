"""Parses tables of image paths and labels, as spreadsheets save them. Every cell stays a string."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from pipeline.images.formats import has_image_suffix
from pipeline.sources.archives import SourceFile
from pipeline.sources.class_splits import parse_split_name
from pipeline.sources.labels.rows import LabelTable, UnknownFormatError
from pipeline.store.manifest import SplitName
from pipeline.utils.errors import FewshardError
from pipeline.utils.text import fold_case

DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 50
SAMPLED_LINE_COUNT = 200
# For each role, a later pattern applies only if no column matches an earlier one.
HEADING_PATTERNS = {
    "path": [
        r"(image|img|photo)?(file)?(path|name)|(image|img|photo)?file|image|img|photo",
        r"(image|img|photo|file)?id(code)?",
    ],
    "label": [
        r"(class)?label|class|classname|category",
        r"(label|category)name|labels|classes|species|breed|choice|diagnosis|target",
        r"(class|label|category)(id|index|idx)",
    ],
    "split": [r"split|set|subset", r"dataset"],
}
ZERO_PATTERN = re.compile(r"(0+(\.0*)?(e[+-]?\d+)?|false)?", re.IGNORECASE)
ONE_PATTERN = re.compile(r"1(\.0*)?(e[+-]?0+)?|true", re.IGNORECASE)

type Line = tuple[int, list[str]]  # the line number and the cells


class CsvHeader(NamedTuple):
    """A table's header line, and the columns that were recognised in it."""

    line_number: int  # 0 if the file has no header
    cells: list[str]
    column_indices: dict[str, int]  # by role: path, label or split


def read_csv(
    file: SourceFile, text: str, columns: str | None, file_split: SplitName | None, is_known: Callable[[str], bool]
) -> LabelTable:
    """Parse `text`, the content of `file`, by the usual headings or by those in `columns`.

    Rows default to `file_split`. `is_known` returns whether a cell names an image or a directory of the source.
    """
    try:
        delimiter, header = _find_header(file, text, columns, is_known)
        lines = [(number, cells) for number, cells in _iterate_lines(text, delimiter) if number > header.line_number]
    except csv.Error as error:
        raise UnknownFormatError(f"Cannot read {file.path} as a CSV file ({error}). Is a quote left open?") from None
    return parse_lines(file, header, lines, file_split, delimiter)


def match_columns(file: SourceFile, headings: list[str], columns: str | None) -> dict[str, int]:
    """Return the index in `headings` of each role's column, and reject a header of `file` that is ambiguous.

    If `columns` names the headings to use, the result has either all of them or none.
    """
    patterns_by_role = HEADING_PATTERNS if columns is None else _parse_columns_option(columns)
    normalized_headings = list(map(_normalize_heading, headings))
    indices_by_role: dict[str, list[int]] = {}
    for role, patterns in patterns_by_role.items():
        for pattern in patterns:
            indices = [index for index, heading in enumerate(normalized_headings) if re.fullmatch(pattern, heading)]
            if indices:
                indices_by_role[role] = indices
                break
    if len(indices_by_role) > 1:  # a line that matches one role only may be a title or data
        _require_unique_columns(file, headings, indices_by_role)
    if columns and len(indices_by_role) < len(patterns_by_role):
        return {}
    return {role: indices[0] for role, indices in indices_by_role.items()}


def parse_lines(
    file: SourceFile, header: CsvHeader, lines: list[Line], file_split: SplitName | None, delimiter: str
) -> LabelTable:
    """Convert the `lines` below `header` into the table of `file`. Rows default to `file_split`.

    An invalid line adds an error to the table, which may mention the `delimiter`.
    """
    if header.line_number:  # concatenated files repeat the header
        lines = [(line_number, cells) for line_number, cells in lines if cells != header.cells]
    table = LabelTable(file)
    column_indices = _select_columns(header, lines)
    one_hot_indices = []
    if "label" not in column_indices:
        other_indices = [
            index for index, heading in enumerate(header.cells) if heading and index not in column_indices.values()
        ]
        one_hot_indices = _find_one_hot_columns(lines, other_indices)
        if header.line_number and not one_hot_indices:
            table.candidate_headings = [header.cells[index] for index in other_indices if _is_categorical(lines, index)]

    for line_number, cells in lines:
        fields = {role: _get_cell(cells, index) for role, index in column_indices.items()}
        one_hot_cells = {header.cells[index]: _get_cell(cells, index) for index in one_hot_indices}
        try:
            if any(cells[len(header.cells) :]):
                raise _InvalidLineError(f"has more cells than the header (quote text that contains {delimiter!r})")
            _check_fields(fields)
            split = _parse_split_cell(fields["split"]) if "split" in fields else file_split
            label = _parse_one_hot_label(one_hot_cells) if one_hot_cells else fields.get("label")
        except _InvalidLineError as error:
            table.line_errors.append(f"line {line_number} {error}")
            continue
        if one_hot_cells and label == "Unlabeled":  # Roboflow's column for an image with no class
            continue
        table.add_row(fields["path"], label, split)
    return table


class _InvalidLineError(Exception):
    """A line cannot be converted into a row. The text continues a sentence that starts with the line number."""


def _check_fields(fields: dict[str, str]) -> None:
    for role, value in fields.items():
        if not value:
            raise _InvalidLineError(f"has no {role}")
    if any("\n" in value or "\r" in value for value in fields.values()):
        raise _InvalidLineError("ends a cell of several lines (is a quote left open?)")


def _parse_split_cell(cell: str) -> SplitName:
    split = parse_split_name(cell, lenient=True)
    if not split:
        raise _InvalidLineError(f"has the split {cell!r}, not train, val or test")
    return split


def _parse_one_hot_label(cells_by_heading: dict[str, str]) -> str:
    """Return the heading of the only cell that is 1."""
    headings = [heading for heading, cell in cells_by_heading.items() if not ZERO_PATTERN.fullmatch(cell)]
    for heading in headings:
        if not ONE_PATTERN.fullmatch(cells_by_heading[heading]):
            raise _InvalidLineError(f"has {cells_by_heading[heading]!r} under {heading!r}, not 0 or 1")
    if len(headings) != 1:
        raise _InvalidLineError(f"marks {len(headings)} classes, not one")
    return headings[0]


def _normalize_heading(heading: str) -> str:
    return re.sub(r"[\s_.#-]", "", fold_case(heading))


def _get_cell(cells: list[str], index: int) -> str:
    return cells[index] if index < len(cells) else ""


def _parse_columns_option(columns: str) -> dict[str, list[str]]:
    """Convert the value of --columns into the form of HEADING_PATTERNS."""
    headings = columns.split(",")
    if not 2 <= len(headings) <= len(HEADING_PATTERNS):
        raise FewshardError(f"--columns takes headings as PATH,LABEL or PATH,LABEL,SPLIT, not {columns!r}.")
    return {
        role: [re.escape(_normalize_heading(heading))]
        for role, heading in zip(HEADING_PATTERNS, headings, strict=False)
    }


def _require_unique_columns(file: SourceFile, headings: list[str], indices_by_role: dict[str, list[int]]) -> None:
    for role, indices in indices_by_role.items():
        if len(indices) > 1:
            alternatives = " or ".join(repr(headings[index]) for index in indices)
            raise FewshardError(
                f"In {file.path}, the {role} could be the column {alternatives}. "
                "Select one with --columns PATH,LABEL[,SPLIT]."
            )


def _select_columns(header: CsvHeader, lines: list[Line]) -> dict[str, int]:
    """Return the column indices of `header`, corrected for what `lines` contain."""
    column_indices = dict(header.column_indices)
    if "path" not in column_indices:  # the table assigns splits to classes, so a class name is the reference
        column_indices["path"] = column_indices.pop("label")
    split_index = column_indices.get("split")
    # A column "dataset" may instead say where an image came from.
    if split_index is not None and _normalize_heading(header.cells[split_index]) == "dataset":
        splits = (parse_split_name(_get_cell(cells, split_index), lenient=True) for _, cells in lines)
        if not all(splits):
            del column_indices["split"]
    return column_indices


def _find_one_hot_columns(lines: list[Line], indices: list[int]) -> list[int]:
    """Return those of `indices` that mostly contain 0 or 1, if most `lines` have exactly one 1 among them."""
    sampled_rows = [cells for _, cells in lines[:: max(1, len(lines) // SAMPLED_LINE_COUNT)]]

    def is_majority(flags: Iterable[bool]) -> bool:
        return sum(flags) > len(sampled_rows) / 2

    def is_binary(cell: str) -> bool:
        return bool(ZERO_PATTERN.fullmatch(cell) or ONE_PATTERN.fullmatch(cell))

    binary_indices = [
        index for index in indices if is_majority(is_binary(_get_cell(cells, index)) for cells in sampled_rows)
    ]

    def has_single_one(cells: list[str]) -> bool:
        return sum(bool(ONE_PATTERN.fullmatch(_get_cell(cells, index))) for index in binary_indices) == 1

    return binary_indices if len(binary_indices) > 1 and is_majority(map(has_single_one, sampled_rows)) else []


def _is_categorical(lines: list[Line], index: int) -> bool:
    return 2 <= len({_get_cell(cells, index) for _, cells in lines}) <= len(lines) / 2


def _iterate_lines(text: str, delimiter: str) -> Iterator[Line]:
    """Yield the non-empty lines of `text`, with their cells stripped."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells):
            yield reader.line_num, cells


def _find_header(
    file: SourceFile, text: str, columns: str | None, is_known: Callable[[str], bool]
) -> tuple[str, CsvHeader]:
    """Return the delimiter and the header of `text`."""
    first_lines = {delimiter: list(islice(_iterate_lines(text, delimiter), MAX_TITLE_ROWS)) for delimiter in DELIMITERS}
    for delimiter, lines in first_lines.items():
        for line_number, cells in lines:
            column_indices = match_columns(file, cells, columns)
            if {"path", "label"} <= column_indices.keys():
                return delimiter, CsvHeader(line_number, cells, column_indices)
    if columns is None:
        split_line_counts = {
            delimiter: sum(len(cells) > 1 for _, cells in lines) for delimiter, lines in first_lines.items()
        }
        for delimiter in sorted(DELIMITERS, key=split_line_counts.__getitem__, reverse=True):
            if header := _infer_header(file, first_lines[delimiter], is_known):
                return delimiter, header
    raise UnknownFormatError(
        f"Found no header with the columns {columns or 'path and label'} in {file.path}, which starts "
        f"{text.strip()[:60]!r}. Add one, or specify your own headings with --columns PATH,LABEL[,SPLIT]."
    )


def _infer_header(file: SourceFile, lines: list[Line], is_known: Callable[[str], bool]) -> CsvHeader | None:
    """Infer the header from the first of `lines` that names an image or a directory, which is the first data row."""
    reference_position = _find_first_reference(lines, is_known)
    if reference_position is None:
        return None
    line_index, path_index = reference_position
    _, cells = lines[line_index]
    if line_index == 0:  # no header: the columns are a path and, optionally, a label
        if path_index != 0 or len(cells) > 2:
            return None
        return CsvHeader(0, cells, {"path": 0, "label": 1} if len(cells) == 2 else {"path": 0})

    line_number, headings = lines[line_index - 1]
    if len(headings) < len(cells):
        return None
    column_indices = match_columns(file, headings, None)
    is_class_table = column_indices.keys() == {"label", "split"}
    if not is_class_table and len(headings) > 1:
        column_indices = {"path": path_index, **column_indices}
    return CsvHeader(line_number, headings, column_indices) if column_indices.keys() & {"path", "label"} else None


def _find_first_reference(lines: list[Line], is_known: Callable[[str], bool]) -> tuple[int, int] | None:
    """Return the index in `lines` and the column index of the first cell that names an image or a directory."""
    for line_index, (_, cells) in enumerate(lines):
        for column_index, cell in enumerate(cells):
            if has_image_suffix(cell) or is_known(cell):
                return line_index, column_index
    return None
