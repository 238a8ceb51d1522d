"""Assigns a user's images their classes and splits. `prepare folder` and every `--support` read their source here."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from pipeline.images.formats import has_image_signature, has_image_suffix, has_unsupported_suffix
from pipeline.sources.archives import SourceFile, format_paths
from pipeline.sources.class_splits import SourceLabel, is_numbered
from pipeline.sources.labels.annotations import DIRECTORIES_ONLY, DIRECTORY_ORIGIN, WEBDATASET_ORIGIN, Annotations
from pipeline.sources.labels.directories import Directory, find_directory_splits, label_directories
from pipeline.sources.labels.image_labels import label_unlisted_images, merge_file_labels
from pipeline.sources.labels.image_splits import ImageSplits, find_image_splits
from pipeline.sources.labels.label_files import read_annotations
from pipeline.store.manifest import ARRAYS_DIRECTORY, MANIFEST_FILE
from pipeline.utils.config import BaseConfig
from pipeline.utils.errors import FewshardError, format_truncated_list
from pipeline.utils.text import fold_case

# A file and a second entry that together identify the directory of a store, a run and a sweep.
OUTPUT_MARKERS = ((MANIFEST_FILE, ARRAYS_DIRECTORY), ("last.pt", "metrics.jsonl"), ("sweep.json", "results.tex"))


class LabelOptions(BaseConfig):
    """The options that control how a user's images are labelled."""

    labels_from: str | None = None
    columns: str | None = None
    class_split: Literal["pool", "separate"] | None = None
    skip_unlabelled: bool = False


class Labelling(NamedTuple):
    """The labels of a source's images, their origin, and what was skipped."""

    labels: dict[SourceFile, SourceLabel]
    label_origin: str
    split_origin: str | None
    unsupported_files: list[SourceFile]  # images in formats that cannot be decoded
    notes: list[str]  # messages about skipped images and unused files
    ignored_file_count: int  # of the files that gave neither an image nor a label


def is_image(file: SourceFile) -> bool:
    """Return whether `file` has an image's suffix or, failing that, an image's signature."""
    if has_image_suffix(file.name):
        return True
    if not file.size:
        return False
    with file.open() as stream:
        return has_image_signature(stream)


def exclude_outputs(files: Sequence[SourceFile]) -> list[SourceFile]:
    """Return `files` without those of any store, run or sweep that is inside a source."""
    output_directories = _find_output_directories(files)
    if not output_directories:
        return list(files)
    return [
        file
        for file in files
        if not any(file.directories[: depth + 1] in output_directories for depth in range(len(file.directories)))
    ]


def label_images(files: Sequence[SourceFile], options: LabelOptions) -> Labelling:
    """Return the class and any split of each labelled image in `files`, under `options`. Reject an ambiguous source."""
    notes: list[str] = []
    input_files = exclude_outputs(files)
    images = list(filter(is_image, input_files))
    unsupported_files = _find_unsupported_images(input_files, images, notes)

    directory_labels = _label_by_directory(images, trust_names=options.labels_from == DIRECTORIES_ONLY)
    has_class_directories = len({label.class_name for label in directory_labels.values()}) > 1
    annotation_sets = read_annotations(
        input_files, images, has_class_directories, options.columns, options.labels_from, notes
    )
    label_file_paths = [annotations.origin for annotations in annotation_sets if annotations.labels]
    if options.columns is not None and not label_file_paths:
        raise FewshardError(f"--columns has no effect: no table in the source has the columns {options.columns}.")

    class_names, directory_splits = _combine_labels(annotation_sets, directory_labels)
    if unlabelled_images := [image for image in images if image not in class_names]:
        if not label_file_paths and not (options.skip_unlabelled and class_names):
            _reject_stray_images(unlabelled_images, images)
            _reject_unlabelled_directories(unlabelled_images, images, bool(class_names), notes)
        notes.append(f"Skipped, with no label ({len(unlabelled_images):,}): {format_paths(unlabelled_images)}.")

    is_pooled = options.class_split == "pool"
    if not annotation_sets and not is_pooled:
        _check_numbered_classes(directory_labels)
    splits, split_origin = find_image_splits(class_names, annotation_sets, directory_splits, is_pooled, notes)
    if annotation_sets:
        _note_case_variants(class_names.values(), notes)

    labels = {image: SourceLabel(splits[image], name) for image, name in class_names.items() if image in splits}
    label_origin = format_truncated_list(label_file_paths) or DIRECTORY_ORIGIN
    ignored_file_count = max(0, len(files) - len(labels) - _count_label_files(annotation_sets))
    return Labelling(labels, label_origin, split_origin, unsupported_files, notes, ignored_file_count)


def describe_labelling(labelling: Labelling) -> str:
    """Return a message that says where the labels and any splits of `labelling` came from."""
    split_text = f" Splits: from {labelling.split_origin}." if labelling.split_origin else ""
    return f"Labels: from {labelling.label_origin}.{split_text}"


