"""Tests of the search for near-identical images."""

import io
import itertools

import numpy as np
import pytest
from PIL import Image

from pipeline.audit import near_duplicates
from pipeline.audit.near_duplicates import (
    SIGNATURE_LENGTH,
    are_near_identical,
    compute_signatures,
    find_near_duplicate_groups,
    is_copy,
)
from tests.helpers.layouts import encode_image, generate_photo


def test_is_copy_ignores_brightness_but_not_hue():
    pattern = np.asarray(generate_photo("pattern").convert("L"))[..., None]
    red = (pattern * np.array([1, 0.2, 0.2])).astype(np.uint8)
    green = (pattern * np.array([0.2, 1, 0.2])).astype(np.uint8)
    assert is_copy(red, red // 2)
    assert not is_copy(red, green)


def test_search_matches_exhaustive_comparison(monkeypatch):
    monkeypatch.setattr(near_duplicates, "SEARCH_BLOCK_SIZE", 16)
    originals = [generate_photo(str(index), (24, 24)) for index in range(40)]
    jpeg_files = [encode_image(image, "JPEG", quality=95, subsampling=0) for image in originals[::2]]
    pixels = np.stack(originals + [Image.open(io.BytesIO(data)) for data in jpeg_files])

    def is_match(first, second):
        return are_near_identical(pixels[first], pixels[second])

    expected = [list(pair) for pair in itertools.combinations(range(len(pixels)), 2) if is_match(*pair)]
    assert len(expected) == 20
    assert find_near_duplicate_groups(compute_signatures(pixels), is_match) == expected


@pytest.mark.parametrize("all_match", [True, False])
def test_comparison_count_is_linear_when_every_hash_collides(all_match):
    image_count = 300
    signatures = np.random.default_rng(0).normal(1, 0.1, (image_count, SIGNATURE_LENGTH)).astype(np.float32)
    signatures /= np.linalg.norm(signatures, axis=1, keepdims=True)
    compared_pairs = []

    def is_match(first, second):
        compared_pairs.append((first, second))
        return all_match

    expected = [list(range(image_count))] if all_match else []
    assert find_near_duplicate_groups(signatures, is_match) == expected
    assert image_count / 2 < len(compared_pairs) <= 2 * image_count
