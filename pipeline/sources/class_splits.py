"""Assigns each of a user's classes to train, val or test."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from pipeline.store.manifest import SPLITS, SplitName
from pipeline.utils.console import logger
from pipeline.utils.errors import FewshardError, format_truncated_list
from pipeline.utils.text import fold_case

SPLIT_ALIASES: dict[str, SplitName] = {
    **{name: name for name in SPLITS},
    "valid": "val",
    "validation": "val",
    "training": "train",
    "testing": "test",
}
LENIENT_SPLIT_ALIASES: dict[str, SplitName] = {**SPLIT_ALIASES, "base": "train", "novel": "test"}
LENIENT_SPLIT_PATTERN = re.compile(
    rf"(?:.*[ _-])?({'|'.join(SPLIT_ALIASES)})(?:[ _-]?(?:set|data|images?|imgs|split))?|(base|novel)", re.IGNORECASE
)
NUMBERED_CLASS_PATTERN = re.compile(r"(class|label|category|character|c)?[ _-]?\d{1,6}")  # matched against lower case
VAL_FRACTION = 0.16
TEST_FRACTION = 0.20
MIN_RECOMMENDED_CLASSES = 15  # five for each split
NO_TRAINING_HINT = (
    "To classify these classes, you need no training: `fewshard eval --support DIR` gives the accuracy to expect, and "
    "`fewshard predict --support DIR IMAGE...` labels new images."
)


class SourceLabel(NamedTuple):
    """An image's class in the source, and its split if the source has one."""

    split: SplitName | None
    class_name: str


class SplitAssignment(NamedTuple):
    """The store's split and class name for each source label."""

    rule: str  # recorded in the manifest as `class_split`
    store_labels: dict[SourceLabel, tuple[SplitName, str]]


def parse_split_name(name: str, lenient: bool = False) -> SplitName | None:
    """Return the split that the directory or file `name` denotes, if any.

    With `lenient`, names such as meta-train, test_set and novel denote a split too.
    """
    match = LENIENT_SPLIT_PATTERN.fullmatch(name) if lenient else None
    if match:
        return LENIENT_SPLIT_ALIASES.get((match[1] or match[2]).lower())
    return SPLIT_ALIASES.get(name.lower())


def is_numbered(class_name: str) -> bool:
    """Return whether `class_name` is only a number, such as 7 or class_07, which two sources may use differently."""
    return bool(NUMBERED_CLASS_PATTERN.fullmatch(fold_case(class_name)))


def assign_splits(labels: set[SourceLabel], mode: str | None, seed: int | None) -> SplitAssignment:
    """Assign `labels` to splits. `mode` is pool, separate, or None to infer it. `seed` seeds any new split."""
    class_names, keeps_splits = name_classes(labels, mode)
    if keeps_splits:
        store_labels = {label: (label.split, name) for label, name in class_names.items() if label.split}
        return _keep_source_splits(store_labels, seed)

    seed = seed or 0
    class_splits = split_by_hash(class_names.values(), seed)
    source_splits = [split for split in SPLITS if any(label.split == split for label in labels)]
    if len(source_splits) > 1:
        rule = f"pooled-hash-{seed}"
        reason = f"Pooled the images of {', '.join(source_splits)}, since few-shot splits share no class"
    else:
        rule = f"hash-{seed}"
        reason = "Using no predefined split"
    _log_class_splits(reason, class_splits, seed)
    return SplitAssignment(rule, {label: (class_splits[name], name) for label, name in class_names.items()})


def name_classes(labels: set[SourceLabel], mode: str | None) -> tuple[dict[SourceLabel, str], bool]:
    """Return the class name of each of `labels`, and whether the source's splits are kept.

    `mode` is pool, separate, or None to infer it.
    """
    names_by_split: dict[SplitName, set[str]] = defaultdict(set)
    for split, name in labels:
        if split:
            names_by_split[split].add(name)
    canonical_names = _find_canonical_names(labels, names_by_split)
    split_counts = Counter(canonical_names[name] for names in names_by_split.values() for name in names)
    shared_names = sorted(name for name, count in split_counts.items() if count > 1)

    if mode == "separate" and not shared_names:
        raise FewshardError("--class-split separate has no effect: no class name is in two splits. Omit it.")
    if mode is None and shared_names:
        _require_poolable(shared_names, are_all_shared=set(split_counts.values()) == {len(names_by_split)})
        mode = "pool"
    if mode == "pool" or names_by_split.keys() <= {"train"}:
        return {label: canonical_names[label.class_name] for label in labels}, False
    if shared_names:
        return {label: f"{label.split}/{label.class_name}" for label in labels}, True
    return {label: label.class_name for label in labels}, True


