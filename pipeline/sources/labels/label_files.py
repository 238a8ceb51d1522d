"""Selects and reads the files of a source that label or split its images."""

import os
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import partial

from pipeline.sources.archives import SourceFile
from pipeline.sources.class_splits import parse_split_name
from pipeline.sources.labels.annotations import (
    DIRECTORIES_ONLY,
    WEBDATASET_ORIGIN,
    Annotations,
    has_explicit_labels,
    resolve_table,
)
from pipeline.sources.labels.formats import LABEL_SUFFIX_PATTERN, is_csv, iterate_webdataset_labels, read_label_file
from pipeline.sources.labels.locator import ImageLocator
from pipeline.sources.labels.rows import LabelRow, LabelTable, UnknownFormatError
from pipeline.store.manifest import SplitName
from pipeline.utils.errors import FewshardError, format_truncated_list

LIKELY_NAME_PATTERN = re.compile(r"label|class|train|test|val|base|novel|split|truth|target", re.IGNORECASE)
PLACEHOLDER_NAME_PATTERN = re.compile(r"submission", re.IGNORECASE)
UNSUPPORTED_SUFFIX_PATTERN = re.compile(r"\.(xlsx?|ods|parquet|mat)$", re.IGNORECASE)
JSON_KEY_PATTERN = re.compile(
    rb'"[^"]{0,20}(label|class|category|train|val|test|base|novel|file_name)[^"]{0,20}"\s*:', re.IGNORECASE
)
SNIFFED_BYTES = 2**16
SAMPLED_ROW_COUNT = 200


def read_annotations(
    files: Sequence[SourceFile],
    images: Sequence[SourceFile],
    has_class_directories: bool,
    columns: str | None,
    labels_from: str | None,
    notes: list[str],
) -> list[Annotations]:
    """Return the annotations of `images` from each label file in `files`, and append unused files to `notes`.

    `columns` and `labels_from` are the user's options. With `has_class_directories`, no label file is required.
    """
    if labels_from == DIRECTORIES_ONLY:
        _reject_explicit_label_files(files)
        return []
    _note_unsupported_files(files, notes)
    candidates = _list_candidates(files, labels_from)
    annotation_sets = _read_candidates(candidates, ImageLocator(images), has_class_directories, columns, notes)
    if labels_from is None and not has_explicit_labels(annotation_sets):
        webdataset_annotations = _read_webdataset_annotations(images, files)
        if webdataset_annotations.labels:
            annotation_sets.append(webdataset_annotations)
    return annotation_sets


def _reject_explicit_label_files(files: Sequence[SourceFile]) -> None:
    if paths := [file.path for file in files if not file.directories and LABEL_SUFFIX_PATTERN.search(file.name)]:
        raise FewshardError(
            f"--labels-from {DIRECTORIES_ONLY} would ignore {format_truncated_list(paths)}. Omit one of them."
        )


def _note_unsupported_files(files: Sequence[SourceFile], notes: list[str]) -> None:
    paths = [file.path for file in files if UNSUPPORTED_SUFFIX_PATTERN.search(file.name) and _has_likely_name(file)]
    if paths:
        notes.append(f"Not using {format_truncated_list(paths)}. If that contains labels or splits, save it as CSV.")


def _has_likely_name(file: SourceFile) -> bool:
    return bool(LIKELY_NAME_PATTERN.search(file.name))


def _list_candidates(files: Sequence[SourceFile], labels_from: str | None) -> dict[SourceFile, bool]:
    """Return the files that may contain labels, each with whether the user specified it."""
    label_files = _list_label_files(files)
    if labels_from is None:
        return {file: not file.directories for file in label_files}
    candidates = {file: True for file in label_files if not file.directories}
    for pattern in labels_from.split(","):
        matches = [file for file in label_files if _matches_path(file, pattern.strip())]
        if not matches:
            raise FewshardError(
                f"--labels-from takes {DIRECTORIES_ONLY}, or names of label files in the source, and none is "
                f"{pattern!r}. The source has: {format_truncated_list(file.path for file in label_files) or 'none'}."
            )
        candidates |= dict.fromkeys(matches, True)
    return candidates


def _list_label_files(files: Sequence[SourceFile]) -> list[SourceFile]:
    """Return the `files` with a label suffix. One that is both a source and inside another source is listed once."""
    label_files = [file for file in files if LABEL_SUFFIX_PATTERN.search(file.name)]
    source_paths = {os.path.abspath(file.disk_path) for file in label_files if not file.directories}

    def is_duplicate(file: SourceFile) -> bool:
        return bool(file.directories) and file.is_standalone and os.path.abspath(file.disk_path) in source_paths

    return [file for file in label_files if not is_duplicate(file)]


def _matches_path(file: SourceFile, pattern: str) -> bool:
    return f"/{file.path}".endswith(f"/{pattern}") or fnmatchcase(f"/{file.path}", f"*/{pattern}")


