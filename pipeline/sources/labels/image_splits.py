"""Determines the source's split for each labelled image, from its label files or its directories."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from pipeline.sources.archives import SourceFile, format_paths
from pipeline.sources.class_splits import is_numbered
from pipeline.sources.labels.annotations import CONFLICT_HINT, DIRECTORY_ORIGIN, Annotations, merge_annotations
from pipeline.store.manifest import SplitName
from pipeline.utils.errors import FewshardError, format_truncated_list
from pipeline.utils.text import fold_case

type ImageSplits = dict[SourceFile, SplitName | None]


class _SplitFile(NamedTuple):
    """The splits that one label file assigns to labelled images, directly or through their classes."""

    annotations: Annotations
    rows: list[tuple[SourceFile, SplitName]]


def find_image_splits(
    labels: dict[SourceFile, str],
    annotation_sets: list[Annotations],
    directory_splits: ImageSplits,
    is_pooled: bool,
    notes: list[str],
) -> tuple[ImageSplits, str | None]:
    """Return the split of each image in `labels` that is kept, and the origin of the splits.

    `annotation_sets` take precedence over `directory_splits`. Skipped images are appended to `notes`. If `is_pooled`
    is set, the classes will be split again, so conflicting and missing splits are accepted.
    """
    split_files = _collect_split_files(annotation_sets, labels)
    splits = {image: directory_splits[image] for image in labels}
    if not split_files:
        if annotation_sets and not _should_keep_directory_splits(splits, labels, annotation_sets):
            return dict.fromkeys(labels), None
        if not is_pooled:
            _reject_partial_splits(splits)
        return splits, DIRECTORY_ORIGIN if any(splits.values()) else None

    if not is_pooled:
        _check_files_agree(split_files)
        _check_directories_agree(split_files, directory_splits)
    for split_file in split_files:
        splits.update(split_file.rows)
    origin = format_truncated_list(split_file.annotations.origin for split_file in split_files)
    return _resolve_unlisted_images(splits, is_pooled, notes), origin


def _collect_split_files(annotation_sets: list[Annotations], labels: dict[SourceFile, str]) -> list[_SplitFile]:
    """Return those of `annotation_sets` that assign a split. Reject an explicit file that assigns nothing."""
    split_files = []
    for annotations in annotation_sets:
        if rows := list(_iterate_splits(annotations, labels)):
            split_files.append(_SplitFile(annotations, rows))
        elif annotations.is_explicit and not annotations.labels:
            raise FewshardError(f"{annotations.origin} lists none of the source's labelled images or classes.")
    return split_files


def _iterate_splits(annotations: Annotations, labels: dict[SourceFile, str]) -> Iterator[tuple[SourceFile, SplitName]]:
    yield from ((image, split) for image, split in annotations.splits if image in labels)
    if not annotations.class_splits:
        return
    splits_by_class = defaultdict(list)
    for split, class_name in annotations.class_splits:
        if split:
            splits_by_class[fold_case(class_name)].append(split)
    for image, label in labels.items():
        for split in splits_by_class.get(fold_case(label), ()):
            yield image, split


def _should_keep_directory_splits(
    splits: ImageSplits, labels: dict[SourceFile, str], annotation_sets: list[Annotations]
) -> bool:
    """Return whether the directories' `splits` apply to `labels` that come from files."""
    class_split_pairs = {(label, splits[image]) for image, label in labels.items()}
    is_split_by_class = len(dict(class_split_pairs)) == len(class_split_pairs) and None not in splits.values()
    # Several files may each number their own classes, which only the splits then tell apart.
    label_file_count = sum(bool(annotations.labels) for annotations in annotation_sets)
    are_labels_ambiguous = label_file_count > 1 and all(map(is_numbered, set(labels.values())))
    return is_split_by_class or are_labels_ambiguous


def _reject_partial_splits(splits: ImageSplits) -> None:
    """Raise if only some of the images are in a split directory."""
    unassigned_images = [image for image, split in splits.items() if split is None]
    if 0 < len(unassigned_images) < len(splits):
        raise FewshardError(
            f"These images are outside train, val and test: {format_paths(unassigned_images)}. Move or remove them, "
            "or re-split all the classes with --class-split pool."
        )


def _check_files_agree(split_files: list[_SplitFile]) -> None:
    """Raise if two rows assign different splits to one image."""
    merge_annotations(((annotations.origin, rows) for annotations, rows in split_files), "split")


def _check_directories_agree(split_files: list[_SplitFile], directory_splits: ImageSplits) -> None:
    """Raise if a file that the user did not specify contradicts the split directories."""
    listed_directory_splits = {directory_splits[image] for _, rows in split_files for image, _ in rows}
    if len(listed_directory_splits - {None}) < 2:
        return  # such as few-shot lists of ImageNet's train directory
    for annotations, rows in split_files:
        if annotations.is_explicit:
            continue
        for image, split in rows:
            directory_split = directory_splits[image]
            is_val_from_train = split == "val" and directory_split == "train"  # a common way to hold out images
            if directory_split not in (None, split) and not is_val_from_train:
                raise FewshardError(
                    f"{annotations.origin} puts {image.path} in {split}, and its directory in {directory_split}. "
                    f"{CONFLICT_HINT}"
                )


def _resolve_unlisted_images(splits: ImageSplits, is_pooled: bool, notes: list[str]) -> ImageSplits:
    """Handle the images that have no split in `splits`, although the source has split files."""
    unlisted_images = [image for image, split in splits.items() if split is None]
    if "train" not in splits.values():  # the files list only the held-out images
        return {image: split or "train" for image, split in splits.items()}
    if is_pooled or not unlisted_images:
        return splits
    notes.append(f"Skipped, in no split's list ({len(unlisted_images):,}): {format_paths(unlisted_images)}.")
    return {image: split for image, split in splits.items() if split}
