"""Finds duplicates among the images that are added to a store, and writes the audit report and the contact sheet."""

import hashlib
import io
import math
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from pipeline.audit.contact_sheet import render_contact_sheet
from pipeline.audit.near_duplicates import (
    MAX_CANDIDATES,
    SIGNATURE_LENGTH,
    are_near_identical,
    find_near_duplicate_groups,
    is_copy,
)
from pipeline.images.codec import EncodedImage, read_image
from pipeline.images.preprocessing import Preprocessing
from pipeline.sources.base import Sample
from pipeline.store.audit_report import (
    AUDIT_FILE,
    CONTACT_SHEET_FILE,
    AuditReport,
    DuplicateGroup,
    DuplicateImage,
    MatchType,
)
from pipeline.store.manifest import SplitName
from pipeline.utils.text import make_printable

MAX_SHEET_CLASSES = 8  # per split
MAX_SHEET_IMAGES = 10  # per class or group
MAX_SHEET_GROUPS = 8
MAX_COMPARED_IMAGES = 1000  # of one group, so that the time stays linear for the frames of a long video

type RowReader = Callable[[int], np.ndarray]  # returns the pixels of a row


class _Entry(NamedTuple):
    sample: Sample
    row: int | None  # None if it is excluded from the store


def compute_row_digest(image: EncodedImage) -> bytes:
    """Return a digest of the resized pixels of `image`."""
    return hashlib.sha256(image.pixels.data).digest()[:16]


def _compute_source_digest(image: EncodedImage) -> bytes:
    """Return a digest of the pixels of `image` at the shard's resolution."""
    decoded = Image.open(io.BytesIO(image.encoded)).convert("RGB")
    return hashlib.sha256(repr(decoded.size).encode() + decoded.tobytes()).digest()