def _read_candidates(
    candidates: dict[SourceFile, bool],
    locator: ImageLocator,
    has_class_directories: bool,
    columns: str | None,
    notes: list[str],
) -> list[Annotations]:
    """Read the relevant `candidates`. Explicit ones come first, since their labels override those of the others."""
    annotation_sets = []
    is_overridden = False
    for file in sorted(candidates, key=lambda file: not candidates[file]):
        is_explicit = candidates[file]
        if not is_explicit and not _may_contain_labels(file, locator):
            continue
        if not is_explicit and PLACEHOLDER_NAME_PATTERN.search(file.name):
            notes.append(f"Not using {file.path}, whose labels are placeholders.")
            continue
        file_split = _get_file_split(file, lenient=len(candidates) > 1)
        try:
            table = read_label_file(file, columns, file_split, partial(locator.is_known, label_file=file))
        except FewshardError as error:
            if is_explicit or (not is_overridden and _is_required(file, error, candidates, has_class_directories)):
                raise
            if is_csv(file):
                notes.append(f"Not using {file.path}, which has no columns of paths and labels.")
            continue
        if _describes_other_copy(table, locator):
            notes.append(f"Using only the class split of {file.path}: the images that it lists are not in the source.")
            table.rows = list(dict.fromkeys(LabelRow(str(row.label), None, row.split) for row in table.rows))
        if not is_explicit and is_overridden and any(row.label for row in table.rows):
            notes.append(f"Not using {file.path}, since another file was specified for the labels.")
        elif is_explicit or _is_relevant(table, locator, has_class_directories, notes):
            annotations = resolve_table(table, locator, is_explicit, has_class_directories)
            annotation_sets.append(annotations)
            is_overridden |= has_explicit_labels([annotations])
    return annotation_sets


def _read_webdataset_annotations(images: Sequence[SourceFile], files: Sequence[SourceFile]) -> Annotations:
    annotations = Annotations(WEBDATASET_ORIGIN, is_explicit=True)
    for image, label, split in iterate_webdataset_labels(images, files):
        annotations.labels.append((image, label))
        if split:
            annotations.splits.append((image, split))
    return annotations


def _may_contain_labels(file: SourceFile, locator: ImageLocator) -> bool:
    """Check `file` without parsing it, since a source may have an annotation file per image, or one of gigabytes."""
    stem = LABEL_SUFFIX_PATTERN.sub("", file.name)
    if not file.size or (locator.has_image_named(stem) and not parse_split_name(stem, lenient=True)):
        return False
    if ".json" not in file.name.lower() or "label" in stem.lower():
        return True
    with file.open() as stream:
        return bool(JSON_KEY_PATTERN.search(stream.read(SNIFFED_BYTES)))


def _get_file_split(file: SourceFile, lenient: bool) -> SplitName | None:
    """Return the split in the name of `file`. A name such as first_test.csv has one only if `lenient` is set."""
    stem = LABEL_SUFFIX_PATTERN.sub("", file.name)
    split = parse_split_name(stem, lenient)
    if split or not lenient:
        return split
    word_splits = {parse_split_name(word) for word in re.split(r"[\s_.-]+", stem)} - {None}
    return word_splits.pop() if len(word_splits) == 1 else None


def _is_required(
    file: SourceFile, error: FewshardError, candidates: Iterable[SourceFile], has_class_directories: bool
) -> bool:
    """Return whether `error` from parsing `file`, which the user did not specify, is fatal."""
    if not has_class_directories and is_csv(file) and sum(map(is_csv, candidates)) == 1:
        return True  # the only table of a source with no other labels
    if isinstance(error, UnknownFormatError) or not _has_likely_name(file):
        return False
    return is_csv(file) or not has_class_directories or _get_file_split(file, lenient=True) is not None


def _sample_rows(table: LabelTable) -> list[LabelRow]:
    return table.rows[:: max(1, len(table.rows) // SAMPLED_ROW_COUNT)]


def _describes_other_copy(table: LabelTable, locator: ImageLocator) -> bool:
    """Return whether `table` splits the source's class directories, but lists the images of another copy of them."""
    rows = _sample_rows(table)
    if not all(row.label and row.split and not locator.is_known(row.reference, table.file) for row in rows):
        return False
    labels = (str(row.label) for row in rows)
    return any(locator.find_directory_images(label) for label in labels if not label.isdecimal())


def _is_relevant(table: LabelTable, locator: ImageLocator, has_class_directories: bool, notes: list[str]) -> bool:
    """Return whether `table`, which the user did not specify, labels or splits the source's images."""
    file = table.file
    sampled_rows = _sample_rows(table)
    known_count = sum(locator.is_known(row.reference, file) for row in sampled_rows)
    if not known_count:
        return _is_relevant_without_images(table, has_class_directories, notes)
    if table.candidate_headings:
        if _has_likely_name(file) or not has_class_directories:
            return True  # so that validation reports the missing label column
        notes.append(f"Not using {file.path}, which has no label column. --columns can specify one.")
    if any(row.split for row in table.rows):
        return True
    labels = {row.label for row in table.rows} - {None}
    if not labels or is_csv(file):
        return bool(labels)
    has_captions = has_class_directories and len(labels) == len(table.rows)
    is_prose = known_count < len(sampled_rows) / 2
    return not has_captions and not is_prose


def _is_relevant_without_images(table: LabelTable, has_class_directories: bool, notes: list[str]) -> bool:
    """Return whether to use `table` although none of its sampled rows names an image or a directory of the source."""
    file = table.file
    has_splits = any(row.split for row in table.rows)
    if all(row.label is None for row in table.rows):
        return has_splits  # it may list the classes of another file
    if is_csv(file) and _has_likely_name(file) and not has_class_directories and not has_splits:
        return True  # so that its missing images are reported
    if is_csv(file) or _has_likely_name(file):
        notes.append(f"Not using {file.path}: its images, such as {table.rows[0].reference}, are not in the source.")
    return False
