"""Resolves a label file's rows to images, and merges the annotations of several files."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from pipeline.sources.archives import SourceFile
from pipeline.sources.class_splits import SourceLabel
from pipeline.sources.labels.formats import is_csv
from pipeline.sources.labels.locator import ImageLocator
from pipeline.sources.labels.rows import LabelTable
from pipeline.store.manifest import SplitName
from pipeline.utils.errors import FewshardError, format_truncated_list

DIRECTORIES_ONLY = "directories"  # the value of `labels_from` that ignores every label file
CONFLICT_HINT = f"Correct one of them, or choose with --labels-from FILE[,FILE...] or --labels-from {DIRECTORIES_ONLY}."
# Origins of labels and splits other than a file's path, as shown to the user.
DIRECTORY_ORIGIN = "the directories"
WEBDATASET_ORIGIN = "the .cls files"


@dataclass
class Annotations:
    """The labels and splits that one file assigns."""

    origin: str  # the file's path, or WEBDATASET_ORIGIN
    is_explicit: bool  # the user specified the file, so it overrides the directories
    labels: list[tuple[SourceFile, str]] = field(default_factory=list)
    splits: list[tuple[SourceFile, SplitName]] = field(default_factory=list)
    class_splits: list[SourceLabel] = field(default_factory=list)  # of classes that another file defines
    is_csv: bool = False


def has_explicit_labels(annotation_sets: Iterable[Annotations]) -> bool:
    """Return whether any of `annotation_sets` has labels from a file that the user specified."""
    return any(annotations.is_explicit and annotations.labels for annotations in annotation_sets)


def resolve_table(
    table: LabelTable, locator: ImageLocator, is_explicit: bool, has_class_directories: bool
) -> Annotations:
    """Validate `table`, and resolve its rows to images with `locator`.

    `is_explicit` says that the user specified the file, and `has_class_directories` that the source has other labels.
    """
    _validate_table(table, is_explicit, has_class_directories)
    annotations = Annotations(table.file.path, is_explicit, is_csv=is_csv(table.file))
    for reference, row_label, split in table.rows:
        images = list(_resolve_reference(reference, row_label, table.file, locator))
        if not images and row_label is None and split:
            annotations.class_splits.append(SourceLabel(split, reference))
        for image, label in images:
            if label:
                annotations.labels.append((image, label))
            if split:
                annotations.splits.append((image, split))
    if annotations.labels and not any(image.disk_path for image, _ in annotations.labels):
        raise FewshardError(
            f"None of the images in {table.file.path} exists, such as {table.rows[0].reference}. Paths are relative to "
            "the file's directory. Correct them, or specify the images' directory or archive with a second --source."
        )
    return annotations


def merge_annotations[T](
    rows_by_origin: Iterable[tuple[str, list[tuple[SourceFile, T]]]], field_name: str
) -> dict[SourceFile, T]:
    """Merge `rows_by_origin` into one value for each image. Raise if two rows disagree on the value of `field_name`."""
    merged: dict[SourceFile, tuple[str, T]] = {}
    for origin, rows in rows_by_origin:
        for image, value in rows:
            first_origin, first_value = merged.setdefault(image, (origin, value))
            if first_value == value:
                continue
            hint = (
                CONFLICT_HINT if first_origin != origin else f"An image has one {field_name}: delete one of the rows."
            )
            raise FewshardError(
                f"{first_origin} gives {image.path} the {field_name} {first_value!r}, and {origin} gives it {value!r}. "
                f"{hint}"
            )
    return {image: value for image, (_, value) in merged.items()}


def _validate_table(table: LabelTable, is_explicit: bool, has_class_directories: bool) -> None:
    path = table.file.path
    if table.line_errors:
        hint = "Correct or delete those lines"
        if has_class_directories and not is_explicit:
            hint += f", or ignore it with --labels-from {DIRECTORIES_ONLY}"
        raise FewshardError(f"In {path}, {format_truncated_list(table.line_errors, 10)}. {hint}.")
    if not table.rows:
        raise FewshardError(f"{path} has no rows under its header. Add a path and a label for each image.")
    if any(row.label for row in table.rows):
        return
    has_splits = any(row.split for row in table.rows)
    needs_label_column = table.candidate_headings and not has_class_directories
    if needs_label_column or not has_splits:
        alternatives = " or ".join(map(repr, table.candidate_headings))
        suggestion = f" The label may be {alternatives}." if alternatives else ""
        raise FewshardError(
            f"Found no header with the columns path and label in {path}.{suggestion} Specify your own headings with "
            f"--columns PATH,LABEL[,SPLIT], or ignore the file with --labels-from {DIRECTORIES_ONLY}."
        )


def _resolve_reference(
    reference: str, label: str | None, label_file: SourceFile, locator: ImageLocator
) -> Iterator[tuple[SourceFile, str | None]]:
    """Yield the image that `reference` names, or the images of the directory that it names, with their label."""
    directory_images = locator.find_directory_images(reference)
    # In a row with no label, a class directory takes precedence over an image with the same stem.
    is_class = label is None and directory_images
    image = None if is_class else locator.find_image(reference, label_file, label)
    if image:
        yield image, label
    elif directory_images:
        # In a table, the cell after a directory is more often its superclass than its class name.
        class_name = label if label_file.name.lower().endswith(".json") else None
        yield from ((image, class_name) for image in directory_images)
    elif label is not None:
        yield SourceFile(reference, "", 0, 0), label  # reported as unreadable
