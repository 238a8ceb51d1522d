"""A classifier that is fitted to a few examples of each class."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from episodes.augmentation.transforms import Augmenter, copy_to_device
from episodes.draws import AugmentationParameters
from fsl_train.checkpoint import Checkpoint, load_tensors, serialize_tensors
from fsl_train.evaluation.conditions import describe_conditions
from fsl_train.evaluation.embeddings import embed_batches
from fsl_train.evaluation.lineage import is_finished
from fsl_train.evaluation.provenance import load_checkpoint_or_backbone
from fsl_train.inference.calibration import (
    MIN_HELD_OUT_COUNT,
    count_required_examples,
    fit_inverse_temperature,
    select_rejection_threshold,
)
from fsl_train.inference.near_duplicates import (
    ImageDescriptor,
    compute_descriptor,
    group_near_duplicates,
    stack_signatures,
)
from fsl_train.inference.support_set import (
    Label,
    SupportSet,
    compute_pixel_digest,
    list_labels,
    remove_exact_duplicates,
)
from fsl_train.models.backbones.timm import DEFAULT_PRETRAINED_BACKBONE
from fsl_train.models.model import FewShotModel
from fsl_train.runtime.device import create_device_config
from fsl_train.runtime.process import configure_process
from pipeline.audit.near_duplicates import SIGNATURE_LENGTH
from pipeline.images.preprocessing import Preprocessing
from pipeline.inputs import (
    DecodeResult,
    ImageInput,
    LabelledFiles,
    decode_images,
    find_intensity_range,
    open_labelled_files,
)
from pipeline.sources.labels.labelling import LabelOptions
from pipeline.store.manifest import check_version
from pipeline.utils.console import logger, show_progress
from pipeline.utils.errors import FewshardError, format_truncated_list
from pipeline.utils.filesystem import create_file_exclusively, open_atomically

FORMAT_VERSION = 2  # it adds the examples' `groups` and `signatures`, and labels that are numbers
MAX_EXAMPLE_COUNT = 50_000
MAX_HELD_OUT_COUNT = 500  # for calibration, unless `unknown` needs more
CHUNK_SIZE = 256  # decoded images that are held in memory together
DEFAULT_REJECTION_LABEL = "none of these"


class ScoredImage(NamedTuple):
    """A query image with its embedding and logits, which are None if it is unreadable."""

    image: DecodeResult
    embedding: Tensor | None
    logits: Tensor | None


@dataclass(frozen=True)
class _Calibration:
    inverse_temperature: float | None  # None if too few examples can be held out
    max_logits: Tensor  # of each held-out example


class Classifier:
    """Classifies images with the model of `checkpoint`, a `timm/` `backbone`, or else the default pretrained backbone.

    Calibration holds out near-duplicate examples together, unless `keep_duplicates` is set.
    """

    def __init__(
        self,
        checkpoint: str | Path | Checkpoint | None = None,
        *,
        backbone: str | None = None,
        device: str = "auto",
        precision: str | None = None,
        keep_duplicates: bool = False,
    ) -> None:
        configure_process()
        if not isinstance(checkpoint, Checkpoint):
            checkpoint = _load_checkpoint(checkpoint, backbone)
        self.checkpoint = checkpoint.adapt_to_own_images().model_copy(update={"training": None})
        self.keep_duplicates = keep_duplicates
        self.device_config = create_device_config(device, precision or self.checkpoint.recipe.precision)
        self.model = self.checkpoint.build_model().requires_grad_(False).to(self.device_config.device)
        self.file_digests: dict[str, int] = {}  # by name, of the example files that it has read
        self._initial_checkpoint = self.checkpoint  # before any examples set its intensity range
        self._source_notes: list[str] = []
        self._augmenter = Augmenter(self.preprocessing, self.device_config.device)
        self._set_support_set(None)

    def fit(
        self, images: ImageInput | Iterable[ImageInput], labels: Iterable[Label] | None = None, **options: Any
    ) -> Self:
        """Replace the examples with `images` and their `labels`.

        Without `labels`, `images` is a source as `prepare folder` takes it, with these `options`: labels_from,
        columns, class_split and skip_unlabelled.
        """
        return self._fit_input(images, labels, options, existing=None)

    def add(
        self, images: ImageInput | Iterable[ImageInput], labels: Iterable[Label] | Label | None = None, **options: Any
    ) -> Self:
        """Add `images` to the examples, with `labels` and `options` as in `fit`. One label may apply to all."""
        return self._fit_input(images, labels, options, existing=self._support_set)

    def fit_files(self, source: LabelledFiles, existing: SupportSet | None = None) -> Self:
        """Replace the examples with those of `existing`, if any, and of an open `source`."""
        self._fit_images(source.files, source.labels, existing)
        self._source_notes += source.notes
        return self

    def predict(self, images: ImageInput | Iterable[ImageInput], unknown: float | None = None) -> list[Label | None]:
        """Return the class of each of `images`.

        With `unknown`, None means that no class matches, and is wrong for that fraction of the known classes' images.
        """
        threshold = -np.inf if unknown is None else self.compute_rejection_threshold(unknown)
        return [
            self.classes[int(logits.argmax())] if logits.max() >= threshold else None
            for logits in self._stream_valid_logits(images)
        ]

    def predict_proba(self, images: ImageInput | Iterable[ImageInput]) -> np.ndarray:
        """Return the probabilities [images, classes] of `images`, in the order of `classes`. See `calibrated`."""
        rows = [self.compute_probabilities(logits) for logits in self._stream_valid_logits(images)]
        return np.array(rows).reshape(-1, len(self.classes))

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        """Write the model and the embedded examples, but no image, to `path`. It must be new, unless `overwrite`."""
        support_set = self.support_set
        fields = {
            "format_version": FORMAT_VERSION,
            "model": self.checkpoint.to_fields(),
            "precision": self.device_config.precision,
            "keep_duplicates": self.keep_duplicates,
            "examples": {
                "labels": support_set.labels,
                "names": support_set.names,
                "digests": support_set.digests,
                "groups": support_set.groups,
                "signatures": torch.from_numpy(stack_signatures(support_set.descriptors)),
                "embeddings": support_set.embeddings.cpu(),
            },
        }
        open_file = open_atomically if overwrite else create_file_exclusively
        with open_file(Path(path)) as file:
            file.write(serialize_tensors(fields))

    @classmethod
    def load(cls, path: str | Path, *, device: str = "auto") -> Self:
        """Return the classifier that `save` wrote to `path`, on `device`."""
        fields = load_tensors(Path(path), "classifier", "examples")
        check_version(path, fields["format_version"], FORMAT_VERSION)
        checkpoint = Checkpoint.from_fields(fields["model"], Path(path))
        classifier = cls(checkpoint, device=device, precision=fields["precision"])
        classifier.keep_duplicates = fields.get("keep_duplicates", False)
        examples = fields["examples"]
        signatures = examples.get("signatures", torch.zeros(len(examples["labels"]), SIGNATURE_LENGTH))
        support_set = SupportSet(
            examples["embeddings"].to(classifier.device_config.device),
            labels=examples["labels"],
            names=examples["names"],
            digests=examples["digests"],
            groups=examples.get("groups", []),
            descriptors=list(map(ImageDescriptor, signatures.numpy())),
        )
        classifier._set_support_set(support_set)
        return classifier

    @property
    def preprocessing(self) -> Preprocessing:
        """The preprocessing of examples and queries."""
        return self.checkpoint.recipe.images

    @property
    def support_set(self) -> SupportSet:
        """The embedded examples."""
        if self._support_set is None:
            raise FewshardError("The classifier has no examples yet. Call fit first.")
        return self._support_set

    @property
    def classes(self) -> list[Label]:
        """The distinct labels of the examples, sorted."""
        return self.support_set.classes

    @property
    def rejection_label(self) -> str:
        """The text for a rejected image, which differs from every class's name."""
        class_names = {str(label).casefold() for label in self.classes}
        label = DEFAULT_REJECTION_LABEL
        while label in class_names:
            label = f"({label})"
        return label

    @property
    def calibrated(self) -> bool:
        """Whether there were enough examples to fit the scores to their leave-one-out accuracy."""
        return self._get_calibration().inverse_temperature is not None

    @property
    def inverse_temperature(self) -> float:
        """The factor on the logits before the softmax."""
        return self._get_calibration().inverse_temperature or 1.0

    def get_notes(self) -> list[str]:
        """Return a sentence for each property of the model or the examples' source that affects the results."""
        notes = [*describe_conditions(self.checkpoint.recipe), *self._source_notes]
        if self.checkpoint.store.variant.get("crop") == "box":
            notes.append("The model was trained on images cropped to the object's bounding box. Crop yours alike.")
        if self.checkpoint.finished is False:
            notes.append(
                f"Unfinished: the checkpoint is from step {self.checkpoint.step:,} of a run that had not ended."
            )
        return notes

    def compute_probabilities(self, logits: Tensor) -> np.ndarray:
        """Return the calibrated softmax of `logits` [..., classes]."""
        return (logits.double() * self.inverse_temperature).softmax(-1).numpy()

    def compute_rejection_threshold(self, rate: float) -> float:
        """Return the maximum logit below which the fraction `rate` of the known classes' images fall."""
        if self.model.head.fixed_shot:
            raise FewshardError(f"{self.checkpoint.recipe.method} cannot leave an example out, which --unknown needs.")
        if singletons := self.support_set.singleton_classes:
            raise FewshardError(
                "--unknown needs 2 distinct examples of each class or more, and these have 1: "
                f"{format_truncated_list(singletons)}."
            )
        required_count = count_required_examples(rate, MAX_EXAMPLE_COUNT)
        available_count = len(self.support_set.find_held_out_indices(self.model))
        if required_count > available_count:
            raise FewshardError(
                f"A false-rejection rate of {rate:g} takes {required_count:,} held-out examples to estimate, and "
                f"there are {available_count:,}. Add examples, or raise --unknown."
            )
        calibration = self._get_calibration(max(MAX_HELD_OUT_COUNT, required_count))
        return select_rejection_threshold(calibration.max_logits, rate)

    def compute_held_out_logits(self, indices: Tensor) -> Tensor:
        """Return the leave-one-out logits [n, classes] of the examples at `indices`."""
        with self.device_config.autocast():
            return self.support_set.compute_held_out_logits(self._get_compatible_model(), indices)

    def bind_model(self) -> Callable[[Tensor], Tensor]:
        """Fit the head to the examples, and return the function from embeddings [n, ...] to logits [n, classes]."""
        with self.device_config.autocast():
            return self.support_set.bind_model(self._get_compatible_model())

    def stream_logits(self, images: ImageInput | Iterable[ImageInput]) -> Iterator[ScoredImage]:
        """Yield each of `images` in order, with its embedding and logits unless it is unreadable."""
        classify = self.bind_model()
        batch_size = max(1, self.model.head.test_batch_values // self.support_set.embeddings[0].numel())
        for chunk, embeddings in self._embed_chunks(_to_iterable(images)):
            logits = torch.empty(0)
            if len(embeddings):
                with self.device_config.autocast():
                    logits = torch.cat([classify(batch) for batch in embeddings.split(batch_size)]).cpu()
            outputs = zip(embeddings, logits, strict=True)
            for image in chunk:
                yield ScoredImage(image, None, None) if image.error_message else ScoredImage(image, *next(outputs))

    def _stream_valid_logits(self, images: ImageInput | Iterable[ImageInput]) -> Iterator[Tensor]:
        for image, _, logits in self.stream_logits(images):
            if logits is None:
                raise FewshardError(f"Cannot read {image.name}: {image.error_message}.")
            yield logits

    def _embed_chunks(self, images: Iterable[ImageInput]) -> Iterator[tuple[list[DecodeResult], Tensor]]:
        """Yield chunks of the decoded `images`, each with the embeddings of its readable ones."""
        decoded = decode_images(images, self.preprocessing)
        batch_size = self.device_config.get_embedding_batch_size(self.preprocessing)
        is_large_job = False
        while chunk := list(itertools.islice(decoded, CHUNK_SIZE)):
            is_large_job = is_large_job or len(chunk) == CHUNK_SIZE
            pixels = (image.pixels for image in chunk if image.pixels is not None)
            batches = map(self._normalize_pixels, itertools.batched(pixels, batch_size, strict=False))
            # `no_grad` selects the fused kernels, which take longer to load than a small job takes to run.
            with torch.no_grad() if is_large_job else nullcontext():
                embeddings = list(embed_batches(self.model, batches, self.device_config))
            yield chunk, torch.cat(embeddings) if embeddings else torch.empty(0)

    def _normalize_pixels(self, pixels: tuple[np.ndarray, ...]) -> Tensor:
        return self._augmenter(copy_to_device(np.stack(pixels), self.device_config.device), AugmentationParameters())

    def _fit_input(self, images: Any, labels: Any, options: dict[str, Any], existing: SupportSet | None) -> Self:
        """Fit to the arguments of `fit` or `add`, together with the `existing` examples."""
        if labels is None:
            if not isinstance(images, str | os.PathLike):
                raise FewshardError("Give a label for each image, or a directory with one subdirectory for each class.")
            with open_labelled_files(Path(images), LabelOptions.parse(options, "these options")) as source:
                return self.fit_files(source, existing)
        if options:
            raise FewshardError(f"{next(iter(options))} has no effect when labels are given. Leave it out.")
        self._fit_images(list(_to_iterable(images)), labels, existing)
        return self

    def _fit_images(self, images: Sequence[ImageInput], labels: Any, existing: SupportSet | None) -> None:
        previous_checkpoint = self.checkpoint
        if existing is None:
            self.checkpoint = self._initial_checkpoint
        try:
            self._update_intensity_range(images)
            self._set_support_set(self._build_support_set(images, labels, existing))
        except BaseException:  # the earlier examples stay, and so must their preprocessing
            self.checkpoint = previous_checkpoint
            raise
        if existing is None:
            self._source_notes = []

    def _update_intensity_range(self, images: Sequence[ImageInput]) -> None:
        """Give a model of 8-bit images the range of its first deeper `images`, unless it keeps the old decoding."""
        if self.preprocessing.color_profiles and self.preprocessing.intensity_range is None:
            preprocessing = self.preprocessing.replace(intensity_range=find_intensity_range(images))
            recipe = self.checkpoint.recipe.replace(images=preprocessing)
            self.checkpoint = self.checkpoint.model_copy(update={"recipe": recipe})

    def _build_support_set(self, images: Sequence[ImageInput], labels: Any, existing: SupportSet | None) -> SupportSet:
        """Return the `existing` examples followed by `images`, with duplicates removed and near-duplicates grouped."""
        labels = list_labels(labels, len(images))
        if len(labels) != len(images) or not images:
            raise FewshardError(
                f"Each image needs a label: there are {len(images):,} images and {len(labels):,} labels."
            )
        example_count = len(images) + (len(existing.labels) if existing else 0)
        if example_count > MAX_EXAMPLE_COUNT:
            raise FewshardError(f"A classifier takes at most {MAX_EXAMPLE_COUNT:,} examples, not {example_count:,}.")
        support_set = remove_exact_duplicates(self._embed_examples(images, labels, existing))
        if self.keep_duplicates:
            return support_set
        known_groups = existing.groups if existing else []
        groups = group_near_duplicates(support_set.descriptors, support_set.labels, known_groups)
        return replace(support_set, groups=groups)

    def _embed_examples(
        self, images: Sequence[ImageInput], labels: list[Label], existing: SupportSet | None
    ) -> SupportSet:
        """Return the `existing` examples followed by `images` with their `labels`. Raise if any is unreadable."""
        embeddings: list[Tensor] = []
        names: list[str] = []
        digests: list[str] = []
        descriptors: list[ImageDescriptor] = []
        problems: list[str] = []
        if existing:
            labels = existing.labels + labels
            embeddings.append(existing.embeddings)
            names += existing.names
            digests += existing.digests
            descriptors += existing.descriptors
        if any(isinstance(label, str) for label in labels):  # a directory's name and a number may mean one class
            labels = list(map(str, labels))
        with show_progress("examples", len(images), "images") as advance:
            for chunk, chunk_embeddings in self._embed_chunks(images):
                embeddings.append(chunk_embeddings)
                names += [image.name for image in chunk]
                digests += [compute_pixel_digest(image.pixels) for image in chunk if image.pixels is not None]
                descriptors += [compute_descriptor(image.unpadded) for image in chunk if image.unpadded is not None]
                self.file_digests |= {image.name: image.digest for image in chunk if image.digest is not None}
                problems += [f"\n  {image.name}: {image.error_message}" for image in chunk if image.error_message]
                advance(len(chunk))
        if problems:
            raise FewshardError(f"Replace or remove these unreadable examples:{''.join(problems)}")
        return SupportSet(torch.cat(embeddings), labels, names, digests, descriptors=descriptors)

    def _set_support_set(self, support_set: SupportSet | None) -> None:
        self._support_set = support_set
        self._calibrations: dict[int, _Calibration] = {}  # by the maximum count of held-out examples

    def _get_compatible_model(self) -> FewShotModel:
        """Return the model, or raise if it does not accept the examples' class sizes."""
        recipe = self.checkpoint.recipe
        self.support_set.require_compatible_model(self.model, recipe.method, recipe.test.way, recipe.test.shot)
        return self.model

    def _get_calibration(self, max_count: int = MAX_HELD_OUT_COUNT) -> _Calibration:
        if max_count not in self._calibrations:
            self._calibrations[max_count] = self._fit_calibration(max_count)
        return self._calibrations[max_count]

    def _fit_calibration(self, max_count: int) -> _Calibration:
        """Hold out up to `max_count` evenly spaced examples, one at a time."""
        candidates = self.support_set.find_held_out_indices(self.model)
        if not len(candidates):
            return _Calibration(None, torch.empty(0))
        count = min(len(candidates), max_count)
        indices = candidates[torch.linspace(0, len(candidates) - 1, count).round().long()]
        logits = self.compute_held_out_logits(indices)
        inverse_temperature = None
        if count >= MIN_HELD_OUT_COUNT:
            inverse_temperature = fit_inverse_temperature(logits, self.support_set.class_indices[indices])
        return _Calibration(inverse_temperature, logits.amax(1))


def _load_checkpoint(location: str | Path | None, backbone: str | None) -> Checkpoint:
    """Return the checkpoint at `location` or of `backbone`, with `finished` set while its path is known."""
    if not location and not backbone:
        backbone = DEFAULT_PRETRAINED_BACKBONE
    path, checkpoint = load_checkpoint_or_backbone(location, backbone or None)
    logger.info(f"Model: {path or checkpoint.recipe.backbone}")
    return checkpoint.model_copy(update={"finished": is_finished(checkpoint, path)})


def _to_iterable(images: Any) -> Iterable[ImageInput]:
    """Return `images`, in a list if it is a single image."""
    if isinstance(images, np.ndarray):
        is_single = images.ndim == 2 or (images.ndim == 3 and images.shape[2] <= 4)
    else:
        is_single = isinstance(images, str | os.PathLike | Image.Image)
    return [images] if is_single else images
