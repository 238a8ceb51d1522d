"""The common table that every label file format is parsed into."""

from dataclasses import dataclass, field
from typing import NamedTuple

from pipeline.sources.archives import SourceFile
from pipeline.store.manifest import SplitName
from pipeline.utils.errors import FewshardError
from pipeline.utils.text import make_printable


class UnknownFormatError(FewshardError):
    """A file has none of the known label formats. That is fatal only if the file is required."""


class LabelRow(NamedTuple):
    """One entry of a label file."""

    reference: str  # the path of an image or a directory or, in a row with no label, a class name
    label: str | None
    split: SplitName | None


@dataclass
class LabelTable:
    """The parsed content of a label file."""

    file: SourceFile
    rows: list[LabelRow] = field(default_factory=list)
    line_errors: list[str] = field(default_factory=list)  # one for each line that produced no row
    candidate_headings: list[str] = field(default_factory=list)  # possible label columns, if none is recognised

    def add_row(self, reference: object, label: object, split: SplitName | None) -> None:
        """Append a row in `split`, with forward slashes in `reference` and single spaces in `label`."""
        path = str(reference).replace("\\", "/")
        label_text = None if label is None else make_printable(" ".join(str(label).split()))
        self.rows.append(LabelRow(path, label_text, split))


def read_text(file: SourceFile) -> str:
    """Decode `file` as UTF-8, with or without a byte-order mark. An error names the first invalid line."""
    try:
        return file.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise FewshardError(f'{file.path} is not UTF-8 text (line {line_number}). Save it as "CSV UTF-8".') from None
