"""`eval --support`: the accuracy on a user's own classes, with no store."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fsl_train.evaluation.conditions import Conditions, get_conditions
from fsl_train.evaluation.leakage import check_unseen_images
from fsl_train.evaluation.statistics import compute_wilson_interval
from fsl_train.evaluation.tables import Table, format_text
from fsl_train.inference.classifier import Classifier
from fsl_train.inference.near_duplicates import compute_descriptor, is_near_duplicate, stack_signatures
from fsl_train.inference.support_set import compute_pixel_digest
from pipeline.audit.near_duplicates import CANDIDATE_COSINE, MAX_CANDIDATES
from pipeline.inputs import open_labelled_files
from pipeline.sources.labels.labelling import LabelOptions
from pipeline.utils.console import show_progress
from pipeline.utils.errors import FewshardError, format_truncated_list
from pipeline.utils.text import fold_case, make_printable

HELD_OUT_CHUNK_SIZE = 500  # examples between updates of the progress bar


@dataclass(frozen=True)
class SupportResult(Conditions):
    """The result of `evaluate_support`. Its fields are the keys of the command's JSON."""

    accuracy: float  # percent
    ci95: float  # half the interval's width
    interval: tuple[float, float]
    protocol: str
    images: int
    classes: dict[str, dict[str, int]]  # each class's count of images, and of correct predictions
    misclassified: list[dict[str, str]]  # image, label and predicted
    notes: list[str]

    @property
    def text(self) -> str:
        """The summary for a terminal."""
        low, high = self.interval
        title = (
            f"Accuracy: {self.accuracy:.1f}% (95% interval {low:.1f} to {high:.1f}), "
            f"{self.protocol} on {self.images:,} images of {len(self.classes):,} classes"
        )
        rows = [list(map(make_printable, outcome.values())) for outcome in self.misclassified]
        tables = [Table("Misclassified", ["image", "label", "predicted"], rows)] if rows else []
        return format_text(title, tables, self.notes).strip()


class _Outcome(NamedTuple):
    """One tested image. The fields are the keys of an entry of `SupportResult.misclassified`."""

    image: str
    label: str
    predicted: str


class _DuplicateDetector:
    """Detects queries that duplicate an example of `classifier`."""

    def __init__(self, classifier: Classifier) -> None:
        self._support_set = classifier.support_set
        self._keep_near_duplicates = classifier.keep_duplicates
        self._digests = set(self._support_set.digests)
        self._signatures = stack_signatures(self._support_set.descriptors)

    def is_duplicate(self, pixels: np.ndarray, unpadded: np.ndarray, label: str) -> bool:
        """Return whether `pixels` equals any example, or `unpadded` is a near-duplicate of one with `label`."""
        if compute_pixel_digest(pixels) in self._digests:
            return True
        if self._keep_near_duplicates:
            return False
        descriptor = compute_descriptor(unpadded)
        cosines = self._signatures @ descriptor.signature
        return any(
            cosines[index] >= CANDIDATE_COSINE
            and self._support_set.labels[index] == label
            and is_near_duplicate(descriptor, self._support_set.descriptors[index])
            for index in cosines.argsort()[-MAX_CANDIDATES:]
        )


def evaluate_support(
    support: str | Path,
    queries: str | Path | None = None,
    checkpoint: str | Path | None = None,
    *,
    backbone: str | None = None,
    device: str = "auto",
    precision: str | None = None,
    keep_duplicates: bool = False,
    labels_from: str | None = None,
    columns: str | None = None,
    class_split: str | None = None,
    skip_unlabelled: bool = False,
) -> SupportResult:
    """Test `checkpoint` on the examples in `support`: leave-one-out, or on the labelled images in `queries`.

    The keyword parameters are the options of `eval --support`.
    """
    label_options = LabelOptions.parse(LabelOptions.select_fields(locals()), "these options")
    with open_labelled_files(Path(support), label_options) as examples:
        classifier = Classifier(
            checkpoint, backbone=backbone, device=device, precision=precision, keep_duplicates=keep_duplicates
        )
        classifier.fit_files(examples)
    overlap_notes = _check_unseen_examples(classifier, str(support))
    if queries is None:
        outcomes, test_notes = _evaluate_leave_one_out(classifier)
    else:
        outcomes, test_notes = _evaluate_queries(classifier, Path(queries), label_options)
    notes = classifier.get_notes() + test_notes
    notes += [note for note in overlap_notes if note not in notes]

    image_counts = Counter(outcome.label for outcome in outcomes)
    correct_counts = Counter(outcome.label for outcome in outcomes if outcome.predicted == outcome.label)
    low, high = compute_wilson_interval(correct_counts.total(), len(outcomes))
    return SupportResult(
        accuracy=100 * correct_counts.total() / len(outcomes),
        ci95=(high - low) / 2,
        interval=(low, high),
        protocol="leave-one-out" if queries is None else "held out",
        images=len(outcomes),
        classes={name: {"images": image_counts[name], "right": correct_counts[name]} for name in sorted(image_counts)},
        misclassified=[outcome._asdict() for outcome in outcomes if outcome.predicted != outcome.label],
        notes=notes,
        **get_conditions(classifier.checkpoint.recipe),
    )