class Auditor:
    """Finds the duplicates among up to `max_image_count` images, and excludes them unless `keep_duplicates` is set.

    Call `accept_sample` on every image, then `find_near_duplicates`, `exclude_near_duplicates` and `write_results`.
    """

    def __init__(self, preprocessing: Preprocessing, max_image_count: int, keep_duplicates: bool) -> None:
        self.preprocessing = preprocessing
        self.keep_duplicates = keep_duplicates
        # The first occurrence of each distinct image. Every index in this class is an index into this list.
        self._unique_entries: list[_Entry] = []
        self._signatures = np.zeros((max_image_count, SIGNATURE_LENGTH), np.float32)
        self._index_by_row_digest: dict[bytes, int] = {}
        self._index_by_source_digest: dict[bytes, dict[bytes, int]] = {}  # under each row digest that is not unique
        self._duplicates_by_index: dict[int, list[_Entry]] = defaultdict(list)
        self._near_duplicate_groups: list[list[int]] = []
        self._sheet_rows: dict[SplitName, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))

    def accept_sample(
        self, sample: Sample, image: EncodedImage, row_digest: bytes, signature: np.ndarray, row: int
    ) -> bool:
        """Record `sample` with its `image`, `row_digest` and `signature`. Return whether to store it, as `row`."""
        if sample.rotation:  # a rotated copy would only repeat the findings for its file
            return True
        index = self._register_image(image, row_digest)
        if index == len(self._unique_entries):
            self._signatures[index] = signature
            self._unique_entries.append(_Entry(sample, row))
        elif self.keep_duplicates:
            self._duplicates_by_index[index].append(_Entry(sample, row))
        else:
            self._duplicates_by_index[index].append(_Entry(sample, None))
            return False
        sheet_rows = self._sheet_rows[sample.split][sample.class_name]
        if len(sheet_rows) < MAX_SHEET_IMAGES:
            sheet_rows.append(row)
        return True

    def _register_image(self, image: EncodedImage, row_digest: bytes) -> int:
        """Return the index of the first image that is identical to `image`, or the next unused index."""
        new_index = len(self._unique_entries)
        first_index = self._index_by_row_digest.setdefault(row_digest, new_index)
        if first_index == new_index:
            return new_index
        # Different images can have the same resized pixels, so compare them again at the shards' resolution.
        if row_digest not in self._index_by_source_digest:
            first_sample = self._unique_entries[first_index].sample
            first_image = read_image(first_sample.file.read(), self.preprocessing, box=first_sample.box)
            self._index_by_source_digest[row_digest] = {_compute_source_digest(first_image): first_index}
        return self._index_by_source_digest[row_digest].setdefault(_compute_source_digest(image), new_index)

    def find_near_duplicates(self, read_row: RowReader) -> None:
        """Group the near-identical images, whose pixels `read_row` returns."""

        def is_match(first_index: int, second_index: int) -> bool:
            first = self._read_pixels(first_index, read_row)
            second = self._read_pixels(second_index, read_row)
            return are_near_identical(first, second) or is_copy(first, second)

        signatures = self._signatures[: len(self._unique_entries)]
        self._near_duplicate_groups = find_near_duplicate_groups(signatures, is_match)

    def exclude_near_duplicates(self, read_row: RowReader) -> np.ndarray | None:
        """Exclude each copy of an earlier image, comparing pixels from `read_row`, and renumber the other rows.

        Return the old rows to keep, or None if all are kept.
        """
        if self.keep_duplicates:
            return None
        excluded_indices = set()
        for group in self._near_duplicate_groups:
            excluded_indices |= self._find_copies(group, read_row)
        if not excluded_indices:
            return None
        kept_rows = [entry.row for index, entry in enumerate(self._unique_entries) if index not in excluded_indices]
        self._renumber_rows({old_row: new_row for new_row, old_row in enumerate(kept_rows)})
        return np.array(kept_rows)

    def _read_pixels(self, index: int, read_row: RowReader) -> np.ndarray:
        return read_row(self._unique_entries[index].row or 0)  # no row is None before `_renumber_rows`

    def _find_copies(self, group: list[int], read_row: RowReader) -> set[int]:
        """Return the indices in `group` that are copies of an earlier, kept image."""
        kept_indices = group[:1]
        copy_indices = set()
        for index in group[1:]:
            pixels = self._read_pixels(index, read_row)
            recent_indices = np.array(kept_indices[-MAX_COMPARED_IMAGES:])
            similarities = self._signatures[recent_indices] @ self._signatures[index]
            candidates = recent_indices[similarities.argsort()[-MAX_CANDIDATES:]]
            if any(is_copy(self._read_pixels(candidate, read_row), pixels) for candidate in candidates):
                copy_indices.add(index)
            else:
                kept_indices.append(index)
        return copy_indices

    def _renumber_rows(self, new_rows: dict[int | None, int]) -> None:
        """Replace every recorded row by its value in `new_rows`. A row that is not a key becomes excluded."""
        self._unique_entries = [_Entry(sample, new_rows.get(row)) for sample, row in self._unique_entries]
        for rows_by_class in self._sheet_rows.values():
            for name, rows in list(rows_by_class.items()):
                rows_by_class[name] = [new_rows[row] for row in rows if row in new_rows]
                if not rows_by_class[name]:
                    del rows_by_class[name]

    def write_results(self, directory: Path, read_row: RowReader, ignored_file_count: int) -> None:
        """Write audit.json, with `ignored_file_count`, and a contact sheet from `read_row` into `directory`."""
        groups = self._build_duplicate_groups()
        report = AuditReport(passed_over=ignored_file_count, copies=groups)
        (directory / AUDIT_FILE).write_bytes(report.model_dump_json(indent=1, exclude_none=True).encode())
        strips = [(title, [read_row(row) for row in rows]) for title, rows in self._select_sheet_rows(groups)]
        render_contact_sheet(strips).save(directory / CONTACT_SHEET_FILE)

    def _build_duplicate_groups(self) -> list[DuplicateGroup]:
        groups = [
            _build_duplicate_group("identical", [self._unique_entries[index], *duplicates])
            for index, duplicates in self._duplicates_by_index.items()
        ]
        groups += [
            _build_duplicate_group("near", [self._unique_entries[index] for index in indices])
            for indices in self._near_duplicate_groups
        ]
        return sorted(groups, key=_get_group_sort_key)

    def _select_sheet_rows(self, groups: list[DuplicateGroup]) -> list[tuple[str, list[int]]]:
        """Return the title and rows of each strip: evenly spaced classes, then the first near-identical `groups`."""
        strips = []
        for split, rows_by_class in self._sheet_rows.items():
            stride = max(1, math.ceil(len(rows_by_class) / MAX_SHEET_CLASSES))
            strips += [(f"{split}: {name}", rows_by_class[name]) for name in list(rows_by_class)[::stride]]
        near_groups = [group for group in groups if group.likeness == "near"]
        for group in near_groups[:MAX_SHEET_GROUPS]:
            class_names = dict.fromkeys(image.class_name for image in group.images)
            rows = [image.row for image in group.images[:MAX_SHEET_IMAGES] if image.row is not None]
            strips.append((f"near-identical: {', '.join(class_names)}", rows))
        return strips


def _build_duplicate_group(match_type: MatchType, entries: list[_Entry]) -> DuplicateGroup:
    images = [
        DuplicateImage(path=make_printable(sample.file.path), split=sample.split, class_name=sample.class_name, row=row)
        for sample, row in entries
    ]
    return DuplicateGroup(likeness=match_type, images=images)


def _get_group_sort_key(group: DuplicateGroup) -> tuple[bool, bool]:
    """Return a key that sorts `group` first if it crosses splits, and next if it crosses classes."""
    pair_counts = group.count_pairs()
    return pair_counts["across_splits"] == 0, pair_counts["across_classes"] == 0
