"""Three loaders that fetch and augment the same batches. Selecting one imports neither torch nor DALI."""

from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from episodes.draws import Augment
from pipeline.images.preprocessing import Preprocessing
from pipeline.store import Store
from pipeline.utils.errors import FewshardError, get_choice

if TYPE_CHECKING:
    import torch

    from episodes.loaders.base import Loader

LOADER_CLASS_NAMES = {"zarr": "ZarrLoader", "webdataset": "WebDatasetLoader", "dali": "DaliLoader"}  # by module name


def select_loader(
    name: str, store: Store, preprocessing: Preprocessing, augment: Augment, device: torch.device | str
) -> str:
    """Resolve the loader `name`, which may be "auto", to one that can serve `store` with `preprocessing` and `augment`.

    Raise an error if the requested loader cannot. Every loader supports every `device`.
    """
    get_choice(dict.fromkeys(["auto", *LOADER_CLASS_NAMES]), name, "loader")
    incompatibility = _describe_zarr_incompatibility(store, preprocessing, augment)
    if name == "auto":
        return "webdataset" if incompatibility else "zarr"
    if name == "zarr" and incompatibility:
        raise FewshardError(
            f"The zarr loader cannot serve this run: {incompatibility}. Use --loader auto, webdataset or dali."
        )
    if name == "dali" and not is_dali_installed():
        raise FewshardError(
            'The dali loader needs NVIDIA DALI, which runs on Linux. Install it with `pip install ".[dali]"` in a '
            "checkout of fewshard, or use --loader auto."
        )
    return name


def open_loader(
    name: str,
    store: Store,
    splits: Sequence[str],
    preprocessing: Preprocessing,
    augment: Augment,
    device: torch.device,
    cache_on_device: bool = True,
) -> Loader:
    """Open the loader `name` for `splits` of `store`, and verify the files that it reads.

    It applies `preprocessing` and `augment`, and yields tensors on `device`. With `cache_on_device`, it may keep the
    pixels in GPU memory.
    """
    name = select_loader(name, store, preprocessing, augment, device)
    loader_class = getattr(import_module(f"{__name__}.{name}"), LOADER_CLASS_NAMES[name])
    return loader_class(store, splits, preprocessing, augment, device, cache_on_device)


def is_dali_installed() -> bool:
    """Return whether NVIDIA DALI is installed, without importing it."""
    return bool(find_spec("nvidia") and find_spec("nvidia.dali"))


def _describe_zarr_incompatibility(store: Store, preprocessing: Preprocessing, augment: Augment) -> str | None:
    """Return why the zarr loader cannot serve `store` with `preprocessing` and `augment`, or None if it can."""
    if store.is_episode_shards:
        return "episode shards hold no pixel array"
    if augment.crop_from == "source":
        return "it crops from the source images, which only the shards hold"
    if not preprocessing.has_same_pixels(store.preprocessing):
        return f"it needs {preprocessing.describe()}, and the array holds {store.preprocessing.describe()}"
    return None
