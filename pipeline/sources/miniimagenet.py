"""miniImageNet (Vinyals et al., 2016) in the class split of Ravi and Larochelle (2017)."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from pipeline.sources.archives import SourceFile, Spool
from pipeline.sources.base import DatasetSource, Listing, Sample, SourceOptions
from pipeline.sources.download import Download
from pipeline.sources.miniimagenet_formats import WNID_PATTERN, extract_parquet_images, extract_pickle_images
from pipeline.store.manifest import SplitName
from pipeline.utils.console import logger
from pipeline.utils.errors import FewshardError, format_truncated_list

WNIDS: dict[SplitName, str] = {
    "train": """
        n01532829 n01558993 n01704323 n01749939 n01770081 n01843383 n01910747 n02074367 n02089867 n02091831 n02101006
        n02105505 n02108089 n02108551 n02108915 n02111277 n02113712 n02120079 n02165456 n02457408 n02606052 n02687172
        n02747177 n02795169 n02823428 n02966193 n03017168 n03047690 n03062245 n03207743 n03220513 n03337140 n03347037
        n03400231 n03476684 n03527444 n03676483 n03838899 n03854065 n03888605 n03908618 n03924679 n03998194 n04067472
        n04243546 n04251144 n04258138 n04275548 n04296562 n04389033 n04435653 n04443257 n04509417 n04515003 n04596742
        n04604644 n04612504 n06794110 n07584110 n07697537 n07747607 n09246464 n13054560 n13133613
    """,
    "val": """
        n01855672 n02091244 n02114548 n02138441 n02174001 n02950826 n02971356 n02981792 n03075370 n03417042 n03535780
        n03584254 n03770439 n03773504 n03980874 n09256479
    """,
    "test": """
        n01930112 n01981276 n02099601 n02110063 n02110341 n02116738 n02129165 n02219486 n02443484 n02871525 n03127925
        n03146219 n03272010 n03544143 n03775546 n04146614 n04149813 n04418357 n04522168 n07613480
    """,
}
SPLIT_BY_WNID = {wnid: split for split, wnids in WNIDS.items() for wnid in wnids.split()}
IMAGES_PER_CLASS = 600

IMAGE_PATTERN = re.compile(r"\.(jpe?g|png)$", re.IGNORECASE)
PICKLE_PATTERN = re.compile(r"\.(pkl|pickle)$", re.IGNORECASE)
PARQUET_PATTERN = re.compile(r"\.parquet$", re.IGNORECASE)
LIST_PATTERN = re.compile(r"(^|/)(train|val|validation|test)\.csv$|^[^/]*\.csv$", re.IGNORECASE)
# Files of additional images of the same classes, which come with some copies and belong to no few-shot split.
EXTRA_PATTERN = re.compile(r"(train_phase_(val|test)[^/]*|(^|/)test-\d+-of-\d+[^/]*\.parquet)$", re.IGNORECASE)
ILSVRC_NAME_PATTERN = re.compile(r"(n\d{8})_(\d+)\.")
LISTED_NAME_PATTERN = re.compile(rb"(n\d{8})(_?)(\d+)\.(?:jpe?g|png)", re.IGNORECASE)  # ILSVRC's have the underscore
URL_PREFIX = "https://zenodo.org/record/7978538/files/mini-imagenet-cache"

# The numbers in the listed file names, by class and by whether the names are ILSVRC's.
type ListedIds = dict[tuple[str, bool], set[int]]


class MiniImageNet(DatasetSource):
    """Reads miniImageNet from image files, pickles, parquet files or ILSVRC's training set."""

    name = "miniimagenet"
    terms = "miniImageNet's images are ImageNet's, for non-commercial research and educational purposes only."
    layout = "<wnid>/*.jpg, images/<wnid>*.jpg, its pickles, its parquet files, or ILSVRC's training set"
    name_pattern = r"mini.?imagenet"
    standard_counts = (len(SPLIT_BY_WNID), len(SPLIT_BY_WNID) * IMAGES_PER_CLASS)
    downloads = (
        Download((f"{URL_PREFIX}-train.pkl",), 1_145_461_190, "md5", "ee4e80dc7b716f3ceec891d199b5277a"),
        Download((f"{URL_PREFIX}-validation.pkl",), 292_661_258, "md5", "c1145a80890b88d54a67d6e0022d53a5"),
        Download((f"{URL_PREFIX}-test.pkl",), 353_647_539, "md5", "389b6c59d348b2e1ae9610f00a5e6724"),
    )

    def includes_file(self, path: str) -> bool:
        """Return whether `path` is an image of the benchmark's classes, a CSV list, a parquet file or its pickle."""
        is_dataset_pickle = PICKLE_PATTERN.search(path) and self.matches_name(path)
        return bool(_parse_wnid(path) or LIST_PATTERN.search(path) or PARQUET_PATTERN.search(path) or is_dataset_pickle)

    def includes_archive(self, path: str) -> bool:
        """Return whether the archive at `path` is named after the dataset, one of its classes or ILSVRC's train set."""
        name = path.rpartition("/")[2]
        if match := WNID_PATTERN.match(name):
            return match[0] in SPLIT_BY_WNID
        return self.matches_name(path) or "img_train." in name

    def list_samples(self, files: list[SourceFile], options: SourceOptions, spool: Spool) -> Listing:
        """List the images in `files`, which must all have one form. Pickles and parquet are extracted to `spool`."""
        files = _exclude_extra_files(files)
        form, data_files = _detect_form(files)
        if form == "images":
            samples = self.arrange_samples(_create_image_samples(data_files))
            listed_ids = _read_listed_ids(file for file in files if LIST_PATTERN.search(file.path))
            samples = _select_listed_samples(samples, listed_ids)
            if any(sample.sort_name for sample in samples):
                form = "ilsvrc"
        else:
            extract_images = extract_pickle_images if form == "pickles" else extract_parquet_images
            samples = [
                _create_sample(wnid, image)
                for file in data_files
                for wnid, image in extract_images(file, spool, sorted(SPLIT_BY_WNID))
            ]
        listing = self.create_listing(samples, "ravi", options, form)
        _check_class_sizes(listing.samples, form)
        return listing


