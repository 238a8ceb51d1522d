"""The schema and text of audit.json, which lists duplicate images, and the episode shapes that a store supports."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, Literal

from pipeline.store.manifest import ImageClass, Manifest, SplitName
from pipeline.utils.config import BaseConfig
from pipeline.utils.errors import format_truncated_list

AUDIT_FILE = "audit.json"
CONTACT_SHEET_FILE = "contact-sheet.png"
STANDARD_WAY = 5
STANDARD_SHOT = 5
STANDARD_QUERY = 15
MAX_PRINTED_GROUPS = 10
SCOPE_LABELS = {"within_class": "within a class", "across_classes": "across classes", "across_splits": "across splits"}

MatchType = Literal["identical", "near"]
MATCH_TYPE_LABELS: dict[MatchType, str] = {"identical": "Identical", "near": "Near-identical"}


class DuplicateImage(BaseConfig):
    """One member of a group of duplicates."""

    path: str
    split: SplitName
    class_name: str
    row: int | None = None  # None if it was excluded from the store

    def describe(self) -> str:
        """Return the path and the split, and whether the image was excluded."""
        suffix = ", excluded" if self.row is None else ""
        return f"{self.path} ({self.split}{suffix})"


class DuplicateGroup(BaseConfig):
    """Images that are identical or near-identical to each other."""

    likeness: MatchType
    images: list[DuplicateImage]

    def count_pairs(self) -> dict[str, int]:
        """Return the number of pairs by scope. Each pair counts once, under the widest boundary that it crosses."""
        same_class_count = _count_equal_pairs((image.split, image.class_name) for image in self.images)
        same_split_count = _count_equal_pairs(image.split for image in self.images)
        return {
            "within_class": same_class_count,
            "across_classes": same_split_count - same_class_count,
            "across_splits": math.comb(len(self.images), 2) - same_split_count,
        }

    def describe(self) -> str:
        """Return one line with the match type and the first images."""
        return f"{self.likeness}: {format_truncated_list((image.describe() for image in self.images), 3)}"


def _count_equal_pairs(keys: Iterable[Hashable]) -> int:
    return sum(math.comb(count, 2) for count in Counter(keys).values())


class AuditReport(BaseConfig):
    """The content of audit.json."""

    passed_over: int  # the number of hidden or unrelated files
    copies: list[DuplicateGroup]  # those that cross splits come first, then those that cross classes

    def summarize(self) -> dict[str, Any]:
        """Return the numbers of pairs by match type and scope, of excluded duplicates, and of ignored files."""
        pair_counts = {match_type: dict.fromkeys(SCOPE_LABELS, 0) for match_type in MATCH_TYPE_LABELS}
        for group in self.copies:
            for scope, count in group.count_pairs().items():
                pair_counts[group.likeness][scope] += count
        excluded_count = sum(image.row is None for group in self.copies for image in group.images)
        return {"pairs": pair_counts, "duplicates_left_out": excluded_count, "passed_over": self.passed_over}

    def count_stored_groups(self) -> int:
        """Return the number of groups with more than one image in the store."""
        return sum(sum(image.row is not None for image in group.images) > 1 for group in self.copies)

    def format_lines(self) -> Iterator[str]:
        """Yield the report as lines of text."""
        summary = self.summarize()
        for match_type, label in MATCH_TYPE_LABELS.items():
            counts = [f"{count:,} {SCOPE_LABELS[scope]}" for scope, count in summary["pairs"][match_type].items()]
            yield f"{label} pairs: {', '.join(counts)}"
        yield from (f"  {group.describe()}" for group in self.copies[:MAX_PRINTED_GROUPS])
        if len(self.copies) > MAX_PRINTED_GROUPS:
            yield f"  and {len(self.copies) - MAX_PRINTED_GROUPS:,} more groups"
        if excluded_count := summary["duplicates_left_out"]:
            yield f"Duplicates excluded from the store: {excluded_count:,}. --keep-duplicates keeps them."
        if self.passed_over:
            yield f"Hidden or unrelated files ignored: {self.passed_over:,}"


def compute_max_episode_shapes(classes: Sequence[ImageClass]) -> list[dict[str, int]]:
    """Return the largest episode shapes that `classes` support, by increasing way.

    The last uses every class with a support and a query image. A smaller way is listed if it allows more images.
    """
    sizes = sorted((image_class.images for image_class in classes if image_class.images > 1), reverse=True)
    large_class_count = sum(size >= STANDARD_SHOT + STANDARD_QUERY for size in sizes)
    ways = sorted(way for way in {STANDARD_WAY, large_class_count, len(sizes)} if 2 <= way <= len(sizes))
    max_way_by_size = {sizes[way - 1]: way for way in ways}
    return [{"way": way, "shot_plus_query": size} for size, way in max_way_by_size.items()]


def compute_episode_shapes_by_split(manifest: Manifest) -> dict[SplitName, list[dict[str, int]]]:
    """Return the largest episode shapes of each split of `manifest`."""
    shapes_by_split = {name: compute_max_episode_shapes(split.classes) for name, split in manifest.splits.items()}
    if manifest.source.is_benchmark:  # its episodes may not exclude small classes
        return {name: shapes[-1:] for name, shapes in shapes_by_split.items()}
    return shapes_by_split


def find_small_classes(classes: Sequence[ImageClass]) -> list[ImageClass]:
    """Return the `classes` with too few images for a standard episode, smallest first."""
    small_classes = [image_class for image_class in classes if image_class.images < STANDARD_SHOT + STANDARD_QUERY]
    return sorted(small_classes, key=lambda image_class: image_class.images)


def format_manifest_audit(manifest: Manifest) -> Iterator[str]:
    """Yield the lines of the audit that need only `manifest`."""
    for name, shapes in compute_episode_shapes_by_split(manifest).items():
        description = "; ".join(
            f"up to {shape['way']:,}-way with shot + query up to {shape['shot_plus_query']:,}" for shape in shapes
        )
        yield f"{name:<5} episodes: {description or 'none, since an episode needs 2 classes of 2 images'}"
    classes = [image_class for split in manifest.splits.values() for image_class in split.classes]
    if small_classes := find_small_classes(classes):
        names = format_truncated_list(
            (f"{image_class.name} ({image_class.images})" for image_class in small_classes), 10
        )
        yield f"Classes too small for {STANDARD_SHOT}-shot {STANDARD_QUERY}-query episodes: {names}"
    if manifest.skipped:
        paths = format_truncated_list(f"{file.path} ({file.cause})" for file in manifest.skipped)
        yield f"Unreadable and skipped: {paths}"
