"""Formats tables as text, Markdown, LaTeX and CSV. Every format escapes the text that a user supplied."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

NUMBER_PATTERN = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")
FORMULA_START_PATTERN = re.compile(r"\s*[=+@-]|[\t\r\n]")
LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after \\, a bracket or a star would be read as its argument
    "*": "{*}",
    "±": r"$\pm$",
    "†": r"\dag{}",
}


@dataclass(frozen=True)
class Table:
    """A titled table of unescaped text."""

    title: str
    header: list[str]
    rows: list[list[str]]


def format_text(title: str, tables: Sequence[Table], notes: Sequence[str]) -> str:
    """Return `title`, `tables` with aligned columns, and `notes`, for a terminal."""
    blocks = [title]
    for table in tables:
        rows = [list(map(_sanitize_line, row)) for row in (table.header, *table.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)
        blocks.append("\n".join([table.title, *lines]))
    return "\n\n".join([*blocks, "\n".join(notes)])


def format_markdown(title: str, tables: Sequence[Table], notes: Sequence[str], plots: Sequence[str]) -> str:
    """Return a Markdown document of `title`, `tables`, `notes`, and the image files named in `plots`."""
    blocks = [f"# {_escape_markdown(title)}"]
    for table in tables:
        rows = [table.header, ["---"] * len(table.header), *table.rows]
        blocks.append(f"## {_escape_markdown(table.title)}")
        blocks.append("\n".join(f"| {' | '.join(map(_escape_markdown, row))} |" for row in rows))
    blocks.append("\n".join(f"- {_escape_markdown(note)}" for note in notes))
    blocks += [f"![{name}]({name})" for name in plots]
    return "\n\n".join(blocks) + "\n"


def format_latex(tables: Sequence[Table], notes: Sequence[str]) -> str:
    """Return a LaTeX environment for each of `tables`, with `notes` under the first."""
    blocks = []
    for index, table in enumerate(tables):
        lines = [
            r"\begin{table}",
            rf"\caption{{{_escape_latex(table.title)}}}",
            rf"\begin{{tabular}}{{{'l' * len(table.header)}}}",
            r"\hline",
            _format_latex_row(table.header),
            r"\hline",
            *map(_format_latex_row, table.rows),
            r"\hline",
            r"\end{tabular}",
        ]
        if index == 0:
            lines += [rf"\par{{\footnotesize {_escape_latex(note)}}}" for note in notes]
        lines.append(r"\end{table}")
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks) + "\n"


def format_csv(rows: Iterable[Iterable[Any]]) -> str:
    """Return `rows` as CSV, with no cell that a spreadsheet would evaluate as a formula."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(_escape_formula, row) for row in rows)
    return buffer.getvalue()


def _format_latex_row(row: list[str]) -> str:
    return " & ".join(map(_escape_latex, row)) + r" \\"


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", _sanitize_line(text))


def _escape_latex(text: str) -> str:
    return _sanitize_line(text).translate(str.maketrans(LATEX_ESCAPES))


def _escape_formula(value: Any) -> Any:
    is_formula = isinstance(value, str) and FORMULA_START_PATTERN.match(value) and not NUMBER_PATTERN.fullmatch(value)
    return f"'{value}" if is_formula else value


def _sanitize_line(text: str) -> str:
    """Return `text` on one line and without control characters, which a terminal would interpret."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", "?", " ".join(text.split()))
