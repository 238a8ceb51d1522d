"""Reads a store. Every file is verified against the manifest before its first use."""

import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.store.audit_report import (
    AUDIT_FILE,
    CONTACT_SHEET_FILE,
    AuditReport,
    compute_episode_shapes_by_split,
    find_small_classes,
    format_manifest_audit,
)
from pipeline.store.manifest import ARRAYS_DIRECTORY, ORIGINS_FILE, SPLITS, ImageClass, Manifest, Split
from pipeline.store.verification import matches_digest
from pipeline.utils.concurrency import map_ahead
from pipeline.utils.errors import FewshardError, format_truncated_list, get_choice


class Store:
    """The store in the directory `path`. Rows and labels are numbered across all splits, by split and then by class."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.location = str(self.path.resolve())  # where a later command can find it
        self.manifest = Manifest.read(self.path)
        self.fingerprint = self.manifest.fingerprint
        self.preprocessing = self.manifest.preprocessing
        self.classes: list[ImageClass] = []
        self._labels_by_split: dict[str, range] = {}
        for split in SPLITS:
            first_label = len(self.classes)
            self.classes += self.manifest.splits[split].classes
            self._labels_by_split[split] = range(first_label, len(self.classes))
        self.class_sizes = np.array([image_class.images for image_class in self.classes])
        self.class_starts = np.concatenate([[0], np.cumsum(self.class_sizes)])
        self._verified_names: set[str] = set()
        self._uses_verification_records = True
        self._check_array_sizes()

    @property
    def is_benchmark(self) -> bool:
        """Whether the store was prepared from a published benchmark, and not from a user's own images."""
        return self.manifest.source.is_benchmark

    @property
    def is_episode_shards(self) -> bool:
        """Whether this is the output of `freeze --with-images`, which contains only its episodes' images."""
        return bool(self.manifest.episodes)

    def get_labels(self, split: str) -> range:
        """Return the labels of `split`, which are indices into `classes`."""
        return get_choice(self._labels_by_split, split, "split")

    def get_rows(self, split: str) -> range:
        """Return the rows of the images of `split`."""
        labels = self.get_labels(split)
        return range(self.class_starts[labels.start], self.class_starts[labels.stop])

    def get_verified_paths(self, names: Iterable[str]) -> list[Path]:
        """Return the paths of the files `names`. Each is verified on first use; a missing or corrupt one raises."""
        names = list(names)
        unverified_names = [name for name in names if name not in self._verified_names]
        self._require_no_errors(map_ahead(self._find_content_error, unverified_names))
        self._verified_names.update(names)
        return [self.path / name for name in names]

    def get_verified_path(self, name: str) -> Path:
        """Return the path of the single file `name`, verified as in `get_verified_paths`."""
        return self.get_verified_paths([name])[0]

    def verify(self) -> None:
        """Hash every file and compare it with the manifest, whether or not it has been verified before."""
        self._uses_verification_records = False
        self._verified_names.clear()
        self.get_verified_paths(self.manifest.files)

    @cached_property
    def source_sizes(self) -> np.ndarray:
        """The width and height of each shard sample, as int32 [rows, 2]."""
        return np.fromfile(self.get_verified_path(self.manifest.sizes_path), "<i4").reshape(-1, 2)

    @cached_property
    def origins(self) -> list[str]:
        """The name of each row's source file."""
        return json.loads(self.get_verified_path(ORIGINS_FILE).read_bytes())

    @cached_property
    def audit(self) -> AuditReport | None:
        """The report of duplicates, or None if the store has no audit.json."""
        if AUDIT_FILE not in self.manifest.files:
            return None
        path = self.get_verified_path(AUDIT_FILE)
        return AuditReport.parse(json.loads(path.read_bytes()), str(path))

    def format_audit(self) -> list[str]:
        """Return the lines of the audit that `prepare` and `info` print."""
        lines = list(format_manifest_audit(self.manifest))
        if self.audit is None:
            return [*lines, "This store has no report of duplicates. Prepare it again to create one."]
        return [
            *lines,
            *self.audit.format_lines(),
            f"Full lists: {self.path / AUDIT_FILE}",
            f"Contact sheet: {self.path / CONTACT_SHEET_FILE}",
        ]

    def get_variant(self) -> dict[str, Any]:
        """Return the dataset variant that every result records. A benchmark's variants differ by points of accuracy."""
        source = self.manifest.source.to_dict()
        del source["terms"]
        return {**source, "source_side": self.manifest.source_side}

    def summarize(self) -> dict[str, Any]:
        """Return the description of the store that `info --json` prints."""
        return {
            "store": str(self.path),
            "episode_shards": len(self.manifest.episodes or ()),
            "fingerprint": self.fingerprint,
            "format_version": self.manifest.format_version,
            "source": self.manifest.source.to_dict(),
            "source_side": self.manifest.source_side,
            "partial": self.manifest.source.partial is not None,
            "preprocessing": self.preprocessing.to_dict(),
            "splits": {name: _summarize_split(split) for name, split in self.manifest.splits.items()},
            "audit": self._summarize_audit(),
            "bytes": self.manifest.count_bytes(self.manifest.files),
        }

    def _summarize_audit(self) -> dict[str, Any]:
        summary: dict[str, Any] = {
            "episodes": compute_episode_shapes_by_split(self.manifest),
            "too_small": [image_class.name for image_class in find_small_classes(self.classes)],
            "skipped": [file.to_dict() for file in self.manifest.skipped or ()],
        }
        if self.audit:
            summary |= self.audit.summarize()
            summary |= self.audit.to_dict()
            summary["contact_sheet"] = str(self.path / CONTACT_SHEET_FILE)
        return summary

    def _check_array_sizes(self) -> None:
        array_names = [name for name in self.manifest.files if name.startswith(ARRAYS_DIRECTORY)]
        self._require_no_errors(map(self._find_size_error, array_names))

    def _find_size_error(self, name: str) -> str | None:
        """Return a message if the file `name` is missing or has the wrong size."""
        if name not in self.manifest.files or not (self.path / name).is_file():
            return f"{name} is missing"
        actual_size = (self.path / name).stat().st_size
        expected_size = self.manifest.files[name].size
        if actual_size != expected_size:
            return f"{name} has {actual_size:,} bytes instead of {expected_size:,}"
        return None

    def _find_content_error(self, name: str) -> str | None:
        """Return a message if the file `name` is missing, or has the wrong size or digest."""
        if size_error := self._find_size_error(name):
            return size_error
        if not matches_digest(self.path / name, self.manifest.files[name].sha256, self._uses_verification_records):
            return f"{name} has changed"
        return None

    def _require_no_errors(self, errors: Iterable[str | None]) -> None:
        if messages := list(filter(None, errors)):
            raise FewshardError(
                f"The store {self.path} is corrupt: {format_truncated_list(messages, 20)}. Pull or prepare it again."
            )


def _summarize_split(split: Split) -> dict[str, int]:
    class_sizes = [image_class.images for image_class in split.classes]
    return {
        "classes": len(split.classes),
        "images": split.images,
        "smallest_class": min(class_sizes, default=0),
        "largest_class": max(class_sizes, default=0),
    }