def split_by_hash(class_names: Iterable[str], seed: int = 0) -> dict[str, SplitName]:
    """Assign `class_names` to splits in the order of their hashes under `seed`."""
    hash_keys = _get_hash_keys(set(class_names))
    sorted_keys = _sort_by_hash(hash_keys.values(), seed)
    class_count = len(sorted_keys)
    if class_count < len(SPLITS):
        raise FewshardError(
            f"Train, val and test each need classes of their own, and there are only {class_count}: "
            f"{format_truncated_list(sorted_keys)}. Set --source to a directory with one subdirectory per class, "
            f"or to a file of paths and labels. {NO_TRAINING_HINT}"
        )
    if class_count < MIN_RECOMMENDED_CLASSES:
        logger.warning(f"{class_count} classes are too few to train on well. {NO_TRAINING_HINT}")
    val_count = _count_held_out_classes(VAL_FRACTION, class_count, len(SPLITS))
    test_count = _count_held_out_classes(TEST_FRACTION, class_count, len(SPLITS))
    counts = (class_count - val_count - test_count, val_count, test_count)
    splits = (split for split, count in zip(SPLITS, counts, strict=True) for _ in range(count))
    split_by_key = dict(zip(sorted_keys, splits, strict=True))
    return {name: split_by_key[key] for name, key in hash_keys.items()}


def _get_hash_keys(class_names: set[str]) -> dict[str, str]:
    """Give one key, and so one split, to classes such as photo/cat and sketch/cat, unless they are numbered."""
    base_names = {name: name.rpartition("/")[2] for name in class_names}
    group_counts = Counter(base_names.values())
    return {
        name: base_name if group_counts[base_name] > 1 and not is_numbered(base_name) else name
        for name, base_name in base_names.items()
    }


def _sort_by_hash(names: Iterable[str], seed: int) -> list[str]:
    """Sort the distinct `names` by SHA-256, which no library version can change."""
    return sorted(set(names), key=lambda name: hashlib.sha256(f"{seed}:{name}".encode()).digest())


def _count_held_out_classes(fraction: float, class_count: int, split_count: int) -> int:
    """Return `fraction` of `class_count`, but enough for 5-way or else 2-way episodes if every split can have that."""
    min_count = next(way for way in (5, 2, 1) if way * split_count <= class_count)
    return max(round(fraction * class_count), min_count)


def _find_canonical_names(labels: set[SourceLabel], names_by_split: dict[SplitName, set[str]]) -> dict[str, str]:
    """Map each class name to one spelling. Letter case is ignored across splits, unless it matters within one."""
    class_names = sorted({label.class_name for label in labels})
    is_case_sensitive = any(len(set(map(fold_case, names))) < len(names) for names in names_by_split.values())
    if is_case_sensitive or not names_by_split:
        return {name: name for name in class_names}
    spellings = {fold_case(name): name for name in class_names}
    return {name: spellings[fold_case(name)] for name in class_names}


def _require_poolable(shared_names: list[str], are_all_shared: bool) -> None:
    """Raise unless every class is in every split, and the `shared_names` are more than numbers."""
    if not are_all_shared:
        reason = "Other classes are not"
    elif all(map(is_numbered, shared_names)):
        reason = "They are only numbered, so may be different classes"
    else:
        return
    raise FewshardError(
        f"These classes are in more than one of train, val and test: {format_truncated_list(shared_names)}. {reason}. "
        "If one name means one class, --class-split pool pools the images and splits them by class. "
        "If each split has classes of its own, --class-split separate keeps the splits."
    )


def _keep_source_splits(store_labels: dict[SourceLabel, tuple[SplitName, str]], seed: int | None) -> SplitAssignment:
    splits = {split for split, _ in store_labels.values()}
    train_names = {name for split, name in store_labels.values() if split == "train"}
    if "val" not in splits and len(train_names) >= 4:  # an episode needs two classes, in train and in val
        return _hold_out_val_classes(store_labels, train_names, seed or 0)
    if seed is not None:
        raise FewshardError("--split-seed has no effect on a predefined split. Omit it, or add --class-split pool.")
    if len(splits) == 1:
        logger.info(f"Found only {splits.pop()} classes, and kept that split. To re-split, add --class-split pool.")
    return SplitAssignment("folders", store_labels)


def _hold_out_val_classes(
    store_labels: dict[SourceLabel, tuple[SplitName, str]], train_names: set[str], seed: int
) -> SplitAssignment:
    val_count = _count_held_out_classes(VAL_FRACTION / (1 - TEST_FRACTION), len(train_names), split_count=2)
    val_names = set(_sort_by_hash(train_names, seed)[-val_count:])
    store_labels = {
        label: ("val" if name in val_names else split, name) for label, (split, name) in store_labels.items()
    }
    class_splits = {name: split for split, name in store_labels.values()}
    _log_class_splits("Found no val classes, so some train classes become val", class_splits, seed)
    return SplitAssignment(f"folders-val-hash-{seed}", store_labels)


def _log_class_splits(reason: str, class_splits: dict[str, SplitName], seed: int) -> None:
    logger.info(f'{reason}. Splitting the classes in the order of sha256("{seed}:NAME"):')
    for split in SPLITS:
        names = sorted(name for name in class_splits if class_splits[name] == split)
        logger.info(f"  {split} ({len(names):,}): {format_truncated_list(names, 20)}")