def _check_unseen_examples(classifier: Classifier, source: str) -> list[str]:
    digests_by_class = defaultdict(list)
    for name, label in zip(classifier.support_set.names, classifier.support_set.labels, strict=True):
        digests_by_class[str(label)].append(classifier.file_digests[name])
    return check_unseen_images(classifier.checkpoint, digests_by_class, source)


def _evaluate_leave_one_out(classifier: Classifier) -> tuple[list[_Outcome], list[str]]:
    """Return the outcome of each example that can be held out, and notes on the others."""
    support_set = classifier.support_set
    indices = support_set.find_held_out_indices(classifier.model)
    if not len(indices):
        reason = "each class has only one, or near-copies of one"
        if classifier.model.head.fixed_shot:
            reason = "this method needs all its examples"
        raise FewshardError(f"No example can be left out, since {reason}. Give other images to test on with --queries.")

    outcomes = []
    with show_progress("eval", len(indices), "images") as advance:
        for chunk in indices.split(HELD_OUT_CHUNK_SIZE):
            class_indices = classifier.compute_held_out_logits(chunk).argmax(1)
            for index, class_index in zip(chunk.tolist(), class_indices.tolist(), strict=True):
                predicted = str(support_set.classes[class_index])
                outcomes.append(_Outcome(support_set.names[index], str(support_set.labels[index]), predicted))
            advance(len(chunk))

    notes = []
    if support_set.singleton_classes:
        notes.append(f"Not tested, with only one example: {format_truncated_list(support_set.singleton_classes)}.")
    duplicate_names = [support_set.names[index] for index, first in enumerate(support_set.groups) if first != index]
    if duplicate_names:
        notes.append(
            f"Near-copies, left out together with their originals ({len(duplicate_names):,}): "
            f"{format_truncated_list(duplicate_names)}."
        )
    return outcomes, notes


def _evaluate_queries(
    classifier: Classifier, queries: Path, support_options: LabelOptions
) -> tuple[list[_Outcome], list[str]]:
    """Return the outcome of each readable image in `queries` that duplicates no example, and notes on the others."""
    # The other options resolve ambiguities of --support, which `queries` may not have.
    label_options = LabelOptions(
        columns=support_options.columns if queries.is_file() else None, skip_unlabelled=support_options.skip_unlabelled
    )
    class_names = list(map(str, classifier.classes))
    detector = _DuplicateDetector(classifier)
    outcomes = []
    unreadable_names = []
    duplicate_names = []
    digests_by_class = defaultdict(list)
    with (
        open_labelled_files(queries, label_options) as source,
        show_progress("eval", len(source.files), "images") as advance,
    ):
        labels = _match_class_names(source.labels, class_names, queries)
        for (image, _, logits), label in zip(classifier.stream_logits(source.files), labels, strict=True):
            if logits is None or image.pixels is None or image.unpadded is None or image.digest is None:
                unreadable_names.append(image.name)
            elif detector.is_duplicate(image.pixels, image.unpadded, label):
                duplicate_names.append(image.name)
            else:
                outcomes.append(_Outcome(image.name, label, class_names[int(logits.argmax())]))
                digests_by_class[label].append(image.digest)
            advance(1)
    if not outcomes:
        raise FewshardError(
            f"No image of {queries} can be tested: each is unreadable, or is a copy of an example. "
            "--keep-duplicates tests near-copies too."
        )
    notes = list(source.notes)
    for reason, names in (("unreadable", unreadable_names), ("copies of examples", duplicate_names)):
        if names:
            notes.append(f"Left out as {reason} ({len(names):,}): {format_truncated_list(map(make_printable, names))}.")
    notes += check_unseen_images(classifier.checkpoint, digests_by_class, str(queries))
    return outcomes, notes


def _match_class_names(labels: list[str], class_names: list[str], queries: Path) -> list[str]:
    """Return the one of `class_names` for each of the `labels` of `queries`: an exact match, or else in any case."""
    name_by_label = {fold_case(name): name for name in class_names} | {name: name for name in class_names}
    unmatched = sorted({label for label in labels if not name_by_label.keys() & {label, fold_case(label)}})
    if unmatched:
        raise FewshardError(f"{queries} has classes with no examples in --support: {format_truncated_list(unmatched)}.")
    return [name_by_label.get(label) or name_by_label[fold_case(label)] for label in labels]
