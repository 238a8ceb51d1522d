"""Checkpoints: dictionaries of tensors and built-in types, which load with `weights_only=True`."""

import hashlib
import io
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from fsl_train.models.backbones import BACKBONES
from fsl_train.models.backbones.timm import get_native_arguments, get_pretrained_preprocessing, is_pretrained
from fsl_train.models.methods import METHODS
from fsl_train.models.model import FewShotModel
from fsl_train.recipes.schema import Recipe
from fsl_train.runs import find_checkpoint
from pipeline.sources.class_splits import NUMBERED_CLASS_PATTERN
from pipeline.store import Store
from pipeline.store.manifest import check_version
from pipeline.utils.checksums import append_checksum, has_checksum, is_checksum_valid
from pipeline.utils.config import BaseConfig
from pipeline.utils.errors import FewshardError
from pipeline.utils.filesystem import open_atomically

FORMAT_VERSION = 2  # it adds keys to version 1, and their defaults are what version 1 meant


class StoreReference(BaseConfig):
    """The store that a checkpoint was trained on."""

    path: str
    fingerprint: str
    variant: dict[str, Any]

    @classmethod
    def from_store(cls, store: Store) -> StoreReference:
        """Return the reference to `store`."""
        return cls(path=store.location, fingerprint=store.fingerprint, variant=store.get_variant())


class ParentCheckpoint(BaseConfig):
    """The checkpoint that `--init` named."""

    procedure: str  # a digest of how it was trained, apart from its seed
    seed: int
    weights: str  # a digest


class Checkpoint(BaseConfig):
    """The contents of best.pt or last.pt: a model's weights, its recipe and its provenance."""

    format_version: int = FORMAT_VERSION
    recipe: Recipe  # its `images` table is the preprocessing
    store: StoreReference
    trained_on: list[str]  # identifiers of the classes that it and its ancestors were trained on
    trained_images: Any = None  # the int64 digests of those classes' images
    seed: int
    init: str | None = None
    parent: ParentCheckpoint | None = None
    frozen: tuple[dict[str, Any], ...] = ()  # the headers of the episode files that it trained or validated on
    finished: bool | None = None  # whether its run reached its end
    step: int = 0
    plugins: tuple[str, ...] = ()  # files that defined its method or backbone; never imported from here
    versions: dict[str, str]
    weights: dict[str, Any]
    training: dict[str, Any] | None = None  # in last.pt: what --resume needs

    def to_fields(self) -> dict[str, Any]:
        """Return the dictionary that is saved, at the current format version."""
        records = {
            "recipe": self.recipe.to_dict(),
            "store": self.store.to_dict(),
            "parent": self.parent and self.parent.to_dict(),
        }
        return {**dict(self), **records, "format_version": FORMAT_VERSION}

    @classmethod
    def from_fields(cls, fields: dict[str, Any], path: Path) -> Checkpoint:
        """Return the checkpoint that `fields` hold. Errors name `path`, the file that they were read from."""
        check_version(path, fields.get("format_version"), FORMAT_VERSION)
        return cls.parse(fields, f"the checkpoint {path}")

    def save(self, path: Path) -> None:
        """Write the checkpoint to `path` atomically."""
        with open_atomically(path) as file:
            file.write(serialize_tensors(self.to_fields()))

    @classmethod
    def load(cls, path: Path) -> Checkpoint:
        """Read and validate the checkpoint at `path`."""
        return cls.from_fields(load_tensors(path, "checkpoint", "format_version"), path)

    @classmethod
    def from_pretrained(cls, backbone: str) -> Checkpoint:
        """Return a cosine ProtoNet on the frozen timm model `backbone`, which needs no training."""
        table = {
            "backbone": backbone,
            "freeze_backbone": True,
            "images": get_pretrained_preprocessing(backbone),
            "native_embedding": bool(get_native_arguments(backbone)),
            "options": {"metric": "cosine", "scale": "auto"},
            "stages": [{"name": "none", "steps": 1}],
        }
        recipe = Recipe.parse(table, backbone)
        with torch.random.fork_rng([]):
            model = FewShotModel.create_initialized(recipe)
        no_store = StoreReference(path="", fingerprint="", variant={})
        return cls(recipe=recipe, store=no_store, trained_on=[], seed=0, versions={}, weights=dict(model.state_dict()))

    def require_plugins(self) -> None:
        """Raise if the method or the backbone comes from a plugin that is not loaded."""
        method = self.recipe.method
        backbone = self.recipe.backbone
        is_registered = method in METHODS and (backbone in BACKBONES or is_pretrained(backbone))
        if self.plugins and not is_registered:
            raise FewshardError(
                f"The checkpoint's model, {method} on {backbone}, comes from {' and '.join(self.plugins)}. "
                "A checkpoint never runs code: if you trust that file, give it with --plugin."
            )

    def build_model(self) -> FewShotModel:
        """Return the model with these weights, on the CPU and in evaluation mode."""
        self.require_plugins()
        with torch.random.fork_rng([]):
            model = FewShotModel(self.recipe)
        try:
            model.load_state_dict(self.weights)
        except RuntimeError as error:
            raise FewshardError(
                f"The checkpoint's weights do not fit its {self.recipe.method} model: {error}"
            ) from None
        return model.eval()

    def adapt_to_store(self, store: Store) -> Checkpoint:
        """Return the checkpoint with the recipe that it is tested with on `store`."""
        return self if store.is_benchmark else self.model_copy(update={"recipe": self.recipe.adapt_to_own_images()})

    def adapt_to_own_images(self) -> Checkpoint:
        """Return the checkpoint with the recipe for a user's own files.

        A version 1 checkpoint, and one that was trained on such files, decode them as they did in training.
        """
        recipe = self.recipe.adapt_to_own_images()
        if recipe.images.color_profiles is None:
            converts_profiles = self.format_version > 1 and self.store.variant.get("dataset") != "folder"
            recipe = recipe.replace(images=recipe.images.replace(color_profiles=converts_profiles))
        return self.model_copy(update={"recipe": recipe})

    def compute_weights_digest(self) -> str:
        """Return a hexadecimal digest of the weights' bytes."""
        digest = hashlib.sha256()
        for value in self.weights.values():
            digest.update(value.contiguous().flatten().view(torch.uint8).numpy())
        return digest.hexdigest()[:24]


