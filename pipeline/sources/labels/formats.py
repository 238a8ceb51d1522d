"""Parses each known format of label or split file into a `LabelTable`."""

import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from pipeline.images.formats import has_image_suffix
from pipeline.sources.archives import SourceFile
from pipeline.sources.class_splits import parse_split_name
from pipeline.sources.labels.csv_index import DELIMITERS, CsvHeader, match_columns, parse_lines, read_csv
from pipeline.sources.labels.rows import LabelTable, UnknownFormatError, read_text
from pipeline.store.manifest import SplitName

LABEL_SUFFIX_PATTERN = re.compile(r"\.(csv|tsv|txt|lst|json|jsonl)$", re.IGNORECASE)
# A path and an optional label. The path ends with an image's extension or, without one, at the first space.
LIST_LINE_PATTERN = re.compile(
    r"(.*?\.(?:jpe?g|png|tiff?|bmp|webp|gif|p[pgb]m|avif|hei[cf])|\S+)(?:\s+([^\t]+)(?:\t.*)?)?", re.IGNORECASE
)
NUMBER_LIST_PATTERN = re.compile(r"[-\d.]+(\s+[-\d.]+)+")
SHARD_SUFFIX_PATTERN = re.compile(r"[-_.]?\d+(-of-\d+)?$")


def read_label_file(
    file: SourceFile, columns: str | None, file_split: SplitName | None, is_known: Callable[[str], bool]
) -> LabelTable:
    """Parse `file` according to its suffix, by the usual headings or by those in `columns`.

    Rows default to `file_split`. `is_known` returns whether a string names an image or a directory of the source.
    """
    text = read_text(file)
    suffix = file.name.rpartition(".")[2].lower()
    if suffix in ("json", "jsonl"):
        return _read_json(file, text, suffix == "jsonl", columns, file_split)
    if suffix in ("txt", "lst") and columns is None:
        with suppress(UnknownFormatError):
            return _read_list(file, text, file_split, is_known)
    return read_csv(file, text, columns, file_split, is_known)


def is_csv(file: SourceFile) -> bool:
    """Return whether `file` has the suffix of a comma-separated or tab-separated table."""
    return file.name.lower().endswith((".csv", ".tsv"))


def iterate_webdataset_labels(
    images: Sequence[SourceFile], files: Sequence[SourceFile]
) -> Iterator[tuple[SourceFile, str, SplitName | None]]:
    """Yield each of `images` that has a .cls member in `files`, with its label and the split in its shard's name."""
    label_members = {_get_sample_key(file): file for file in files if file.name.endswith(".cls")}
    if not label_members:
        return
    for image in images:
        if member := label_members.get(_get_sample_key(image)):
            yield image, read_text(member).strip(), _get_shard_split(image)


def _get_sample_key(file: SourceFile) -> tuple[tuple[str, ...], str]:
    return file.directories, file.name.partition(".")[0]


def _get_shard_split(image: SourceFile) -> SplitName | None:
    """Return the split in the name of the innermost shard or directory above `image` that has one."""
    for name in reversed(image.directories):
        if split := parse_split_name(SHARD_SUFFIX_PATTERN.sub("", name), lenient=True):
            return split
    return None


def _read_list(file: SourceFile, text: str, split: SplitName | None, is_known: Callable[[str], bool]) -> LabelTable:
    """Parse lines of `path label`, of paths alone, or of class names."""
    table = LabelTable(file)
    for line in map(str.strip, text.splitlines()):
        if line and not line.startswith("#"):
            reference, label = _parse_list_line(file, line, is_known)
            table.add_row(reference, label, split)
    for row in table.rows[:2]:
        if any(delimiter in row.reference for delimiter in DELIMITERS) and not is_known(row.reference):
            raise UnknownFormatError(f"{file.path} is a delimited table, not a list.")
    return table


def _parse_list_line(file: SourceFile, line: str, is_known: Callable[[str], bool]) -> tuple[str, str | None]:
    """Split `line` into a reference and a label. With no label, all of it is the reference, spaces included."""
    match = LIST_LINE_PATTERN.fullmatch(line)
    if not match or not match[2] or is_known(line):
        return line, None
    path, label = match.groups()
    if NUMBER_LIST_PATTERN.fullmatch(label):
        raise UnknownFormatError(f"{file.path} has several numbers after a path, so its label is ambiguous.")
    if is_known(path) or "." in path:
        return path, label
    return line, None


def _read_json(file: SourceFile, text: str, is_jsonl: bool, columns: str | None, split: SplitName | None) -> LabelTable:
    try:
        content = _decode_json_lines(text) if is_jsonl else json.loads(text)
        match content:
            case dict():
                table = LabelTable(file)
                for reference, label, row_split in _iterate_object_rows(content, split):
                    table.add_row(reference, label, row_split)
                return table
            case [dict(), *_]:  # as in Hugging Face's metadata.jsonl
                return _read_records(file, content, columns, split)
            case _:
                raise ValueError("it has none of the known formats")
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise UnknownFormatError(f"Cannot read labels or splits from {file.path}: {error}.") from None


def _decode_json_lines(text: str) -> list[Any]:
    return [json.loads(line) for line in io.StringIO(text, newline=None) if line.strip()]


def _iterate_object_rows(
    content: dict[str, Any], split: SplitName | None
) -> Iterator[tuple[Any, Any, SplitName | None]]:
    """Yield the reference, label and split of each entry of the JSON object `content`."""
    match content:
        case {"class_names": list(class_names), "class_roots": list(class_roots)}:  # easyfsl
            for root, class_name in zip(class_roots, class_names, strict=True):
                yield root, class_name, split
        case {"image_names": list(paths), "image_labels": list(labels)}:  # CloserLookFewShot
            class_names = content.get("label_names", [])
            has_class_names = all(0 <= label < len(class_names) for label in labels)
            for path, label in zip(paths, labels, strict=True):
                yield path, class_names[label] if has_class_names else label, split
        case _ if split_lists := _find_split_lists(content):
            for list_split, entries in split_lists:
                for entry in entries:  # CoOp's [path, class index, class name], or only a path or a class name
                    reference, *labels = entry if isinstance(entry, list) else [entry]
                    yield reference, labels[-1] if labels else None, list_split
        case _ if content and all(map(has_image_suffix, content)):
            for path, label in content.items():
                if not isinstance(label, str | int):
                    raise ValueError(f"the label of {path} is not a string or a number")
                yield path, label, split
        case _:
            raise ValueError("it has none of the known formats")


def _find_split_lists(content: dict[str, Any]) -> list[tuple[SplitName, list[Any]]]:
    """Return the lists in `content` whose keys denote a split, each with that split."""
    lists = ((parse_split_name(key, lenient=True), value) for key, value in content.items() if isinstance(value, list))
    return [(split, entries) for split, entries in lists if split]


def _read_records(
    file: SourceFile, records: list[dict[str, Any]], columns: str | None, split: SplitName | None
) -> LabelTable:
    """Parse `records` as a table whose headings are their keys."""
    keys = list(dict.fromkeys(key for record in records for key in record))
    column_indices = match_columns(file, keys, columns)
    if "path" not in column_indices:
        raise ValueError(
            f"its records have no {columns or 'path'}. Specify their keys with --columns PATH,LABEL[,SPLIT]"
        )
    rows = (["" if record.get(key) is None else str(record[key]) for key in keys] for record in records)
    return parse_lines(file, CsvHeader(1, keys, column_indices), list(enumerate(rows, 1)), split, ",")
