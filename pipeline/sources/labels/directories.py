"""Infers the classes and splits of a user's images from the directories that contain them."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

from pipeline.sources.class_splits import SourceLabel, parse_split_name
from pipeline.store.manifest import SplitName
from pipeline.utils.text import make_printable

type Directory = tuple[str, ...]  # the components of its path, starting with the source's name

IMAGE_CONTAINER_PATTERN = re.compile(r"(jpeg)?(images?|imgs?)", re.IGNORECASE)
NUMBERED_CONTAINER_PATTERN = re.compile(r"(part|batch|shard|chunk|images)[ _-]?\d+", re.IGNORECASE)
MASK_PATTERN = re.compile(r"(masks|annotations|segmentations|ground[ _-]?truth)", re.IGNORECASE)
# "train" and "valid" are omitted, since real classes have those names.
UNLABELLED_PATTERN = re.compile(
    r"(test(ing)?|val(idation)?|un_?label+ed|(.*[ _-])?(pred(ict(ions?)?)?|inference))[ _-]?(1|set|data|images?|imgs)?",
    re.IGNORECASE,
)
PLACEHOLDER_CLASS_NAMES = ("unknown", "all", "none")


class ParsedPath(NamedTuple):
    """A directory's path, divided at the component that denotes a split. With no split, all of it is `suffix`."""

    split: SplitName | None
    prefix: Directory
    suffix: Directory


def label_directories(directories: set[Directory], trust_names: bool = False) -> dict[Directory, SourceLabel]:
    """Return the label of each of `directories`, which contain images, and omit those that are not classes.

    With `trust_names`, a directory among classes is a class even if its name, such as "test", suggests otherwise.
    """
    class_directories = _map_to_class_directories(_find_leaf_directories(directories))
    paths = _parse_paths(set(class_directories.values()))
    unlabelled = _find_split_directories(paths, trust_names) | _find_siblings_of_splits(paths)
    if not trust_names:
        unlabelled |= _find_generic_directories(paths)
    labels = _name_classes({directory: path for directory, path in paths.items() if directory not in unlabelled})
    return {
        directory: labels[class_directory]
        for directory, class_directory in class_directories.items()
        if class_directory in labels
    }


def find_directory_splits(directories: set[Directory]) -> dict[Directory, SplitName | None]:
    """Return the split of each of `directories`. Their images are labelled by a file, so none of them is a class."""
    # An empty class name is appended, since the last component is not searched for a split.
    paths = _parse_paths({(*directory, "") for directory in directories})
    return {directory[:-1]: path.split for directory, path in paths.items()}


def _is_split_name(name: str) -> bool:
    return parse_split_name(name, lenient=True) is not None


def _group_by_parent(directories: Iterable[Directory]) -> dict[Directory, set[str]]:
    child_names = defaultdict(set)
    for directory in directories:
        child_names[directory[:-1]].add(directory[-1])
    return child_names


def _count_common_levels(directories: Iterable[Directory]) -> int:
    """Return the length of the prefix that all `directories` have in common."""
    levels = zip(*directories, strict=False)
    return len(list(takewhile(lambda names: len(set(names)) == 1, levels)))


def _find_leaf_directories(directories: set[Directory]) -> set[Directory]:
    ancestors = {directory[:depth] for directory in directories for depth in range(len(directory))}
    return directories - ancestors - {()}


def _map_to_class_directories(directories: set[Directory]) -> dict[Directory, Directory]:
    """Map each of `directories` to its class's directory, which for CLASS/images is CLASS. Omit those of masks."""
    container_parents = {
        parent for parent, names in _group_by_parent(directories).items() if parent and _are_images_and_masks(names)
    }
    class_directories = {}
    for directory in directories:
        if directory[:-1] not in container_parents:
            class_directories[directory] = directory
        elif IMAGE_CONTAINER_PATTERN.fullmatch(directory[-1]):
            class_directories[directory] = directory[:-1]
    # A last component such as "masks" may be a class, and a mask directory with no other beside it is the dataset.
    outside_masks = {
        directory: class_directory
        for directory, class_directory in class_directories.items()
        if not any(map(MASK_PATTERN.fullmatch, class_directory[1:-1]))
    }
    return outside_masks or class_directories


def _are_images_and_masks(names: set[str]) -> bool:
    """Return whether the sibling `names` include an image container, such as "images", and otherwise only masks."""
    container_names = set(filter(IMAGE_CONTAINER_PATTERN.fullmatch, names))
    return bool(container_names) and all(map(MASK_PATTERN.fullmatch, names - container_names))


def _parse_paths(directories: set[Directory]) -> dict[Directory, ParsedPath]:
    """Find the split in each of `directories`. Lenient split names count only if there are two or more splits."""
    split_parents = _find_classes_containing_splits(directories)

    def parse_all(lenient: bool) -> dict[Directory, ParsedPath]:
        return {
            directory: _parse_path(directory, ends_with_split=directory[:-1] in split_parents, lenient=lenient)
            for directory in directories
        }

    lenient_paths = parse_all(lenient=True)
    if len({path.split for path in lenient_paths.values()} - {None}) > 1:
        return lenient_paths
    # By itself, a name such as first_test is only a wrapper directory.
    return parse_all(lenient=False)


