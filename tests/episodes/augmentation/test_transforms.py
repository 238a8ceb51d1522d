"""Tests of Augmenter, with and without its Numba kernels, against torchvision."""

import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as TF
from hypothesis import given, settings
from hypothesis import strategies as st

from episodes.augmentation import transforms
from episodes.augmentation.transforms import Augmenter
from episodes.draws import Augment, AugmentationParameters, sample_augmentation_parameters
from tests.helpers.sampling import sample_small_episodes
from tests.helpers.stores import GREY, RGB

IMAGE_SIZE = RGB.size
NON_CROP_SETTINGS = {"flip": True, "jitter": 0.4, "rotate": 30, "shift": 0.2, "zoom": 0.2, "shear": 15}


def sample_affine_arguments(augment, episodes):
    """Return each image's (angle, shear, zoom, x shift, y shift), from the same random streams as its matrix."""
    limits = {
        "rotate": augment.rotate,
        "shear": augment.shear,
        "zoom": augment.zoom,
        "shift x": augment.shift * IMAGE_SIZE,
        "shift y": augment.shift * IMAGE_SIZE,
    }
    columns = [(2 * episodes.sample_uniform(purpose) - 1) * limit for purpose, limit in limits.items()]
    return np.stack(columns, axis=1).tolist()


def augment_with_torchvision(pixels, augment, episodes, parameters, preprocessing):
    """Return the expected output of Augmenter for `pixels` and `parameters`, computed one image at a time."""
    fill = torch.tensor(preprocessing.mean).mul(255).round()[:, None, None] / 255
    affine_arguments = sample_affine_arguments(augment, episodes)
    images = []
    for index, image in enumerate(pixels.permute(0, 3, 1, 2) / 255):
        if augment.crop == "pad":
            left, top = (parameters.offsets[index] + augment.pad).tolist()
            image = TF.crop(TF.pad(image, augment.pad, fill.flatten().tolist()), top, left, IMAGE_SIZE, IMAGE_SIZE)
        if augment.crop == "resized":
            left, top, right, bottom = parameters.boxes[index].tolist()
            image = TF.resized_crop(image, top, left, bottom - top, right - left, [IMAGE_SIZE, IMAGE_SIZE])
        if augment.flip and parameters.flips[index]:
            image = TF.horizontal_flip(image)
        if augment.has_affine:
            # With a fill argument, torchvision blends the image's border twice, so the fill is subtracted instead.
            angle, shear, zoom, *shift = affine_arguments[index]
            image = TF.affine(image - fill, angle, shift, 1 + zoom, [shear, 0], TF.InterpolationMode.BILINEAR) + fill
        if augment.jitter:
            brightness, contrast, saturation = parameters.factors[index].tolist()
            image = TF.adjust_brightness(image, brightness)
            image = TF.adjust_contrast(image, contrast)
            image = TF.adjust_saturation(image, saturation)
        images.append(TF.normalize(image, preprocessing.mean, preprocessing.std))
    return torch.stack(images)


def assert_matches_torchvision(store, augment, preprocessing, seed=0, device="cpu"):
    """Assert that Augmenter applies `augment` as torchvision does, and does not modify its input."""
    episodes = sample_small_episodes(store, seed=seed)
    shape = (episodes.rows.size, IMAGE_SIZE, IMAGE_SIZE, preprocessing.channels)
    pixels = torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    input_pixels = pixels.to(device, copy=True)
    parameters = sample_augmentation_parameters(augment, episodes, store, IMAGE_SIZE)
    expected = augment_with_torchvision(pixels, augment, episodes, parameters, preprocessing)
    augmenter = Augmenter(preprocessing, torch.device(device))
    numba_modes = [False, True] if device == "cpu" else [False]  # a CPU also tests the operations that a GPU uses
    for use_numba in numba_modes:
        augmenter.use_numba = use_numba
        actual = augmenter(input_pixels, parameters)
        assert actual.is_contiguous(memory_format=torch.channels_last)
        assert torch.equal(input_pixels.cpu(), pixels)
        torch.testing.assert_close(actual.cpu(), expected, atol=5e-4, rtol=0)


@pytest.mark.parametrize("preprocessing", [RGB, GREY], ids=["rgb", "grey"])
@pytest.mark.parametrize(
    "fields",
    [{}, {"crop": "pad"}, {"crop": "resized"}, *({name: value} for name, value in NON_CROP_SETTINGS.items())],
    ids=str,
)
def test_single_operation_matches_torchvision(store, fields, preprocessing):
    assert_matches_torchvision(store, Augment(**fields), preprocessing)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    augment=st.builds(
        Augment,
        crop=st.sampled_from(["none", "pad", "resized"]),
        pad=st.integers(1, 30),
        min_area=st.floats(1e-4, 1),
        flip=st.booleans(),
        jitter=st.sampled_from([0, 0.4, 1]),
        rotate=st.sampled_from([0, 180]),
        shear=st.sampled_from([0, 40]),
    ),
    preprocessing=st.sampled_from([RGB, GREY]),
    seed=st.integers(0, 99),
)
def test_combined_operations_match_torchvision(store, augment, preprocessing, seed):
    assert_matches_torchvision(store, augment, preprocessing, seed)


def test_chunked_batch_matches_torchvision(store, monkeypatch):
    chunk_values = 5 * IMAGE_SIZE * IMAGE_SIZE * 3  # 5 of the 12 images
    monkeypatch.setattr(transforms, "CHUNK_VALUES_PER_THREAD", chunk_values // torch.get_num_threads() + 1)
    assert_matches_torchvision(store, Augment(crop="resized", **NON_CROP_SETTINGS), RGB)


@pytest.mark.gpu
@pytest.mark.parametrize("crop", ["pad", "resized"])
def test_cuda_matches_torchvision(store, crop):
    assert_matches_torchvision(store, Augment(crop=crop, **NON_CROP_SETTINGS), RGB, device="cuda")


@pytest.mark.parametrize("crop", ["pad", "resized"])
def test_augmenter_never_reads_from_device(store, crop):
    augment = Augment(crop=crop, **NON_CROP_SETTINGS)
    parameters = sample_augmentation_parameters(augment, sample_small_episodes(store), store, IMAGE_SIZE)
    pixels = torch.empty(12, IMAGE_SIZE, IMAGE_SIZE, 3, dtype=torch.uint8, device="meta")  # reading it raises an error
    images = Augmenter(RGB, torch.device("meta"))(pixels, parameters)
    assert images.shape == (12, 3, IMAGE_SIZE, IMAGE_SIZE)
    assert images.device.type == "meta"


def test_all_false_flips_leave_images_unchanged():
    pixels = torch.randint(256, (2, IMAGE_SIZE, IMAGE_SIZE, 3), dtype=torch.uint8)
    augmenter = Augmenter(RGB, torch.device("cpu"))
    actual = augmenter(pixels, AugmentationParameters(flips=np.zeros(2, bool)))
    assert torch.equal(actual, augmenter(pixels, AugmentationParameters()))
