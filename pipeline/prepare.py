"""The prepare command: lists a dataset's files, decodes them on every core, audits them and writes a store."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.audit.auditor import Auditor
from pipeline.decoding import decode_samples
from pipeline.images.codec import EncodedImage
from pipeline.images.preprocessing import Preprocessing
from pipeline.inputs import find_intensity_range, open_temporary_spool
from pipeline.locate import STORES_DIRECTORY
from pipeline.sources import DATASETS
from pipeline.sources.archives import ARCHIVE_PATTERN, Spool
from pipeline.sources.base import IMAGE_DEFAULTS, DatasetSource, Listing, Sample, SourceOptions
from pipeline.sources.download import fetch_downloads
from pipeline.store import Store
from pipeline.store.manifest import MANIFEST_FILE, SPLITS, Manifest, SkippedFile, SourceMetadata
from pipeline.store.readers import PixelReader, SampleReader
from pipeline.store.writer import StoreWriter
from pipeline.utils.console import logger, show_progress, suppress_output
from pipeline.utils.errors import FewshardError, format_truncated_list, get_choice
from pipeline.utils.filesystem import create_directory_atomically, list_paths, require_disk_space
from pipeline.utils.text import encode_file_name, make_printable

DATA_DIRECTORY = Path("data")
# For the estimate of a store's size, per sample.
TAR_OVERHEAD_BYTES = 2048
MAX_ESTIMATED_SAMPLE_BYTES = 2**21  # larger photographs are downscaled


@dataclass(frozen=True)
class SourceSummary:
    """The labels and splits of a source, which is the result of a dry run."""

    origin: str  # of the labels and the splits
    class_split: str
    images: int
    classes: dict[str, list[str]]  # by split

    @classmethod
    def from_listing(cls, listing: Listing) -> SourceSummary:
        """Summarise the samples of `listing`."""
        classes: dict[str, list[str]] = {
            split: list(dict.fromkeys(sample.class_name for sample in listing.samples if sample.split == split))
            for split in SPLITS
        }
        return cls(listing.origin, listing.source.class_split, len(listing.samples), classes)

    @property
    def text(self) -> str:
        """The summary as the command line prints it."""
        class_count = sum(map(len, self.classes.values()))
        lines = [self.origin, f"Found {self.images:,} images of {class_count:,} classes."]
        for split, names in self.classes.items():
            if names:
                lines.append(f"  {split:<5} {len(names):>7,}: {format_truncated_list(names)}")
        return "\n".join(lines)


def prepare(
    dataset: str,
    source: str | Path | Sequence[str | Path] = (),
    out: str | Path | None = None,
    *,
    size: int | None = None,
    resample: str = "lanczos",
    fit: str | None = None,
    crop: str | None = None,
    kind: str | None = None,
    class_split: str | None = None,
    split_seed: int | None = None,
    columns: str | None = None,
    labels_from: str | None = None,
    skip_unlabelled: bool = False,
    intensity_range: tuple[float, float] | None = None,
    keep_duplicates: bool = False,
    skip_bad: bool = False,
    threads: int | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    quiet: bool = False,
) -> Any:
    """Convert `dataset` (omniglot, miniimagenet, cub or folder) from `source` into a store at `out`, and return it.

    The keyword parameters are the options of the `prepare` command. With `dry_run`, return only a `SourceSummary`.
    """
    option_values = SourceOptions.select_fields(locals())
    sources = [Path(path) for path in list_paths(source)]
    dataset_source = get_choice(DATASETS, dataset, "dataset")
    options = dataset_source.parse_options(option_values)
    with suppress_output(quiet):
        if dry_run:
            return _summarize_sources(dataset_source, sources, options)
        preprocessing = _build_preprocessing(dataset_source, options, size, fit, resample)
        if threads is not None and threads < 1:
            raise FewshardError(f"--threads must be 1 or more, not {threads}.")
        output_directory = _get_output_directory(out, dataset_source, sources)
        try:
            _check_output_directory(output_directory, overwrite)
            sources = _resolve_sources(dataset_source, sources)
            with create_directory_atomically(output_directory, overwrite) as directories:
                _write_store(dataset_source, sources, options, preprocessing, *directories, threads, skip_bad)
        except OSError as error:  # a full disk, or a directory without read or write permission
            raise FewshardError(
                f"Could not prepare {output_directory}: {error}. Fix that, or choose other paths."
            ) from error
        return Store(output_directory)


def _summarize_sources(dataset: DatasetSource, sources: Sequence[Path], options: SourceOptions) -> SourceSummary:
    """Return the labels and splits of `sources`, without reading pixels, downloading or writing a store."""
    _require_existing_sources(sources)
    sources = sources or _find_local_sources(dataset)
    if not sources:
        raise FewshardError(f"--dry-run downloads nothing. Specify a copy of {dataset.name} with --source.")
    with open_temporary_spool() as spool:
        return SourceSummary.from_listing(_list_samples(dataset, sources, options, spool))


def _build_preprocessing(
    dataset: DatasetSource, options: SourceOptions, size: int | None, fit: str | None, resample: str
) -> Preprocessing:
    """Return the preprocessing of a new store. `size` and `fit` default to those of the image kind and `dataset`."""
    defaults = IMAGE_DEFAULTS[options.kind]
    size = defaults.size if size is None else size
    fields = {
        "size": size,
        "resize": size,
        "fit": dataset.fit if fit is None else fit,
        "resample": resample,
        "channels": len(defaults.mean),
        "mean": defaults.mean,
        "std": defaults.std,
    }
    if not dataset.standard_counts:  # a benchmark keeps its published pixels
        fields |= {"color_profiles": True, "intensity_range": options.intensity_range}
    return Preprocessing.parse(fields, "these options")


def _get_output_directory(out: str | Path | None, dataset: DatasetSource, sources: Sequence[Path]) -> Path:
    if out is not None:
        return Path(out)
    return STORES_DIRECTORY / encode_file_name(dataset.get_store_name(sources))


def _check_output_directory(directory: Path, overwrite: bool) -> None:
    """Raise unless `directory` is missing, is empty, or contains only a store that `overwrite` permits replacing."""
    if directory.resolve() == Path.cwd():
        raise FewshardError("A store needs its own directory, which cannot be the current one. Choose another --out.")
    if not directory.exists() or (directory.is_dir() and not any(directory.iterdir())):
        return
    if not (directory / MANIFEST_FILE).is_file():
        raise FewshardError(f"{directory} exists and is not a store. Choose another --out.")
    if not overwrite:
        raise FewshardError(
            f"The store {directory} already exists. Choose another --out, or replace it with --overwrite."
        )
    _require_only_store_files(directory)


def _require_only_store_files(directory: Path) -> None:
    """Raise if `directory` contains a file that its manifest does not list."""
    try:
        store_paths = {directory / name for name in (MANIFEST_FILE, *Manifest.read(directory).files)}
    except FewshardError:
        raise FewshardError(
            f"Cannot read {directory / MANIFEST_FILE}, so cannot determine which files belong to the store. "
            f"Delete {directory} manually, or choose another --out."
        ) from None
    for path in directory.rglob("*"):
        if not path.is_dir() and path not in store_paths:
            raise FewshardError(
                f"Replacing {directory} would delete {path}, which is not part of the store. Move it first."
            )


def _resolve_sources(dataset: DatasetSource, sources: list[Path]) -> list[Path]:
    """Return `sources` or, if it is empty, the local copies of `dataset`, which is downloaded if there are none."""
    _require_existing_sources(sources)
    logger.info(f"Terms: {dataset.terms}")
    return sources or _find_local_sources(dataset) or fetch_downloads(dataset.downloads, DATA_DIRECTORY)


def _require_existing_sources(sources: Sequence[Path]) -> None:
    if missing_paths := [source for source in sources if not source.exists()]:
        raise FewshardError(
            f"{format_truncated_list(missing_paths)} does not exist. --source must be a directory or an archive."
        )


def _find_local_sources(dataset: DatasetSource) -> list[Path]:
    if not dataset.downloads:
        raise FewshardError(f"`prepare {dataset.name}` needs --source.")
    return sorted(path for path in DATA_DIRECTORY.glob("[!.]*") if dataset.matches_name(path.name))


def _write_store(
    dataset: DatasetSource,
    sources: Sequence[Path],
    options: SourceOptions,
    preprocessing: Preprocessing,
    directory: Path,
    scratch_directory: Path,
    threads: int | None,
    skip_bad: bool,
) -> None:
    """List, decode and audit the images of `sources`, and write their store into the empty `directory`."""
    is_benchmark = bool(dataset.standard_counts)
    keep_duplicates = options.keep_duplicates or is_benchmark  # a benchmark keeps its standard contents
    with ExitStack() as stack:
        spool = stack.enter_context(closing(Spool(scratch_directory / "spool")))
        require_disk_space(_estimate_spool_bytes(sources), directory)
        listing = _list_samples(dataset, sources, options, spool)
        logger.info(SourceSummary.from_listing(listing).text)

        if not is_benchmark and options.intensity_range is None:
            intensity_range = find_intensity_range([sample.file for sample in listing.samples], threads)
            preprocessing = preprocessing.replace(intensity_range=intensity_range)
        require_disk_space(_estimate_store_bytes(listing, preprocessing), directory)
        auditor = Auditor(preprocessing, len(listing.samples), keep_duplicates)
        writer = stack.enter_context(closing(StoreWriter(directory, preprocessing, len(listing.samples))))
        skipped_files = _write_samples(listing.samples, writer, auditor, threads, skip_bad)

        auditor.find_near_duplicates(writer.read_unpadded_row)
        kept_rows = auditor.exclude_near_duplicates(writer.read_unpadded_row)
        if kept_rows is not None:
            draft = _finish_draft(writer, listing.source, scratch_directory)
            writer = stack.enter_context(closing(StoreWriter(directory, preprocessing, len(kept_rows))))
            _copy_rows(draft, kept_rows, writer)

        _finish_store(dataset, listing, writer, auditor, skipped_files)


def _list_samples(dataset: DatasetSource, sources: Sequence[Path], options: SourceOptions, spool: Spool) -> Listing:
    """Return the samples of `dataset` in `sources`. Raise if there are none."""
    source_names = ", ".join(map(str, sources))
    logger.info(f"Reading {source_names}")
    files, ignored_file_count = dataset.find_files(sources, spool)
    listing = dataset.list_samples(files, options, spool)
    if not listing.samples:
        description = f"{dataset.name} images" if dataset.standard_counts else "images"
        raise FewshardError(f"Found no {description} in {source_names}. Expected {dataset.layout}.")
    listing = listing._replace(
        source=listing.source.replace(name=dataset.get_store_name(sources)),
        ignored_file_count=ignored_file_count + listing.ignored_file_count,
    )
    _log_omissions(listing)
    return listing


def _log_omissions(listing: Listing) -> None:
    """Log the ignored files, the missing benchmark data and the empty splits of `listing`."""
    if listing.ignored_file_count:
        logger.info(f"Ignored {listing.ignored_file_count:,} hidden or unrelated files.")
    if listing.source.partial:
        logger.warning(f"This copy is partial ({listing.source.partial}), so its results are not the benchmark's.")
    used_splits = {sample.split for sample in listing.samples}
    if empty_splits := [split for split in SPLITS if split not in used_splits]:
        logger.info(f"The store will have no {' or '.join(empty_splits)} classes.")


def _estimate_spool_bytes(sources: Sequence[Path]) -> int:
    return sum(source.stat().st_size for source in sources if _is_spooled(source))


def _is_spooled(source: Path) -> bool:
    """Return whether the images of `source` are extracted before decoding. An uncompressed tar is read in place."""
    suffix = source.suffix.lower()
    return suffix == ".parquet" or (suffix != ".tar" and bool(ARCHIVE_PATTERN.search(source.name)))


def _estimate_store_bytes(listing: Listing, preprocessing: Preprocessing) -> int:
    fixed_bytes = preprocessing.row_bytes + TAR_OVERHEAD_BYTES
    return sum(fixed_bytes + min(sample.file.size, MAX_ESTIMATED_SAMPLE_BYTES) for sample in listing.samples)


def _write_samples(
    samples: list[Sample], writer: StoreWriter, auditor: Auditor, threads: int | None, skip_bad: bool
) -> list[SkippedFile]:
    """Decode `samples` and add those that `auditor` accepts to `writer`. Return the unreadable files.

    Without `skip_bad`, an unreadable file stops the writing but not the decoding, so that one error lists them all.
    """
    causes_by_path: dict[str, str] = {}
    with (
        show_progress("prepare", len(samples), "images") as advance,
        closing(decode_samples(samples, writer.preprocessing, threads)) as chunks,
    ):
        for results in chunks:
            for sample, result in results:
                if isinstance(result, str):
                    causes_by_path[make_printable(sample.file.path)] = make_printable(result)
                elif (skip_bad or not causes_by_path) and auditor.accept_sample(sample, *result, writer.row_count):
                    writer.add(sample.split, sample.class_name, result.image, sample.origin)
            advance(len(results))
    if causes_by_path and not (skip_bad and writer.row_count):
        lines = "".join(f"\n  {path}: {cause}" for path, cause in causes_by_path.items())
        hint = "" if skip_bad else ", or skip them with --skip-bad"
        raise FewshardError(f"No store was written. Replace or remove these unreadable images{hint}:{lines}")
    return [SkippedFile(path=path, cause=cause) for path, cause in causes_by_path.items()]


def _finish_draft(writer: StoreWriter, source: SourceMetadata, scratch_directory: Path) -> Store:
    """Finish the store of `writer` and move it into `scratch_directory`, so that a subset can be written instead."""
    writer.finish(source)
    draft = Store(writer.directory.rename(scratch_directory / "draft"))
    require_disk_space(draft.manifest.count_bytes(draft.manifest.files), scratch_directory)
    return draft


def _copy_rows(store: Store, rows: np.ndarray, writer: StoreWriter) -> None:
    """Add `rows` of `store` to `writer`, without decoding them again."""
    pixel_reader = PixelReader(store, SPLITS)
    sample_reader = SampleReader(store, SPLITS)
    splits_by_label = [split for split in SPLITS for _ in store.get_labels(split)]
    labels = store.class_starts.searchsorted(rows, "right") - 1
    for row, label in zip(rows, labels, strict=True):
        single_row = np.array([row])
        extension, data = sample_reader.read(single_row)[0]
        width, height = store.source_sizes[row].tolist()
        image = EncodedImage(data.tobytes(), extension, width, height, pixel_reader.read(single_row)[0])
        writer.add(splits_by_label[label], store.classes[label].name, image, store.origins[row])


def _finish_store(
    dataset: DatasetSource, listing: Listing, writer: StoreWriter, auditor: Auditor, skipped_files: list[SkippedFile]
) -> None:
    """Write the audit and the manifest, which record what `writer` has not received of `listing` and `dataset`."""
    listed_classes = {sample.class_name for sample in listing.samples}
    if dropped_classes := sorted(listed_classes.difference(writer.class_names)):
        logger.warning(
            "These classes have only unreadable or duplicate images, and are not in the store: "
            f"{format_truncated_list(dropped_classes)}."
        )
    auditor.write_results(writer.directory, writer.read_row, listing.ignored_file_count)
    missing_data = dataset.describe_missing_data(len(writer.class_names), writer.row_count)
    writer.finish(listing.source.replace(partial=missing_data), [*skipped_files, *listing.skipped])
