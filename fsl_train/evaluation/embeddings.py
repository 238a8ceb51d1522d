"""The one embedding loop, its disk cache for a frozen backbone, and the buffer that holds its output."""

import hashlib
import math
import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from episodes.loaders.base import Loader
from fsl_train.models.model import FewShotModel
from fsl_train.runtime.device import DeviceConfig
from pipeline.utils.checksums import compute_file_digest, compute_json_digest
from pipeline.utils.console import logger
from pipeline.utils.filesystem import (
    get_cache_directory,
    lock_path,
    open_atomically,
    require_disk_space,
    write_text_atomically,
)

CACHE_FORMAT_VERSION = 1  # increment it when the content of the cache files changes
MAX_IN_MEMORY_BYTES = 3 * 2**29
MAX_GPU_MEMORY_FRACTION = 0.5  # of its free memory


def embed_batches(
    model: FewShotModel, batches: Iterable[Tensor], device_config: DeviceConfig, features_only: bool = False
) -> Iterator[Tensor]:
    """Yield the embeddings that `model` gives each of `batches` [n, C, H, W], at the precision of `device_config`.

    With `features_only`, yield the backbone's output, without the head's work. The caller sets the gradient mode:
    `torch.no_grad` selects fused kernels, which round differently.
    """
    embed = model.compute_features if features_only else model.embed_images
    for images in batches:
        with device_config.autocast():
            embeddings = embed(images)
        yield embeddings


def should_cache_features(model: FewShotModel, loader: Loader, image_count: int) -> bool:
    """Return whether to cache the features of `model` for a job that reads `image_count` images from `loader`.

    The cache holds all of the loader's images, so a job that reads few of them is faster without it.
    """
    return model.is_backbone_frozen and not loader.is_sequential and 2 * image_count >= len(loader.rows)


@torch.no_grad()
def load_cached_features(
    model: FewShotModel, loader: Loader, device_config: DeviceConfig, advance: Callable[[int], None] = lambda _: None
) -> Callable[[np.ndarray], Tensor]:
    """Return the function from an array of rows of `loader` to the features that `model` gives them, [..., C, H, W].

    A missing or corrupt cache file is computed on `device_config` first. `advance` receives counts of images.
    """
    cached_rows = loader.rows
    path = get_cache_directory() / "features" / _compute_cache_key(model, loader, device_config)
    checksum_path = path.with_suffix(".sha256")
    with lock_path(path, wait=True):
        is_cached = path.exists() and checksum_path.exists()
        if is_cached and checksum_path.read_bytes() == compute_file_digest(path).encode():
            logger.info(f"Using the cached features in {path}")
            advance(len(cached_rows))
        else:
            _write_features(path, model, loader, device_config, advance)
            write_text_atomically(checksum_path, compute_file_digest(path))
    features = np.memmap(path, np.float32, "r", shape=(len(cached_rows), *model.feature_shape))

    def get_features(rows: np.ndarray) -> Tensor:
        return torch.from_numpy(np.asarray(features[cached_rows.searchsorted(rows)])).to(device_config.device)

    return get_features


def allocate_embedding_buffer(count: int, like: Tensor) -> Tensor:
    """Return an uninitialised tensor of `count` rows like those of `like`.

    If it is too large for the device of `like`, it is a memory-mapped file on the CPU.
    """
    shape = (count, *like.shape[1:])
    byte_count = count * like[0].nbytes
    max_bytes: float = MAX_IN_MEMORY_BYTES
    if like.is_cuda:
        max_bytes = MAX_GPU_MEMORY_FRACTION * torch.cuda.mem_get_info(like.device)[0]
    if byte_count <= max_bytes:
        return like.new_empty(shape)
    directory = get_cache_directory()  # the system's temporary directory is often in memory
    directory.mkdir(parents=True, exist_ok=True)
    require_disk_space(byte_count, directory)
    with tempfile.TemporaryFile(dir=directory) as file:  # it has no name, so even SIGKILL leaves no file
        file.truncate(byte_count)
        return torch.frombuffer(mmap.mmap(file.fileno(), byte_count), dtype=like.dtype).view(shape)


def _compute_cache_key(model: FewShotModel, loader: Loader, device_config: DeviceConfig) -> str:
    """Return a digest of everything that determines the features."""
    weights_digest = hashlib.sha256()
    for tensor in model.backbone.state_dict().values():
        weights_digest.update(tensor.cpu().numpy().tobytes())
    inputs = [
        CACHE_FORMAT_VERSION,
        model.backbone_description,
        weights_digest.hexdigest(),
        model.feature_shape,
        device_config.device.type,
        device_config.precision,
        loader.description,
        loader.preprocessing.to_dict(),
        loader.splits,
        loader.store.fingerprint,
        [image_class.digest for image_class in loader.store.classes],
    ]
    return compute_json_digest(inputs)[:32]


def _write_features(
    path: Path, model: FewShotModel, loader: Loader, device_config: DeviceConfig, advance: Callable[[int], None]
) -> None:
    """Write the features of every row of `loader` to `path`, as raw float32."""
    require_disk_space(torch.float32.itemsize * len(loader.rows) * math.prod(model.feature_shape), path.parent)
    batch_size = device_config.get_embedding_batch_size(loader.preprocessing)
    with open_atomically(path) as file, closing(loader.images(loader.rows, batch_size)) as batches:
        for features in embed_batches(model, batches, device_config, features_only=True):
            file.write(features.float().cpu().numpy().tobytes())
            advance(len(features))
