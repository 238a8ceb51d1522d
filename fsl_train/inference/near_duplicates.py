"""Groups a classifier's near-duplicate examples, so that leave-one-out holds out each group together."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.audit.near_duplicates import (
    compute_signatures,
    find_near_duplicate_groups,
    find_root,
    is_copy,
    make_thumbnail,
)

# A saved classifier holds no thumbnail, so its examples match on their signatures alone, and more strictly.
MIN_SIGNATURE_COSINE = 0.995


class ImageDescriptor(NamedTuple):
    """The data by which an image is compared with its possible near-duplicates."""

    signature: np.ndarray
    thumbnail: np.ndarray | None = None


def compute_descriptor(pixels: np.ndarray) -> ImageDescriptor:
    """Return the descriptor of the image `pixels` [H, W, C]."""
    return ImageDescriptor(compute_signatures(pixels[None])[0], make_thumbnail(pixels))


def stack_signatures(descriptors: Sequence[ImageDescriptor]) -> np.ndarray:
    """Return the signatures of `descriptors`, [n, signature length]."""
    return np.stack([descriptor.signature for descriptor in descriptors])


def is_near_duplicate(first: ImageDescriptor, second: ImageDescriptor) -> bool:
    """Return whether `first` and `second` describe near-duplicate images."""
    if first.thumbnail is None or second.thumbnail is None:
        return bool(first.signature @ second.signature >= MIN_SIGNATURE_COSINE)
    return is_copy(first.thumbnail, second.thumbnail)


def group_near_duplicates(
    descriptors: Sequence[ImageDescriptor], labels: Sequence[object], known_groups: Sequence[int]
) -> list[int]:
    """Return the index of the first example in each example's group, matching `descriptors` of equal `labels`.

    `known_groups` is an earlier result, for a prefix of the examples.
    """

    def is_match(first: int, second: int) -> bool:
        return labels[first] == labels[second] and is_near_duplicate(descriptors[first], descriptors[second])

    first_indices = [*known_groups, *range(len(known_groups), len(labels))]
    parents: dict[int, int] = {}
    for group in find_near_duplicate_groups(stack_signatures(descriptors), is_match):
        roots = {find_root(parents, first_indices[index]) for index in group}
        parents |= dict.fromkeys(roots - {min(roots)}, min(roots))
    return [find_root(parents, index) for index in first_indices]
