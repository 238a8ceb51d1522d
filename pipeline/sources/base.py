"""The base class of the dataset sources, and the records that they take and return."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from pipeline.images.preprocessing import Box
from pipeline.sources.archives import FileFinder, SourceFile, Spool
from pipeline.sources.download import Download
from pipeline.store.manifest import SPLITS, ImageKind, SkippedFile, SourceMetadata, SplitName
from pipeline.utils.config import BaseConfig
from pipeline.utils.errors import FewshardError, get_choice
from pipeline.utils.text import make_printable


class Sample(NamedTuple):
    """One image to store, before it is decoded."""

    split: SplitName
    class_name: str
    file: SourceFile
    rotation: int = 0  # in degrees
    box: Box | None = None
    sort_name: str = ""  # replaces the file name in the sort key

    @property
    def origin(self) -> str:
        """The file name that the store records for the image."""
        return self.file.name


class Listing(NamedTuple):
    """A source's samples in store order, with its metadata."""

    source: SourceMetadata
    samples: list[Sample]
    ignored_file_count: int = 0
    origin: str = "Labels and splits: the benchmark's own."
    skipped: tuple[SkippedFile, ...] = ()


class SourceOptions(BaseConfig):
    """The options of `prepare` that only some datasets support."""

    crop: Literal["none", "box"] = "none"
    kind: ImageKind = "photos"
    class_split: str | None = None
    split_seed: int | None = None
    columns: str | None = None
    labels_from: str | None = None
    skip_unlabelled: bool = False
    keep_duplicates: bool = False
    intensity_range: tuple[float, float] | None = None


class ImageDefaults(NamedTuple):
    """The default size and per-channel normalisation of a kind of image."""

    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]


IMAGE_DEFAULTS: dict[ImageKind, ImageDefaults] = {
    "photos": ImageDefaults(84, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "drawings": ImageDefaults(28, (1.0,), (-1.0,)),  # maps black strokes to 1 and the white background to 0
}


class DatasetSource(ABC):
    """Selects a dataset's files, and assigns each image a class and a split."""

    name: str
    terms: str  # of use
    layout: str  # the expected layout, for the error when there is no image
    name_pattern: str  # matches the names of the dataset's directories and archives
    kind: ImageKind = "photos"
    fit = "squash"
    supported_options: tuple[str, ...] = ()  # fields of SourceOptions
    class_splits: tuple[str, ...] = ()
    downloads: tuple[Download, ...] = ()
    standard_counts: tuple[int, int] | None = None  # the classes and images of the complete benchmark

    @abstractmethod
    def includes_file(self, path: str) -> bool:
        """Return whether the file at `path` belongs to the dataset."""

    @abstractmethod
    def list_samples(self, files: list[SourceFile], options: SourceOptions, spool: Spool) -> Listing:
        """List the samples in `files` according to `options`. Images that need extracting are written to `spool`."""

    def matches_name(self, name: str) -> bool:
        """Return whether the file name or path `name` contains one of the dataset's usual names."""
        return bool(re.search(self.name_pattern, name, re.IGNORECASE))

    def includes_archive(self, path: str) -> bool:
        """Return whether to open the archive at `path`, which is inside a directory or another archive."""
        return self.matches_name(path)

    def find_files(self, sources: Sequence[Path], spool: Spool) -> tuple[list[SourceFile], int]:
        """Return the dataset's files in `sources` and the number of other files. Compressed ones go to `spool`."""
        finder = FileFinder(spool, self.includes_file, self.includes_archive)
        files = [file for source in sources for file in finder.iterate_files(source)]
        return files, finder.ignored_file_count

    def get_store_name(self, sources: Sequence[Path]) -> str:
        """Return the default name of a store that is prepared from `sources`."""
        return self.name

    def parse_options(self, values: Mapping[str, object]) -> SourceOptions:
        """Validate the option `values`, and reject any that the dataset does not support. None and False are unset."""
        overrides = {key: value for key, value in values.items() if value is not None and value is not False}
        options = SourceOptions.parse({"kind": self.kind, **overrides}, "these options")
        for key in overrides:
            if key not in self.supported_options:
                raise FewshardError(f"--{key.replace('_', '-')} has no effect on {self.name}. Omit it.")
        if options.class_split is not None:
            get_choice(dict.fromkeys(self.class_splits), options.class_split, "--class-split")
        return options

    def describe_missing_data(self, class_count: int, image_count: int) -> str | None:
        """Compare `class_count` and `image_count` with the complete benchmark's. Return None if they are equal."""
        if self.standard_counts is None or self.standard_counts == (class_count, image_count):
            return None
        total_classes, total_images = self.standard_counts
        return f"{class_count:,} of {total_classes:,} classes, {image_count:,} of {total_images:,} images"

    def arrange_samples(self, samples: Iterable[Sample]) -> list[Sample]:
        """Sort `samples` into store order, and keep one copy of an image that is in several sources."""
        return _sort_unique_samples(samples)

    def create_listing(
        self, samples: Iterable[Sample], class_split: str, options: SourceOptions, form: str | None = None
    ) -> Listing:
        """Arrange `samples`, and record the rule `class_split`, the `options` and the source's `form` with them."""
        sorted_samples = self.arrange_samples(samples)
        class_count = len({sample.class_name for sample in sorted_samples})
        metadata = SourceMetadata(
            dataset=self.name,
            name=self.name,
            kind=options.kind,
            terms=self.terms,
            class_split=class_split,
            crop=options.crop,
            form=form,
            partial=self.describe_missing_data(class_count, len(sorted_samples)),
        )
        return Listing(metadata, sorted_samples)


def get_sort_key(sample: Sample) -> tuple[int, str, str]:
    """Return the key that orders `sample` in a store: by split, then class, then file name."""
    return SPLITS.index(sample.split), sample.class_name, sample.sort_name or make_printable(sample.file.name)


def _sort_unique_samples(samples: Iterable[Sample]) -> list[Sample]:
    samples_by_key: dict[tuple[int, str, str], Sample] = {}
    for sample in samples:
        first = samples_by_key.setdefault(get_sort_key(sample), sample)
        if first is not sample and sample.file.read() != first.file.read():
            raise FewshardError(
                f"{first.file.path} and {sample.file.path} are different copies of one image. "
                "Specify one copy of the dataset with --source."
            )
    return [samples_by_key[key] for key in sorted(samples_by_key)]
