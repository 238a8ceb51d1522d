"""The `folder` dataset: a user's own images, labelled by their directories or by label files."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from pipeline.images.formats import has_image_suffix
from pipeline.sources.archives import ARCHIVE_PATTERN, FileFinder, SourceFile, Spool
from pipeline.sources.base import DatasetSource, Listing, Sample, SourceOptions, get_sort_key
from pipeline.sources.class_splits import assign_splits
from pipeline.sources.labels.annotations import DIRECTORY_ORIGIN
from pipeline.sources.labels.formats import LABEL_SUFFIX_PATTERN
from pipeline.sources.labels.labelling import LabelOptions, describe_labelling, exclude_outputs, is_image, label_images
from pipeline.store.manifest import SkippedFile
from pipeline.utils.console import logger
from pipeline.utils.errors import FewshardError
from pipeline.utils.text import decode_file_name, make_printable


class ImageFolder(DatasetSource):
    """Reads any directories, archives and label files that a user supplies."""

    name = "folder"
    terms = "Your own images, under their own terms."
    layout = "<class>/<image>, <train|val|test>/<class>/<image>, or a file of paths and labels"
    supported_options = ("kind", "split_seed", "keep_duplicates", "intensity_range", *LabelOptions.model_fields)
    class_splits = ("pool", "separate")
    fit = "pad"

    def includes_file(self, path: str) -> bool:
        """Include every `path`, since an image's extension may be wrong or missing."""
        return True

    def find_files(self, sources: Sequence[Path], spool: Spool) -> tuple[list[SourceFile], int]:
        """Return the files in `sources` and the number of ignored files. Compressed ones go to `spool`.

        Archives inside the sources are opened only if there is no image outside them, which may be an extracted copy.
        """
        finder = FileFinder(spool, self.includes_file, lambda _: False)
        files = [file for source in sources for file in finder.iterate_files(source)]
        if finder.ignored_file_count and not any(map(is_image, exclude_outputs(files))):
            finder = FileFinder(spool, self.includes_file, lambda _: True)
            files = [file for source in sources for file in finder.iterate_files(source)]
        for file in files:
            if not file.directories:
                _require_usable_source(file)
        return files, finder.ignored_file_count

    def get_store_name(self, sources: Sequence[Path]) -> str:
        """Return the last name in the common path of `sources`, without an archive's or a label file's suffix."""
        common_path = os.path.commonpath([os.path.abspath(source) for source in sources]) if sources else ""
        name = decode_file_name(os.path.basename(common_path))
        stem = LABEL_SUFFIX_PATTERN.sub("", ARCHIVE_PATTERN.sub("", name))
        return make_printable(stem.lstrip(".")) or self.name

    def arrange_samples(self, samples: Iterable[Sample]) -> list[Sample]:
        """Sort `samples` and keep them all, since pooled directories may use one file name for different images."""
        return sorted(samples, key=lambda sample: (*get_sort_key(sample), sample.file.path))

    def list_samples(self, files: list[SourceFile], options: SourceOptions, spool: Spool) -> Listing:
        """Label the images in `files`, and assign their classes to splits, according to `options`."""
        label_options = LabelOptions.parse(options.model_dump(include=set(LabelOptions.model_fields)), "these options")
        labelling = label_images(files, label_options)
        for note in labelling.notes:
            logger.warning(note)
        if not labelling.labels:
            return self.create_listing([], "folders", options)
        rule, store_labels = assign_splits(set(labelling.labels.values()), options.class_split, options.split_seed)
        samples = (Sample(*store_labels[label], file) for file, label in labelling.labels.items())
        form = None if labelling.label_origin == DIRECTORY_ORIGIN else "table"
        skipped = tuple(
            SkippedFile(path=make_printable(file.path), cause="unsupported format")
            for file in labelling.unsupported_files
        )
        return self.create_listing(samples, rule, options, form)._replace(
            ignored_file_count=labelling.ignored_file_count, origin=describe_labelling(labelling), skipped=skipped
        )


def _require_usable_source(file: SourceFile) -> None:
    """Raise unless `file`, which the user passed as a source, is a label file or an image."""
    if not (LABEL_SUFFIX_PATTERN.search(file.name) or has_image_suffix(file.name) or is_image(file)):
        raise FewshardError(
            f"Cannot use the source {file.path}: it is not a directory, an archive, or a label file "
            "(.csv, .tsv, .txt, .lst, .json or .jsonl)."
        )
