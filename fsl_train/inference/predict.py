"""The predict command: labels image files from a few examples of each class."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from fsl_train.evaluation.conditions import Conditions, get_conditions
from fsl_train.evaluation.tables import Table, format_csv, format_text
from fsl_train.inference.classifier import DEFAULT_REJECTION_LABEL, Classifier, ScoredImage
from fsl_train.inference.visualization import render_nearest_examples
from pipeline.inputs import ImageInput, open_image_files, open_labelled_files
from pipeline.sources.labels.labelling import LabelOptions
from pipeline.utils.console import logger, show_progress
from pipeline.utils.errors import FewshardError
from pipeline.utils.filesystem import create_file_exclusively, list_paths, require_unused_path
from pipeline.utils.text import make_printable

MAX_RENDERED_QUERIES = 40  # --picture shows the first queries only


@dataclass(frozen=True)
class Prediction:
    """The predicted classes of one image."""

    image: str
    label: str | None  # None for "none of these"
    score: float  # the best class's
    top: list[dict[str, Any]]  # label and score, best first


@dataclass(frozen=True)
class PredictResult(Conditions):
    """The result of `predict`. Its fields are the keys of the command's JSON."""

    predictions: list[Prediction]
    unreadable: list[dict[str, str]]  # image and cause
    calibrated: bool
    notes: list[str]
    rejection_label: str  # the text for a label of None

    @property
    def text(self) -> str:
        """The predictions as a table for a terminal."""
        table = Table("", self._build_header(), self._build_rows(lambda score: f"{score:.3f}"))
        return format_text("", [table], []).strip()

    @property
    def csv(self) -> str:
        """The predictions, then the unreadable images, as CSV."""
        header = self._build_header()
        notes = " ".join(self.notes)
        rows: list[list[Any]] = [[*header, "calibrated", "error", "notes"]]
        rows += [[*row, self.calibrated, "", notes] for row in self._build_rows(lambda score: round(score, 6))]
        empty_cells = [""] * len(header)  # from "label" to "calibrated"
        rows += [[make_printable(failure["image"]), *empty_cells, failure["cause"], ""] for failure in self.unreadable]
        return format_csv(rows)

    def _build_header(self) -> list[str]:
        header = ["image", "label", "score"]
        for rank in range(2, len(self.predictions[0].top) + 1):
            header += [f"label {rank}", f"score {rank}"]
        return header

    def _build_rows(self, format_score: Callable[[float], Any]) -> list[list[Any]]:
        rows = []
        for prediction in self.predictions:
            label = self.rejection_label if prediction.label is None else prediction.label
            row = [make_printable(prediction.image), label, format_score(prediction.score)]
            for candidate in prediction.top[1:]:
                row += [candidate["label"], format_score(candidate["score"])]
            rows.append(row)
        return rows


def predict(
    images: str | Path | Sequence[str | Path],
    support: str | Path,
    checkpoint: str | Path | None = None,
    *,
    top: int = 3,
    unknown: float | None = None,
    picture: str | Path | None = None,
    backbone: str | None = None,
    device: str = "auto",
    precision: str | None = None,
    keep_duplicates: bool = False,
    labels_from: str | None = None,
    columns: str | None = None,
    class_split: str | None = None,
    skip_unlabelled: bool = False,
) -> PredictResult:
    """Label `images`, which are files or directories, with `checkpoint` and the examples in `support`.

    The keyword parameters are the options of the `predict` command. Only the images' results are kept in memory.
    """
    label_options = LabelOptions.parse(LabelOptions.select_fields(locals()), "these options")
    paths = list_paths(images)
    if top < 1:
        raise FewshardError(f"--top must be 1 or more, not {top}.")
    if picture is not None:
        require_unused_path(Path(picture))
    with open_labelled_files(Path(support), label_options) as examples, open_image_files(paths) as files:
        queries = list(files)
        if not queries:
            raise FewshardError(f"Found no images in {', '.join(map(str, paths))}.")
        classifier = Classifier(
            checkpoint, backbone=backbone, device=device, precision=precision, keep_duplicates=keep_duplicates
        )
        classifier.fit_files(examples)
        retained_count = 0 if picture is None else MAX_RENDERED_QUERIES
        predictions, unreadable, retained = _classify_queries(classifier, queries, top, unknown, retained_count)
        if picture is not None:
            captions = [_format_caption(classifier, prediction) for prediction in predictions[: len(retained)]]
            with create_file_exclusively(Path(picture)) as file:
                render_nearest_examples(classifier, retained, captions, examples.files).save(file, "PNG")
    return PredictResult(
        predictions=predictions,
        unreadable=unreadable,
        calibrated=classifier.calibrated,
        notes=_collect_notes(classifier),
        rejection_label=classifier.rejection_label,
        **get_conditions(classifier.checkpoint.recipe),
    )


def _classify_queries(
    classifier: Classifier, queries: list[ImageInput], top_count: int, unknown: float | None, retained_count: int
) -> tuple[list[Prediction], list[dict[str, str]], list[ScoredImage]]:
    """Return the predictions for `queries`, the unreadable ones, and the first `retained_count` readable ones."""
    threshold = -np.inf if unknown is None else classifier.compute_rejection_threshold(unknown)
    predictions = []
    unreadable = []
    retained: list[ScoredImage] = []
    with show_progress("predict", len(queries), "images") as advance:
        for scored in classifier.stream_logits(queries):
            image = scored.image
            if scored.logits is None:
                logger.warning(f"Cannot read {make_printable(image.name)}: {image.error_message}")
                unreadable.append({"image": image.name, "cause": str(image.error_message)})
            else:
                predictions.append(_create_prediction(classifier, image.name, scored.logits, top_count, threshold))
                if len(retained) < retained_count:
                    retained.append(scored)
            advance(1)
    if not predictions:
        raise FewshardError("None of the images could be read.")
    return predictions, unreadable, retained


def _create_prediction(
    classifier: Classifier, name: str, logits: Tensor, top_count: int, threshold: float
) -> Prediction:
    scores = classifier.compute_probabilities(logits)
    indices = logits.argsort(descending=True, stable=True)[:top_count].tolist()
    top: list[dict[str, Any]] = [
        {"label": classifier.classes[index], "score": float(scores[index])} for index in indices
    ]
    label = top[0]["label"] if logits.max() >= threshold else None
    return Prediction(name, label, top[0]["score"], top)


def _format_caption(classifier: Classifier, prediction: Prediction) -> str:
    return classifier.rejection_label if prediction.label is None else f"{prediction.score:.0%} {prediction.label}"


def _collect_notes(classifier: Classifier) -> list[str]:
    notes = classifier.get_notes()
    if not classifier.calibrated:
        notes.append("Scores are uncalibrated: too few examples can be left out to fit them.")
    if classifier.rejection_label != DEFAULT_REJECTION_LABEL:
        notes.append(
            f'"{DEFAULT_REJECTION_LABEL}" is one of your classes. A rejection reads "{classifier.rejection_label}".'
        )
    return notes