def load_model(checkpoint: str | Path) -> FewShotModel:
    """Return the model of `checkpoint`, a file or a run, in evaluation mode. `model(support, query)` gives logits."""
    return Checkpoint.load(find_checkpoint(checkpoint)).build_model()


def serialize_tensors(fields: dict[str, Any]) -> bytes:
    """Return `fields` in the format of `torch.save`, with a checksum of the file."""
    buffer = io.BytesIO()
    torch.save(fields, buffer)
    return append_checksum(buffer)


def load_tensors(path: Path, kind: str, required_key: str) -> dict[str, Any]:
    """Read the file of `serialize_tensors` at `path`. Without `required_key`, it is rejected as not of this `kind`."""
    data = path.read_bytes()
    try:
        _verify_checksums(data)
        fields = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        return {required_key: fields[required_key], **fields}
    except Exception as error:  # a corrupt file can raise nearly anything
        raise FewshardError(f"{path} is corrupt, or is not a fewshard {kind} ({type(error).__name__}).") from None


def get_split_identifiers(store: Store, splits: Iterable[str]) -> set[str]:
    """Return the identifiers of every class in the `splits` of `store`."""
    labels = (label for split in splits for label in store.get_labels(split))
    return {identifier for label in labels for identifier in get_class_identifiers(store, label)}


def get_class_identifiers(store: Store, label: int) -> tuple[str, str]:
    """Return the name and the image digest that identify the class `label` of `store` in other stores.

    A name that is only a number is prefixed with the dataset's name, since it means nothing outside that dataset.
    """
    image_class = store.classes[label]
    name = image_class.name.casefold()
    scope = f"{store.manifest.source.name}/" if NUMBERED_CLASS_PATTERN.fullmatch(name) else ""
    return f"name:{scope}{name}", f"images:{image_class.digest}"


def _verify_checksums(data: bytes) -> None:
    # torch.load checks nothing. A file that a user has saved again has no appended checksum, but still the zip's CRCs.
    is_valid = is_checksum_valid(data) if has_checksum(data) else not zipfile.ZipFile(io.BytesIO(data)).testzip()
    if not is_valid:
        raise ValueError("a checksum does not match")
