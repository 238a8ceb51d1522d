"""Rejects testing or validating a checkpoint on classes that it, or an ancestor, was trained on."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from fsl_train.checkpoint import Checkpoint, get_class_identifiers, get_split_identifiers
from fsl_train.evaluation.provenance import find_checkpoint_store
from pipeline.store import Store
from pipeline.store.manifest import SPLITS
from pipeline.store.readers import read_image_digests
from pipeline.utils.errors import FewshardError, format_truncated_list

# A few shared images do not make two classes the same: a val class of miniImageNet shares 1% with its train classes.
MAX_SHARED_FRACTION = 0.05


def get_trained_images(checkpoint: Checkpoint) -> np.ndarray:
    """Return the digests of the images that `checkpoint` was trained on. Version 1 needs its store for that."""
    if checkpoint.trained_images is not None:
        return checkpoint.trained_images.numpy()
    digests = [np.empty(0, np.int64)]
    if checkpoint.trained_on:
        with suppress(FewshardError):
            store = find_checkpoint_store(checkpoint)
            trained_splits = [
                split for split in SPLITS if get_split_identifiers(store, [split]) <= set(checkpoint.trained_on)
            ]
            digests += [read_image_digests(store, split) for split in trained_splits]
    return np.concatenate(digests)


def check_unseen_split(checkpoint: Checkpoint, store: Store, split: str, allow_shared_names: bool) -> list[str]:
    """Raise if `checkpoint` was trained on a class of `split` in `store`. Return notes on any smaller overlap.

    With `allow_shared_names`, a class that shares only its name with a training class gives a note.
    """
    trained_identifiers = set(checkpoint.trained_on)
    identifiers = {store.classes[label].name: get_class_identifiers(store, label) for label in store.get_labels(split)}
    name_matches = [name for name, (name_id, _) in identifiers.items() if name_id in trained_identifiers]
    image_matches = [name for name, (_, images_id) in identifiers.items() if images_id in trained_identifiers]
    notes: list[str] = []
    if store.fingerprint != checkpoint.store.fingerprint or checkpoint.init:  # a store's own splits share no class
        shared_classes, notes = _find_shared_classes(checkpoint, _read_class_digests(store, split))
        image_matches += shared_classes
    description = f"{len(identifiers):,} {split} classes of {store.path}"
    _reject_shared_classes(sorted(set(image_matches)), description)
    if name_matches and not allow_shared_names:
        raise FewshardError(
            f"The checkpoint was trained on {len(name_matches):,} of the {description}, matched by their names: "
            f"{format_truncated_list(name_matches)}. "
            "If these are other classes of the same names, add --allow-shared-names."
        )
    return notes + _describe_shared_names(name_matches)


def check_unseen_images(checkpoint: Checkpoint, digests_by_class: Mapping[str, list[int]], source: str) -> list[str]:
    """Raise if `checkpoint` was trained on a class of `digests_by_class`, the images of `source`. Return any notes.

    These images are in no store and the user has named their classes, so a shared name only gives a note.
    """
    shared_classes, notes = _find_shared_classes(checkpoint, digests_by_class)
    _reject_shared_classes(shared_classes, f"{len(digests_by_class):,} classes of {source}")
    trained_identifiers = set(checkpoint.trained_on)
    name_matches = [name for name in digests_by_class if f"name:{name.casefold()}" in trained_identifiers]
    return notes + _describe_shared_names(name_matches)


def _read_class_digests(store: Store, split: str) -> dict[str, list[int]]:
    labels = store.get_labels(split)
    class_digests = np.split(read_image_digests(store, split), store.class_sizes[labels].cumsum()[:-1])
    # For a split with no class, `np.split` still returns one array.
    return {store.classes[label].name: digests.tolist() for label, digests in zip(labels, class_digests, strict=False)}


def _find_shared_classes(
    checkpoint: Checkpoint, digests_by_class: Mapping[str, list[int]]
) -> tuple[list[str], list[str]]:
    """Return the classes with too many images that `checkpoint` was trained on, and a note if any image is shared."""
    trained_digests = set(get_trained_images(checkpoint).tolist())
    shared_classes = []
    total_count = 0
    for name, digests in digests_by_class.items():
        shared_count = sum(map(trained_digests.__contains__, digests))
        total_count += shared_count
        tolerated_count = 1 if len(digests) > 1 else 0  # one shared image is tolerated, unless it is the entire class
        if shared_count > max(tolerated_count, MAX_SHARED_FRACTION * len(digests)):
            shared_classes.append(name)
    notes = [f"The checkpoint was trained on {total_count:,} of these images."] if total_count else []
    return shared_classes, notes


def _reject_shared_classes(names: list[str], description: str) -> None:
    if names:
        raise FewshardError(
            f"The checkpoint was trained on {len(names):,} of the {description}, matched by their images: "
            f"{format_truncated_list(names)}. Use classes that it was not trained on."
        )


def _describe_shared_names(names: list[str]) -> list[str]:
    if not names:
        return []
    return [
        f"The model was trained on classes of these names, so this may be too high: {format_truncated_list(names)}."
    ]
