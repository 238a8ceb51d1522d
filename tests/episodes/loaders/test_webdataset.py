"""Tests of the webdataset loader, against the zarr loader and torchvision."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import InterpolationMode, resized_crop

from episodes.draws import sample_augmentation_parameters
from pipeline.store.readers import SampleReader
from tests.helpers.loaders import AUGMENTS, SOURCE_CROP, assert_pixels_close, create_sampler, load_pixel_values
from tests.helpers.stores import GREY, RGB, make_store

SOURCE_SIZE_RANGES = {"small": (18, 70), "presized": (24, 24), "large": (150, 400)}


def crop_sources_with_torchvision(store, augment):
    """Return the resized source crops of the first four episodes of `store`, as uint8 [N, H, W, C]."""
    preprocessing = store.preprocessing
    episodes = create_sampler(store).sample_episodes(0, 4)
    samples = SampleReader(store, ["train"]).read(episodes.rows.ravel())
    boxes = sample_augmentation_parameters(augment, episodes, store, preprocessing.size).source_boxes
    output_size = [preprocessing.size, preprocessing.size]
    interpolation = InterpolationMode(preprocessing.resample)
    crops = []
    for (_, encoded_image), (left, top, right, bottom) in zip(samples, boxes.tolist(), strict=True):
        image = Image.open(io.BytesIO(encoded_image)).convert("RGB" if preprocessing.channels == 3 else "L")
        crop = resized_crop(image, top, left, bottom - top, right - left, output_size, interpolation)
        crops.append(np.atleast_3d(crop))
    return torch.from_numpy(np.stack(crops))


@pytest.mark.parametrize("augment_name", AUGMENTS)
def test_webdataset_equals_zarr(store, grey_store, augment_name):
    augment = AUGMENTS[augment_name]
    for tested_store in (store, grey_store):
        actual = load_pixel_values("webdataset", tested_store, augment)
        assert torch.equal(actual, load_pixel_values("zarr", tested_store, augment))


@pytest.mark.parametrize("resample", ["nearest", "bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("preprocessing", [RGB, GREY], ids=["rgb", "grey"])
@pytest.mark.parametrize("source_size", SOURCE_SIZE_RANGES)
def test_source_crops_match_torchvision(tmp_path, resample, preprocessing, source_size):
    preprocessing = preprocessing.replace(resample=resample)
    store = make_store(tmp_path, {"train": [5] * 4}, preprocessing, size_range=SOURCE_SIZE_RANGES[source_size])
    augment = SOURCE_CROP.replace(min_area=0.3)
    actual = load_pixel_values("auto", store, augment).flatten(0, 1)
    expected = crop_sources_with_torchvision(store, augment)
    if resample == "nearest":
        assert_pixels_close(actual, expected, max_error=0.001, mean_error=0.001)
    elif source_size == "large":
        # A large crop is read from a reduced copy, which moves its box by up to a third of an output pixel.
        assert_pixels_close(actual, expected, max_error=22, mean_error=2.3)
    else:
        assert_pixels_close(actual, expected, max_error=2.001, mean_error=0.1)


def test_shards_serve_preprocessing_other_than_stored(store, grey_store):
    assert torch.equal(load_pixel_values("auto", store, preprocessing=GREY), load_pixel_values("zarr", grey_store))
