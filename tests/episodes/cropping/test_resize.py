"""Tests of the crop kernels against Pillow. Without a GPU, the Triton kernel runs in Triton's interpreter."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from episodes.cropping.pyramid import PyramidLayout, pack_crop, pack_pyramid, select_levels
from episodes.cropping.resize import resize_on_cpu, resize_with_triton
from pipeline.images.codec import to_pil_image
from tests.helpers.stores import GREY, RGB

FILTERS = ["nearest", "bilinear", "bicubic", "lanczos"]


def generate_crops(seed, preprocessing, max_size=300, count=3):
    """Return images of noise, a box in each, their packed pyramids, and the boxes' regions in those."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, max_size, (count, 2), endpoint=True)
    channels = preprocessing.channels
    images = [to_pil_image(rng.integers(0, 256, (height, width, channels), np.uint8)) for width, height in sizes]
    box_sizes = rng.integers(1, sizes, endpoint=True)
    box_sizes[0] = sizes[0]  # touches every edge
    corners = rng.integers(0, sizes - box_sizes, endpoint=True)
    boxes = np.hstack([corners, corners + box_sizes])
    layout = PyramidLayout(sizes, channels)
    pixels = np.frombuffer(b"".join(map(pack_pyramid, images)), np.uint8)
    assert len(pixels) == layout.byte_count
    return images, boxes, pixels, layout.locate_crops(np.arange(count), boxes, preprocessing)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.integers(0, 10**6), st.sampled_from(FILTERS), st.sampled_from([RGB, GREY]), st.sampled_from([5, 24, 33]))
def test_cpu_kernel_matches_pillow_on_the_selected_level(seed, resample, base, size):
    preprocessing = base.replace(resample=resample, size=size, resize=size)
    images, boxes, pixels, regions = generate_crops(seed, preprocessing)
    actual = resize_on_cpu(pixels, regions, preprocessing, parallel=True)
    for image, level, box, crop in zip(images, *select_levels(boxes, preprocessing), actual, strict=True):
        reduced = image
        for _ in range(level):
            reduced = reduced.reduce(2)
        expected = reduced.crop(box.tolist())
        assert pack_crop(image, int(level), box.tolist()) == expected.transpose(Image.Transpose.TRANSPOSE).tobytes()
        for shape in ((size, expected.height), (size, size)):  # Pillow would reverse its passes on a very tall image
            expected = expected.resize(shape, Image.Resampling[resample.upper()])
        errors = np.abs(crop - np.atleast_3d(expected).astype(int))
        assert errors.max() <= (0 if resample == "nearest" else 2)  # Pillow's weights have 8 more bits


def test_a_level_keeps_the_minimum_reduction():
    boxes = np.array([[0, 0, side, 1000] for side in (1, 71, 72, 143, 144)])
    assert select_levels(boxes, RGB)[0].tolist() == [0, 0, 1, 1, 2]
    assert not select_levels(boxes, RGB.replace(resample="nearest"))[0].any()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("resample", "base"), [("lanczos", RGB), ("bilinear", GREY), ("nearest", RGB)])
def test_triton_kernel_gives_the_bytes_of_the_cpu_kernel(device, resample, base):
    pytest.importorskip("triton")
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off")
    preprocessing = base.replace(resample=resample)
    _, _, pixels, regions = generate_crops(1, preprocessing, *((110, 3) if device == "cpu" else (700, 50)))
    actual = resize_with_triton(torch.tensor(pixels, device=device), regions, preprocessing)
    assert np.array_equal(actual.cpu(), resize_on_cpu(pixels, regions, preprocessing, parallel=True))
