"""A classifier's embedded examples, and the episodes that are built from them."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsl_train.inference.near_duplicates import ImageDescriptor
from fsl_train.models.model import FewShotModel
from pipeline.utils.console import logger
from pipeline.utils.errors import FewshardError, format_truncated_list

type Label = str | int | float

MAX_SUPPORT_VALUES = 2**29  # in the support tensor, where every class is padded to the largest
SUM_CHUNK_SIZE = 512  # embeddings that are converted to float64 together


@dataclass(frozen=True, eq=False)
class SupportSet:
    """Embedded examples. Every field has one entry for each example."""

    embeddings: Tensor
    labels: list[Label]
    names: list[str]
    digests: list[str]  # of the pixels, which identify an exact duplicate
    groups: list[int] = field(default_factory=list)  # the index of the first near-duplicate; empty if not computed
    descriptors: list[ImageDescriptor] = field(default_factory=list)

    @cached_property
    def classes(self) -> list[Label]:
        """The distinct labels, sorted."""
        return sorted(set(self.labels))

    @cached_property
    def class_indices(self) -> Tensor:
        """Each example's index into `classes`."""
        index_by_label = {label: index for index, label in enumerate(self.classes)}
        return torch.tensor([index_by_label[label] for label in self.labels])

    @cached_property
    def class_sizes(self) -> Tensor:
        """Each class's example count."""
        return self.class_indices.bincount()

    @cached_property
    def singleton_classes(self) -> list[Label]:
        """The classes that have only one example, or one group of near-duplicates."""
        return [label for label, count in zip(self.classes, self._group_counts, strict=True) if count == 1]

    def require_compatible_model(self, model: FewShotModel, method: str, way: int, shot: int) -> None:
        """Raise unless `model`, which was built for `method` at `way` and `shot`, accepts these class sizes."""
        sizes = self.class_sizes.tolist()
        class_count = len(sizes)
        if class_count < 2:
            raise FewshardError(f"A classifier needs 2 classes or more, and there is only {self.classes[0]}.")
        if model.head.fixed_way and class_count != way:
            raise FewshardError(f"This {method} model takes exactly {way} classes, and there are {class_count}.")
        if model.head.fixed_shot and set(sizes) != {shot}:
            mismatches = format_truncated_list(
                f"{label} has {size}" for label, size in zip(self.classes, sizes, strict=True) if size != shot
            )
            raise FewshardError(f"This {method} model takes exactly {shot} examples of each class, and {mismatches}.")
        max_size = MAX_SUPPORT_VALUES // (class_count * self.embeddings[0].numel())
        if max(sizes) > max_size:
            raise FewshardError(
                f"With {class_count:,} classes, this model takes at most {max_size:,} examples of each."
            )

    def bind_model(self, model: FewShotModel) -> Callable[[Tensor], Tensor]:
        """Fit `model` to these examples, and return the function from embeddings [n, ...] to logits [n, way]."""
        support, mask = self._padded_support
        classify = model.fit_support(support[None], None if mask.all() else mask[None])
        return lambda queries: classify(queries[None])[0]

    def find_held_out_indices(self, model: FewShotModel) -> Tensor:
        """Return the first example of each group whose class has another group, or none if `model` has a fixed shot."""
        if model.head.fixed_shot:
            return torch.empty(0, dtype=torch.long)
        has_other_group = self._group_counts[self.class_indices] > 1
        return (self._is_first_in_group & has_other_group).nonzero()[:, 0]

    def compute_held_out_logits(self, model: FewShotModel, indices: Tensor) -> Tensor:
        """Return the logits [n, way] of `model` for each example at `indices`, with its group masked in the support."""
        if model.head.scores_class_means:
            compute_logits = self._compute_logits_from_means
            values_per_example = self.embeddings[0].numel()
        else:
            compute_logits = self._compute_logits_from_masks
            values_per_example = self._padded_support[0].numel()
        logits = torch.empty(len(indices), len(self.classes))
        chunk_size = max(1, model.head.test_batch_values // values_per_example)
        for chunk, chunk_logits in zip(indices.split(chunk_size), logits.split(chunk_size), strict=True):
            chunk_logits.copy_(compute_logits(model, chunk))
        return logits

    def _compute_logits_from_masks(self, model: FewShotModel, indices: Tensor) -> Tensor:
        """Return the held-out logits of `indices` from one episode each. The episodes share one support tensor."""
        support, mask = self._padded_support
        masks = mask.repeat(len(indices), 1, 1)
        episodes, members = (self._group_ids[indices, None] == self._group_ids).nonzero(as_tuple=True)
        masks[episodes, self.class_indices[members], self._shot_indices[members]] = False
        classify = model.fit_support(support.expand(len(indices), *support.shape), masks)
        return classify(self.embeddings[indices, None])[:, 0]

    def _compute_logits_from_means(self, model: FewShotModel, indices: Tensor) -> Tensor:
        """Return the held-out logits of `indices` in closed form: holding out a group changes only its class's mean."""
        queries = self.embeddings[indices]
        logits = model.fit_support(self._class_means[None, :, None], None)(queries[None])[0]
        held_out_means = self._compute_held_out_means(indices)
        own_logits = model.fit_support(held_out_means[:, None, None], None)(queries[:, None])[:, 0]
        return logits.scatter(1, self.class_indices[indices, None].to(logits.device), own_logits)

    def _compute_held_out_means(self, indices: Tensor) -> Tensor:
        """Return the mean embedding of the class of each example at `indices`, without the example's group."""
        group_ids, group_indices = self._group_ids[indices].unique(return_inverse=True)
        members = torch.isin(self._group_ids, group_ids).nonzero()[:, 0]
        member_groups = torch.searchsorted(group_ids, self._group_ids[members])
        group_sums = _sum_by_index(self.embeddings[members], member_groups, len(group_ids))
        class_indices = self.class_indices[indices]
        counts = self.class_sizes[class_indices] - member_groups.bincount()[group_indices]
        return self._divide_sums(self._class_sums[class_indices] - group_sums[group_indices], counts)

    def _divide_sums(self, sums: Tensor, counts: Tensor) -> Tensor:
        """Return the flattened `sums` over their `counts`, with the shape, dtype and device of embeddings."""
        return (sums / counts[:, None]).view(-1, *self.embeddings.shape[1:]).to(self.embeddings)

    @cached_property
    def _class_sums(self) -> Tensor:
        return _sum_by_index(self.embeddings, self.class_indices, len(self.classes))

    @cached_property
    def _class_means(self) -> Tensor:
        return self._divide_sums(self._class_sums, self.class_sizes)

    @cached_property
    def _group_ids(self) -> Tensor:
        return torch.tensor(self.groups) if self.groups else torch.arange(len(self.labels))

    @cached_property
    def _is_first_in_group(self) -> Tensor:
        return self._group_ids == torch.arange(len(self.labels))

    @cached_property
    def _group_counts(self) -> Tensor:
        """Each class's example count, with a group of near-duplicates counted once."""
        return self.class_indices[self._is_first_in_group].bincount()

    @cached_property
    def _shot_indices(self) -> Tensor:
        """Each example's index within its class."""
        order = self.class_indices.argsort(stable=True)
        class_starts = self.class_sizes.cumsum(0) - self.class_sizes
        shot_indices = torch.empty_like(self.class_indices)
        shot_indices[order] = torch.arange(len(order)) - class_starts[self.class_indices[order]]
        return shot_indices

    @cached_property
    def _padded_support(self) -> tuple[Tensor, Tensor]:
        """The support [way, shot, ...] and its mask [way, shot]."""
        shot = int(self.class_sizes.max())
        support = self.embeddings.new_zeros(len(self.classes), shot, *self.embeddings.shape[1:])
        support[self.class_indices, self._shot_indices] = self.embeddings
        mask = torch.arange(shot) < self.class_sizes[:, None]
        return support, mask.to(support.device)


def _sum_by_index(embeddings: Tensor, indices: Tensor, count: int) -> Tensor:
    """Return `count` sums of the flattened `embeddings`, each of which is added to the row at its entry of `indices`.

    The sums are float64, since they are subtracted, and on the CPU, since a GPU accumulates in no fixed order.
    """
    sums = torch.zeros(count, embeddings[0].numel(), dtype=torch.float64)
    for chunk, chunk_indices in zip(embeddings.split(SUM_CHUNK_SIZE), indices.split(SUM_CHUNK_SIZE), strict=True):
        sums.index_add_(0, chunk_indices, chunk.flatten(1).cpu().double())
    return sums


def compute_pixel_digest(pixels: np.ndarray) -> str:
    """Return the entry of `SupportSet.digests` for an image of `pixels`."""
    return hashlib.sha256(pixels.tobytes()).hexdigest()[:24]


def list_labels(labels: Any, image_count: int) -> list[Label]:
    """Return `labels` as Python strings or numbers, from any array or tensor. A scalar repeats `image_count` times."""

    def to_python(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else value

    labels = to_python(labels)
    values = [labels] * image_count if isinstance(labels, str | int | float) else list(map(to_python, labels))
    if invalid := [value for value in values if isinstance(value, list) or value != value]:
        raise FewshardError(f"Each of `labels` must be one string or number, and one is {invalid[0]}.")
    return [value if type(value) in (int, float, bool) else str(value) for value in values]


def remove_exact_duplicates(support_set: SupportSet) -> SupportSet:
    """Return `support_set` with each image once, since a duplicate would leak the label of a held-out example."""
    labels = support_set.labels
    names = support_set.names
    index_by_digest: dict[str, int] = {}
    duplicate_names = []
    for index, digest in enumerate(support_set.digests):
        first = index_by_digest.setdefault(digest, index)
        if labels[first] != labels[index]:
            raise FewshardError(
                f"One image is in two classes: {names[first]} ({labels[first]}) and {names[index]} ({labels[index]}). "
                "Remove one."
            )
        if first != index:
            duplicate_names.append(names[index])
    if not duplicate_names:
        return support_set
    logger.info(f"Duplicate examples count once: {format_truncated_list(duplicate_names)}.")
    unique_indices = list(index_by_digest.values())
    return SupportSet(
        support_set.embeddings[unique_indices],
        labels=[labels[index] for index in unique_indices],
        names=[names[index] for index in unique_indices],
        digests=list(index_by_digest),
        descriptors=[support_set.descriptors[index] for index in unique_indices],
    )
