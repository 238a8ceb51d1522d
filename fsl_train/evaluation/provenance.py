"""Loads a checkpoint, finds its store, and checks that another store's preprocessing is compatible."""

from pathlib import Path

from episodes.episode_file import EpisodeFile
from fsl_train.checkpoint import Checkpoint
from fsl_train.models.backbones.timm import DEFAULT_PRETRAINED_BACKBONE, is_pretrained
from fsl_train.runs import find_checkpoint
from pipeline.locate import find_store_by_fingerprint, open_full_store
from pipeline.store import Store
from pipeline.utils.errors import FewshardError


def load_checkpoint_or_backbone(checkpoint: str | Path | None, backbone: str | None) -> tuple[Path | None, Checkpoint]:
    """Return the path and content of `checkpoint`, or None and a checkpoint of the pretrained `backbone`."""
    if (checkpoint is None) == (backbone is None):
        raise FewshardError("Give either --ckpt or --backbone timm/NAME.")
    if checkpoint is not None:
        path = find_checkpoint(checkpoint)
        return path, Checkpoint.load(path)
    if not is_pretrained(backbone):
        raise FewshardError(
            f"{backbone} has no pretrained weights. Give --ckpt, or a backbone such as {DEFAULT_PRETRAINED_BACKBONE}."
        )
    return None, Checkpoint.from_pretrained(str(backbone))


def find_checkpoint_store(checkpoint: Checkpoint) -> Store:
    """Return the store that `checkpoint` was trained on or, for a pretrained backbone, the only one under stores/."""
    if not checkpoint.store.fingerprint:
        return open_full_store()
    return find_store_by_fingerprint(checkpoint.store.fingerprint, "The checkpoint's store", checkpoint.store.path)


def find_episode_file_store(episode_file: EpisodeFile, checkpoint: Checkpoint | None = None) -> Store:
    """Return the store with the images of `episode_file`. If it is that of `checkpoint`, try its recorded path."""
    if episode_file.shards:
        return episode_file.shards
    fingerprint = episode_file.header.fingerprint
    recorded_path = checkpoint.store.path if checkpoint and checkpoint.store.fingerprint == fingerprint else None
    return find_store_by_fingerprint(fingerprint, f"The store of {episode_file.location}", recorded_path)


def check_preprocessing(checkpoint: Checkpoint, store: Store) -> None:
    """Raise if the shards of `store` were made in a way that the preprocessing of `checkpoint` cannot undo."""
    trained_range = checkpoint.recipe.images.intensity_range
    stored_range = store.preprocessing.intensity_range
    if trained_range and stored_range and trained_range != stored_range:
        raise FewshardError(
            f"The checkpoint was trained on the intensity range {trained_range}, and {store.path} has {stored_range}. "
            f"Prepare a store with --intensity-range {trained_range[0]} {trained_range[1]}."
        )
    trained_variant = checkpoint.store.variant
    source = store.manifest.source
    if trained_variant.get("dataset") == source.dataset and trained_variant["crop"] != source.crop:
        trained_crop = trained_variant["crop"]
        raise FewshardError(
            f"The checkpoint was trained with --crop {trained_crop}, and {store.path} has --crop {source.crop}. "
            f"Prepare a store with --crop {trained_crop}."
        )
