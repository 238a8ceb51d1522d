"""Reconciles the labels from label files with the classes that the directories define."""

from collections import Counter, defaultdict
from typing import NamedTuple

from pipeline.sources.archives import SourceFile
from pipeline.sources.class_splits import SourceLabel
from pipeline.sources.labels.annotations import (
    CONFLICT_HINT,
    WEBDATASET_ORIGIN,
    Annotations,
    has_explicit_labels,
    merge_annotations,
)
from pipeline.utils.errors import FewshardError
from pipeline.utils.text import fold_case

MIN_AGREEMENT = 0.8  # the fraction of a file's labels that must match the directories for those to be classes too


class _LabelPair(NamedTuple):
    image: SourceFile
    file_label: str
    directory_label: str


def merge_file_labels(
    annotation_sets: list[Annotations], directory_labels: dict[SourceFile, SourceLabel]
) -> dict[SourceFile, str]:
    """Return each image's label from `annotation_sets`. Raise if they contradict each other or `directory_labels`."""
    labels_by_origin = [
        (annotations.origin, _reconcile_labels(annotations, directory_labels)) for annotations in annotation_sets
    ]
    return merge_annotations(labels_by_origin, "label")


def label_unlisted_images(
    file_labels: dict[SourceFile, str],
    directory_labels: dict[SourceFile, SourceLabel],
    annotation_sets: list[Annotations],
) -> dict[SourceFile, SourceLabel]:
    """Label the images that are missing from `file_labels` by their `directory_labels`.

    Images that `annotation_sets` appear to omit on purpose stay unlabelled.
    """
    if not file_labels:
        return directory_labels
    if has_explicit_labels(annotation_sets):
        return {}
    label_by_directory = _match_directories_to_labels(file_labels, directory_labels)
    class_names = set(file_labels.values())
    files_have_splits = any(annotations.splits for annotations in annotation_sets)
    listed_splits = {directory_labels[image].split for image in file_labels if image in directory_labels}
    labels = {}
    for image, (split, directory) in directory_labels.items():
        if image in file_labels:
            continue
        is_in_unlisted_split = split and split not in listed_splits
        is_in_class_directory = label_by_directory or directory in class_names
        if is_in_unlisted_split or (is_in_class_directory and not files_have_splits):
            labels[image] = SourceLabel(split, label_by_directory.get(directory, directory))
    return labels


def _match_directories_to_labels(
    file_labels: dict[SourceFile, str], directory_labels: dict[SourceFile, SourceLabel]
) -> dict[str, str]:
    """Return the file label of each directory if two or more correspond one to one, and otherwise nothing."""
    pairs = {
        (directory_labels[image].class_name, label) for image, label in file_labels.items() if image in directory_labels
    }
    label_by_directory = dict(pairs)
    is_one_to_one = len(pairs) == len(set(label_by_directory.values())) > 1
    return label_by_directory if is_one_to_one else {}


def _reconcile_labels(
    annotations: Annotations, directory_labels: dict[SourceFile, SourceLabel]
) -> list[tuple[SourceFile, str]]:
    """Return the labels of `annotations`, with directory names instead of the numbers that correspond to them."""
    if annotations.origin == WEBDATASET_ORIGIN:
        return annotations.labels
    pairs = [
        _LabelPair(image, label, directory_labels[image].class_name)
        for image, label in annotations.labels
        if image in directory_labels
    ]
    majority_labels = _find_majority_labels(pairs)
    is_one_to_one = len(set(majority_labels.values())) == len(majority_labels) > 1
    outliers = [pair for pair in pairs if pair.file_label != majority_labels[pair.directory_label]]

    if not annotations.is_explicit:
        conflicts = _find_name_conflicts(annotations, pairs)
        if is_one_to_one and len(outliers) <= (1 - MIN_AGREEMENT) * len(pairs):
            conflicts += outliers
        if conflicts:
            image, label, directory = conflicts[0]
            raise FewshardError(
                f"{annotations.origin} labels {image.path} {label!r}, and its directory {directory!r}. {CONFLICT_HINT}"
            )

    are_directory_indices = is_one_to_one and not outliers and all(map(str.isdecimal, majority_labels.values()))
    if not are_directory_indices or (annotations.is_explicit and annotations.is_csv):
        return annotations.labels
    directory_by_label = {label: directory for directory, label in majority_labels.items()}
    return [(image, directory_by_label.get(label, label)) for image, label in annotations.labels]


def _find_majority_labels(pairs: list[_LabelPair]) -> dict[str, str]:
    """Return the most common file label in each class directory."""
    label_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for pair in pairs:
        label_counts[pair.directory_label][pair.file_label] += 1
    return {directory: counts.most_common(1)[0][0] for directory, counts in label_counts.items()}


def _find_name_conflicts(annotations: Annotations, pairs: list[_LabelPair]) -> list[_LabelPair]:
    """Return the `pairs` whose directory is named after one of the file's classes, but not after their own."""
    class_names = {fold_case(label) for _, label in annotations.labels if not label.isdecimal()}
    conflicts = []
    for pair in pairs:
        directory = fold_case(pair.directory_label)
        if directory in class_names and directory != fold_case(pair.file_label):
            conflicts.append(pair)
    return conflicts
