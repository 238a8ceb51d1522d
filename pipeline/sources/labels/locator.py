"""Resolves the references in a label file to images."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property
from itertools import takewhile
from pathlib import PurePosixPath

from pipeline.images.formats import has_image_suffix
from pipeline.sources.archives import SourceFile
from pipeline.sources.labels.directories import Directory
from pipeline.utils.errors import FewshardError, format_truncated_list
from pipeline.utils.text import decode_file_name, encode_file_name, fold_case, make_printable


class ImageLocator:
    """Searches a source's `images`, and the disk beside a label file. Letter case matters only to break a tie."""

    def __init__(self, images: Sequence[SourceFile]) -> None:
        self._images = images
        self._index_directory = cache(_index_directory)

    @cached_property
    def _images_by_name(self) -> dict[str, dict[Directory, list[SourceFile]]]:
        """The images by case-folded name, with and without the extension, and then by directory."""
        images_by_name: dict[str, dict[Directory, list[SourceFile]]] = defaultdict(dict)
        for directory, images in self._images_by_directory.items():
            for image in images:
                for key in {fold_case(image.name), fold_case(_get_stem(image.name))}:
                    images_by_name[key].setdefault(directory, []).append(image)
        return images_by_name

    @cached_property
    def _images_by_directory(self) -> dict[Directory, list[SourceFile]]:
        images_by_directory = defaultdict(list)
        for image in self._images:
            images_by_directory[image.directories].append(image)
        return images_by_directory

    @cached_property
    def _images_by_absolute_path(self) -> dict[str, SourceFile]:
        return {os.path.abspath(image.disk_path): image for image in self._images if image.is_standalone}

    @cached_property
    def _directories_by_suffix(self) -> dict[Directory, dict[Directory, None]]:
        """An ordered set of directories for each suffix of their case-folded paths."""
        directories_by_suffix: dict[Directory, dict[Directory, None]] = defaultdict(dict)
        for directory in self._images_by_directory:
            for depth in range(len(directory) + 1):
                suffix = tuple(map(fold_case, directory[depth:]))
                directories_by_suffix[suffix][directory] = None
        return directories_by_suffix

    def has_image_named(self, name: str) -> bool:
        """Return whether `name` is the file name or the stem of any image."""
        return fold_case(name) in self._images_by_name

    def is_known(self, reference: str, label_file: SourceFile) -> bool:
        """Return whether `reference`, from `label_file`, may name an image or a directory of images."""
        name = fold_case(PurePosixPath(reference).name)
        if name in self._images_by_name or (name,) in self._directories_by_suffix:
            return True
        return bool(self._find_on_disk(reference, label_file))

    def find_image(self, reference: str, label_file: SourceFile, label: str | None = None) -> SourceFile | None:
        """Return the image at `reference`, relative to `label_file`, or else the one with the longest common suffix.

        A directory that is named `label` breaks a tie. Raise if several images match equally well.
        """
        if disk_path := self._find_on_disk(reference, label_file):
            listed_image = self._images_by_absolute_path.get(os.path.abspath(disk_path))
            return listed_image or SourceFile(reference, disk_path, 0, os.path.getsize(disk_path))
        components = PurePosixPath(reference).parts or ("",)
        candidates = self._find_candidates(components)
        if len(candidates) > 1:
            ranks = [_rank_candidate(image, components, label_file, label) for image in candidates]
            best_rank = max(ranks)
            candidates = [image for image, rank in zip(candidates, ranks, strict=True) if rank == best_rank]
        if len(candidates) > 1:
            paths = format_truncated_list(image.path for image in candidates)
            raise FewshardError(f"In {label_file.path}, {reference} could be {paths}. Specify its full path there.")
        return candidates[0] if candidates else None

    def find_directory_images(self, reference: str) -> list[SourceFile]:
        """Return the images in the directories whose paths have the longest suffix in common with `reference`."""
        components = PurePosixPath(reference).parts
        if not components or (fold_case(components[-1]),) not in self._directories_by_suffix:
            return []
        directories = self._match_directories(components)
        return [image for directory in directories for image in self._images_by_directory[directory]]

    def _find_candidates(self, components: Sequence[str]) -> list[SourceFile]:
        """Return the images that are named as the last of `components`, in the directories that best match the rest."""
        # If the reference's own directory exists, a file of the same name in another directory is not the image.
        directories = self._match_directories(components[:-1])
        images_by_directory = self._images_by_name.get(fold_case(components[-1]), {})
        # Either set may be as large as the source, so iterate over the smaller one.
        smaller, larger = sorted([directories.keys(), images_by_directory.keys()], key=len)
        return [image for directory in smaller if directory in larger for image in images_by_directory[directory]]

    def _match_directories(self, components: Sequence[str]) -> dict[Directory, None]:
        """Return the directories with the longest suffix in common with `components`. That suffix may be empty."""
        names = tuple(map(fold_case, components))
        for depth in range(len(names) + 1):
            if directories := self._directories_by_suffix.get(names[depth:]):
                return directories
        return {}

    def _find_on_disk(self, reference: str, label_file: SourceFile) -> str | None:
        """Return the path of the file at `reference`, beside `label_file` or in an `images` directory there."""
        if not label_file.is_standalone or "\0" in reference:
            return None
        for subdirectory in ("", "images"):
            directory = os.path.join(os.path.dirname(label_file.disk_path), subdirectory)
            path = os.path.join(directory, encode_file_name(reference))
            if not os.path.isfile(path):
                path = self._join_ignoring_case(directory, reference)
            if os.path.isfile(path):
                return path
        return None

    def _join_ignoring_case(self, directory: str, reference: str) -> str:
        """Append `reference` to `directory`, spelling each component as on disk wherever that is unambiguous."""
        path = directory
        for component in PurePosixPath(reference).parts:
            spellings = self._index_directory(path).get(fold_case(component), [])
            path = os.path.join(path, spellings[0] if len(spellings) == 1 else encode_file_name(component))
        return path


def _get_stem(name: str) -> str:
    return os.path.splitext(name)[0]


def _rank_candidate(
    image: SourceFile, components: Sequence[str], label_file: SourceFile, label: str | None
) -> tuple[int, bool, int]:
    """Rank `image` by exact letter case, then by being under `label_file`'s directory, then by its directory names."""
    directories = image.directories
    exact_match_count = _count_common_suffix((*directories, image.name), components)
    label_directory = label_file.directories
    is_under_label_directory = bool(label_directory) and directories[: len(label_directory)] == label_directory
    # For train.csv, the images are likely to be in train, in train_images or in a directory named as their label.
    stem = _get_stem(label_file.name)
    likely_name_count = sum(name in directories for name in (stem, f"{stem}_images", label))
    return exact_match_count, is_under_label_directory, likely_name_count


def _count_common_suffix(first: Sequence[str], second: Sequence[str]) -> int:
    """Return the number of trailing components that the paths `first` and `second` have in common."""
    pairs = zip(reversed(first), reversed(second), strict=False)
    return sum(1 for _ in takewhile(lambda pair: make_printable(pair[0]) == make_printable(pair[1]), pairs))


def _index_directory(directory: str) -> dict[str, list[str]]:
    """Return the names in `directory` by their case-folded spelling and, for images, also by that of their stem."""
    directory = directory or "."
    if not os.path.isdir(directory):
        return {}
    spellings = defaultdict(list)
    for name in os.listdir(directory):
        spellings[fold_case(decode_file_name(name))].append(name)
        if has_image_suffix(name):
            spellings[fold_case(decode_file_name(_get_stem(name)))].append(name)
    return spellings