def _parse_wnid(path: str) -> str | None:
    """Return the class of the image at `path`: its directory's name or, in a flat layout, its file name's prefix."""
    names = path.split("/")[-2:]
    matches = filter(None, map(WNID_PATTERN.match, names))
    wnid = next((match[0] for match in matches), None)
    if wnid in SPLIT_BY_WNID and IMAGE_PATTERN.search(path) and "_val_" not in names[-1]:
        return wnid
    return None


def _exclude_extra_files(files: list[SourceFile]) -> list[SourceFile]:
    if extra_names := [file.name for file in files if EXTRA_PATTERN.search(file.path)]:
        logger.info(
            f"Skipping {format_truncated_list(extra_names)}: "
            "additional images of the same classes, which are not in the benchmark."
        )
    return [file for file in files if not EXTRA_PATTERN.search(file.path)]


def _detect_form(files: list[SourceFile]) -> tuple[str, list[SourceFile]]:
    """Return the form of the images in `files`, and the files of that form. Reject a mixture of forms."""
    predicates: dict[str, Callable[[str], object]] = {
        "images": _parse_wnid,
        "pickles": PICKLE_PATTERN.search,
        "parquet": PARQUET_PATTERN.search,
    }
    files_by_form = {}
    for form, has_form in predicates.items():
        if form_files := [file for file in files if has_form(file.path)]:
            files_by_form[form] = form_files
    if len(files_by_form) > 1:
        examples = " and as ".join(f"{form} ({form_files[0].path})" for form, form_files in files_by_form.items())
        raise FewshardError(f"Found miniImageNet both as {examples}. Specify one copy with --source.")
    return next(iter(files_by_form.items()), ("images", []))


