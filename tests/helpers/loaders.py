"""Markers, augmentation settings and comparisons for tests of the data loaders."""

import pytest
import torch

from episodes.draws import Augment
from episodes.loaders import is_dali_installed, open_loader
from episodes.sampler import EpisodeSampler, Shape

needs_dali = pytest.mark.skipif(not is_dali_installed(), reason="DALI is not installed")

TAR_LOADERS = ["webdataset", pytest.param("dali", marks=needs_dali)]

parametrize_loaders = pytest.mark.parametrize("name", ["zarr", *TAR_LOADERS])

CPU = torch.device("cpu")
CUDA = torch.device("cuda")
EPISODE_SHAPE = Shape(way=4, shot=2, query=3)

AFFINE_SETTINGS = {"rotate": 20, "shift": 0.1, "zoom": 0.2, "shear": 10}
NO_AUGMENT = Augment()
SOURCE_CROP = Augment(crop="resized", crop_from="source")
FULL_AUGMENT = Augment(crop="resized", flip=True, jitter=0.4, **AFFINE_SETTINGS)
AUGMENTS = {
    "none": NO_AUGMENT,
    "pad": Augment(crop="pad", pad=5, flip=True),
    "mirror": Augment(mirror_classes=True),
    "affine": Augment(**AFFINE_SETTINGS),
    "resized": Augment(crop="resized"),
    "jitter": Augment(jitter=0.4),
    "full": FULL_AUGMENT,
}


def create_loader(name, store, augment=NO_AUGMENT, preprocessing=None, device=CPU, splits=("train",)):
    """Open the loader `name` on `store`, by default with the store's own preprocessing."""
    return open_loader(name, store, splits, preprocessing or store.preprocessing, augment, device)


def create_sampler(store, splits=("train",)):
    """Return a sampler of `EPISODE_SHAPE` episodes from `splits` of `store`."""
    return EpisodeSampler(store, splits, EPISODE_SHAPE, seed=0)


def convert_to_pixel_values(images, preprocessing):
    """Convert normalised `images` [..., C, H, W] to unrounded pixel values from 0 to 255, as [..., H, W, C]."""
    return 255 * (images.cpu().movedim(-3, -1) * torch.tensor(preprocessing.std) + torch.tensor(preprocessing.mean))


def load_pixel_values(name, store, augment=NO_AUGMENT, preprocessing=None, device=CPU):
    """Return the first four episodes of `store` from the loader `name`, as pixel values [4, n, H, W, C]."""
    loader = create_loader(name, store, augment, preprocessing, device)
    batches = loader.batches(create_sampler(store), first=0, steps=2, per_step=2)
    return convert_to_pixel_values(torch.cat([batch.images for batch in batches]), loader.preprocessing)


def assert_pixels_close(actual, expected, max_error, mean_error=0.6):
    """Assert that the absolute differences of `actual` and `expected` are within `max_error` and `mean_error`."""
    errors = (actual - expected).abs()
    assert errors.max() <= max_error, f"The maximum error is {errors.max()}, above {max_error}."
    assert errors.mean() <= mean_error, f"The mean error is {errors.mean()}, above {mean_error}."