def _find_classes_containing_splits(directories: set[Directory]) -> set[Directory]:
    """Return the class directories of a CLASS/SPLIT layout, which has at least two."""
    class_directories = {
        parent
        for parent, names in _group_by_parent(directories).items()
        if parent and not _is_split_name(parent[-1]) and all(map(_is_split_name, names))
    }
    return class_directories if len(class_directories) > 1 else set()


def _parse_path(directory: Directory, ends_with_split: bool, lenient: bool) -> ParsedPath:
    """Divide `directory` at its innermost split. Unless `ends_with_split`, its last name is a class, even "train"."""
    candidate_count = len(directory) if ends_with_split else len(directory) - 1
    for depth in reversed(range(candidate_count)):
        if split := parse_split_name(directory[depth], lenient or ends_with_split):
            # Archives often repeat the split, as in seg_train/seg_train.
            prefix = tuple(name for name in directory[:depth] if parse_split_name(name, lenient=True) != split)
            return ParsedPath(split, prefix, directory[depth + 1 :])
    return ParsedPath(None, (), directory)


def _find_split_directories(paths: dict[Directory, ParsedPath], trust_names: bool) -> set[Directory]:
    """Return the directories that are splits with no classes inside: they and all their siblings have split names."""
    split_directories = set()
    for parent, names in _group_by_parent(paths).items():
        if not all(map(_is_split_name, names)):
            continue
        for name in names:
            path = paths[*parent, name]
            is_in_other_split = path.split not in (None, parse_split_name(name, lenient=True))
            is_only_class = len(names) == 1 and (trust_names or is_in_other_split)  # such as test/train
            if path.suffix and not is_only_class:
                split_directories.add((*parent, name))
    return split_directories


def _find_siblings_of_splits(paths: dict[Directory, ParsedPath]) -> set[Directory]:
    """Return the directories in no split that are beside a split with classes, such as extra beside train/cat."""
    split_parents = {
        directory[: -len(path.suffix) - 1]
        for directory, path in paths.items()
        if path.split and path.suffix and not UNLABELLED_PATTERN.fullmatch(path.suffix[-1])
    }
    siblings = set()
    for directory, path in paths.items():
        if path.split or directory[:-1] not in split_parents:
            continue
        is_source = len(directory) == 1  # which the user may have passed as one class
        if not is_source or _is_split_name(directory[-1]):
            siblings.add(directory)
    return siblings


def _find_generic_directories(paths: dict[Directory, ParsedPath]) -> set[Directory]:
    """Return the directories whose names do not describe a class, such as unlabeled, images and part_1."""
    generic_directories = set()
    for parent, names in _group_by_parent(paths).items():
        are_numbered_containers = all(map(NUMBERED_CONTAINER_PATTERN.fullmatch, names))
        for name in names:
            path = paths[*parent, name]
            is_placeholder = path.split and len(names) == 1 and name.lower() in PLACEHOLDER_CLASS_NAMES
            if path.suffix and (are_numbered_containers or is_placeholder or _is_generic_name(name, names)):
                generic_directories.add((*parent, name))
    return generic_directories


def _is_generic_name(name: str, sibling_names: set[str]) -> bool:
    if IMAGE_CONTAINER_PATTERN.fullmatch(name):
        return True
    # "test1" is unlabelled by itself, and a class beside "test0" or "test2".
    is_in_sequence = name.endswith("1") and not sibling_names.isdisjoint({f"{name[:-1]}0", f"{name[:-1]}2"})
    return bool(UNLABELLED_PATTERN.fullmatch(name)) and not is_in_sequence


def _name_classes(paths: dict[Directory, ParsedPath]) -> dict[Directory, SourceLabel]:
    """Name each class by as many trailing components as distinguish classes, so a class in a group keeps the group."""
    trees = _group_class_paths(paths)
    depths = {key: max(map(len, tree.values())) for key, tree in trees.items()}
    distinct_level_counts = (depths[key] - _count_common_levels(tree.values()) for key, tree in trees.items())
    name_level_count = max([1, *distinct_level_counts])
    labels = {}
    for (source, split), tree in trees.items():
        wrapper_count = max(0, depths[source, split] - name_level_count)
        for directory, class_path in tree.items():
            labels[directory] = SourceLabel(split, make_printable("/".join(class_path[wrapper_count:])))
    return labels


def _group_class_paths(
    paths: dict[Directory, ParsedPath],
) -> dict[tuple[str, SplitName | None], dict[Directory, Directory]]:
    """Return each directory's path without its split and the wrapper directories above that, by source and split."""
    prefixes_by_source = defaultdict(set)
    for directory, path in paths.items():
        if path.split:
            prefixes_by_source[directory[0]].add(path.prefix)
    wrapper_counts = {source: _count_common_levels(prefixes) for source, prefixes in prefixes_by_source.items()}

    trees: dict[tuple[str, SplitName | None], dict[Directory, Directory]] = defaultdict(dict)
    for directory, path in paths.items():
        source = directory[0]
        class_path = path.prefix[wrapper_counts.get(source, 0) :] + path.suffix
        # The path is empty if the source itself is a class, as in CLASS/train.
        trees[source, path.split][directory] = class_path or path.prefix[-1:]
    return trees