def _create_image_samples(files: list[SourceFile]) -> list[Sample]:
    samples = []
    for file in files:
        if wnid := _parse_wnid(file.path):
            samples.append(_create_sample(wnid, file))
    return samples


def _create_sample(wnid: str, file: SourceFile) -> Sample:
    """Create a sample. Only ILSVRC's files get a `sort_name`, which orders them numerically as renamed copies do."""
    match = ILSVRC_NAME_PATTERN.match(file.name)
    sort_name = f"{match[1]}_{int(match[2]):08d}" if match else ""
    return Sample(SPLIT_BY_WNID[wnid], wnid, file, sort_name=sort_name)


def _read_listed_ids(list_files: Iterable[SourceFile]) -> ListedIds:
    listed_ids: ListedIds = defaultdict(set)
    for file in list_files:
        for wnid, underscore, image_id in LISTED_NAME_PATTERN.findall(file.read()):
            listed_ids[wnid.decode(), bool(underscore)].add(int(image_id))
        if unknown_wnids := sorted({wnid for wnid, _ in listed_ids} - SPLIT_BY_WNID.keys()):
            raise FewshardError(
                f"{file.path} lists classes that are not miniImageNet's: {format_truncated_list(unknown_wnids)}. "
                "Remove it, or use `prepare folder` for another set of classes."
            )
    return listed_ids


def _select_listed_samples(samples: list[Sample], listed_ids: ListedIds) -> list[Sample]:
    """Return the `samples` that are in `listed_ids`, and all those of a class that is not."""
    samples_by_class = defaultdict(list)
    for sample in samples:
        samples_by_class[sample.class_name, bool(sample.sort_name)].append(sample)
    selected = []
    for (wnid, is_ilsvrc), class_samples in samples_by_class.items():
        image_ids = listed_ids.get((wnid, is_ilsvrc))
        # The numbers in Ravi and Larochelle's file names are positions among the class's ILSVRC files.
        positions = listed_ids.get((wnid, False))
        if image_ids:
            selected += _select_by_id(class_samples, image_ids)
        elif is_ilsvrc and positions and len(positions) != len(class_samples):
            selected += _select_by_position(class_samples, positions)
        else:
            selected += class_samples
    return selected


def _select_by_id(samples: list[Sample], image_ids: set[int]) -> list[Sample]:
    """Return the `samples` whose file names have one of `image_ids`, or all of them if no file name has an id."""
    matches = [LISTED_NAME_PATTERN.match(sample.file.name.encode(errors="replace")) for sample in samples]
    if not any(matches):
        return samples
    return [sample for sample, match in zip(samples, matches, strict=True) if match and int(match[3]) in image_ids]


def _select_by_position(samples: list[Sample], positions: set[int]) -> list[Sample]:
    """Return the `samples` of one class at the one-based `positions`."""
    if max(positions) > len(samples):
        raise FewshardError(
            f"The lists refer to image {max(positions):,} of {samples[0].class_name}, and ILSVRC's directory has "
            f"{len(samples):,}. Specify the complete training set with --source."
        )
    return [sample for position, sample in enumerate(samples, 1) if position in positions]


def _check_class_sizes(samples: list[Sample], form: str) -> None:
    for wnid, image_count in Counter(sample.class_name for sample in samples).items():
        if image_count <= IMAGES_PER_CLASS:
            continue
        lists = "the train.csv, val.csv and test.csv of github.com/twitter-research/meta-learning-lstm"
        advice = f"To select them from ILSVRC, add {lists}" if form == "ilsvrc" else "Specify one copy of it"
        raise FewshardError(
            f"Class {wnid} has {image_count:,} images, and miniImageNet has {IMAGES_PER_CLASS} per class. "
            f"{advice} with --source."
        )