def _find_output_directories(files: Sequence[SourceFile]) -> set[Directory]:
    file_entries = {(file.directories, file.name) for file in files}
    directory_entries = {(file.directories[:-1], file.directories[-1]) for file in files if file.directories}
    entries = file_entries | directory_entries
    return {
        file.directories
        for file in files
        for marker_file, second_entry in OUTPUT_MARKERS
        if file.name == marker_file and (file.directories, second_entry) in entries
    }


def _find_unsupported_images(files: list[SourceFile], images: list[SourceFile], notes: list[str]) -> list[SourceFile]:
    image_set = set(images)
    unsupported_files = [file for file in files if has_unsupported_suffix(file.name) and file not in image_set]
    if unsupported_files:
        notes.append(f"Skipped for their format ({len(unsupported_files):,}): {format_paths(unsupported_files)}.")
    return unsupported_files


def _label_by_directory(images: list[SourceFile], trust_names: bool) -> dict[SourceFile, SourceLabel]:
    labels = label_directories({image.directories for image in images}, trust_names)
    return {image: labels[image.directories] for image in images if image.directories in labels}


def _combine_labels(
    annotation_sets: list[Annotations], directory_labels: dict[SourceFile, SourceLabel]
) -> tuple[dict[SourceFile, str], ImageSplits]:
    """Return each labelled image's class, from a file or else from its directory, and its directory's split."""
    class_names = merge_file_labels(annotation_sets, directory_labels)
    split_by_directory = find_directory_splits({image.directories for image in class_names if image.disk_path})
    directory_splits = {image: split_by_directory.get(image.directories) for image in class_names}
    for image, label in label_unlisted_images(class_names, directory_labels, annotation_sets).items():
        class_names[image] = label.class_name
        directory_splits[image] = label.split
    return class_names, directory_splits


def _count_label_files(annotation_sets: list[Annotations]) -> int:
    # WebDataset has one .cls file per label.
    return sum(
        len(annotations.labels) if annotations.origin == WEBDATASET_ORIGIN else 1 for annotations in annotation_sets
    )


def _reject_stray_images(unlabelled_images: list[SourceFile], images: list[SourceFile]) -> None:
    """Raise if any of `unlabelled_images` is in no directory, or in one that has subdirectories of `images`."""
    descendant_by_ancestor = {
        image.directories[:depth]: image.directories for image in images for depth in range(len(image.directories))
    }
    stray_images = [
        image for image in unlabelled_images if image.directories in descendant_by_ancestor or not image.directories
    ]
    if not stray_images:
        return
    example = "/".join(descendant_by_ancestor.get(stray_images[0].directories, ()))
    hint = f"If directories such as {example} are classes, skip" if example else "Skip"
    raise FewshardError(
        f"These images are beside the class directories, not in one: {format_paths(stray_images)}. "
        f"{hint} the images with --skip-unlabelled. Otherwise move the images or those directories."
    )


def _reject_unlabelled_directories(
    unlabelled_images: list[SourceFile], images: list[SourceFile], has_labelled_images: bool, notes: list[str]
) -> None:
    first_directory, *other_directories = dict.fromkeys(image.directories for image in unlabelled_images)
    problem = f"{'/'.join(first_directory)} has no class directories, so its images have no label"
    if other_directories:
        problem += f" (nor in {format_truncated_list(map('/'.join, other_directories))})"
    hint = "Skip them with --skip-unlabelled, or move them" if has_labelled_images else "Put each class in a directory"
    sentences = [f"{problem}.", f"{hint}, or add a file of labels."]
    possible_classes = label_directories({image.directories for image in images}, trust_names=True)
    if len(possible_classes) > 1 and first_directory in possible_classes:
        sentences.append(f"If that is a class name, add --labels-from {DIRECTORIES_ONLY}.")
    raise FewshardError(" ".join([*sentences, *notes]))


def _check_numbered_classes(labels: dict[SourceFile, SourceLabel]) -> None:
    """Raise if two sources with no splits have a class of the same number, which may be two different classes."""
    sources_by_label = defaultdict(set)
    for image, label in labels.items():
        sources_by_label[label].add(image.directories[0])
    for (split, class_name), sources in sources_by_label.items():
        if len(sources) > 1 and not split and is_numbered(class_name):
            raise FewshardError(
                f"{' and '.join(sorted(sources)[:2])} each have a class {class_name}. If one number means one class, "
                "add --class-split pool. Otherwise, set --source to a directory that contains both."
            )


def _note_case_variants(class_names: Iterable[str], notes: list[str]) -> None:
    spellings = defaultdict(list)
    for class_name in sorted(set(class_names)):
        spellings[fold_case(class_name)].append(class_name)
    if variants := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        notes.append(
            "These labels differ only in letter case. If that is a mistake, correct it: "
            f"{format_truncated_list(variants)}."
        )
