"""Tests of the DALI loader, against the other two loaders."""

import numpy as np
import pytest

from tests.helpers.loaders import (
    AUGMENTS,
    CUDA,
    NO_AUGMENT,
    SOURCE_CROP,
    assert_pixels_close,
    convert_to_pixel_values,
    create_loader,
    load_pixel_values,
    needs_dali,
)
from tests.helpers.stores import GREY, RGB, make_store

pytestmark = needs_dali

# Tolerances, in pixel values from 0 to 255: for each of AUGMENTS if no image is resized, and for all of them otherwise.
PRESIZED_MAX_ERRORS = {
    "none": 0.001,
    "pad": 0.001,
    "mirror": 0.001,
    "affine": 0.1,
    "resized": 1.1,
    "jitter": 3,
    "full": 5,
}
RESIZED_MAX_ERROR = 16


@pytest.mark.parametrize("augment_name", AUGMENTS)
def test_dali_matches_zarr(presized_store, store, grey_store, augment_name):
    augment = AUGMENTS[augment_name]
    for tested_store, max_error in [
        (presized_store, PRESIZED_MAX_ERRORS[augment_name]),
        (store, RESIZED_MAX_ERROR),
        (grey_store, RESIZED_MAX_ERROR),
    ]:
        actual = load_pixel_values("dali", tested_store, augment)
        assert_pixels_close(actual, load_pixel_values("zarr", tested_store, augment), max_error)


@pytest.mark.parametrize("resample", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("preprocessing", [RGB, GREY], ids=["rgb", "grey"])
@pytest.mark.parametrize(
    ("fit", "augment"),
    [("squash", NO_AUGMENT), ("crop", NO_AUGMENT), ("squash", SOURCE_CROP)],
    ids=["squash", "crop", "source"],
)
def test_dali_resize_matches_pillow(store, resample, preprocessing, fit, augment):
    preprocessing = preprocessing.replace(resample=resample, size=20, fit=fit)
    actual = load_pixel_values("dali", store, augment, preprocessing)
    assert_pixels_close(actual, load_pixel_values("webdataset", store, augment, preprocessing), RESIZED_MAX_ERROR)


def test_dali_nearest_resize_matches_zarr_except_for_ties(tmp_path):
    store = make_store(tmp_path / "store", preprocessing=RGB.replace(resample="nearest"))
    rows = np.array(store.get_rows("train"))
    [dali_images] = create_loader("dali", store).images(rows, len(rows))
    [zarr_images] = create_loader("zarr", store).images(rows, len(rows))
    # [rows, axis, size]: whether an output pixel's centre is exactly between two source pixels.
    is_tie = (2 * np.arange(RGB.size) + 1) * store.source_sizes[rows, :, None] % (2 * RGB.size) == 0
    is_unambiguous = ~(is_tie[:, 0, None, :] | is_tie[:, 1, :, None])
    assert is_unambiguous.mean() > 0.8
    actual = convert_to_pixel_values(dali_images, RGB)
    expected = convert_to_pixel_values(zarr_images, RGB)
    assert_pixels_close(actual[is_unambiguous], expected[is_unambiguous], max_error=0.001)


@pytest.mark.gpu
def test_dali_source_crops_on_cuda_match_webdataset(store):
    actual = load_pixel_values("dali", store, SOURCE_CROP, device=CUDA)
    assert_pixels_close(actual, load_pixel_values("webdataset", store, SOURCE_CROP), max_error=24, mean_error=1.5)
