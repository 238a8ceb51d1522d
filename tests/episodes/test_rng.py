"""Tests of the random number primitives."""

import itertools

import numpy as np

from episodes.rng import sample_without_replacement
from tests.helpers.sampling import compute_reference_splitmix64


def test_reference_generator_matches_splitmix64_test_vector():
    outputs = [compute_reference_splitmix64(1234567, position) for position in range(2)]
    assert outputs == [6457827717110365317, 3203168211198807973]


def test_sample_without_replacement_maps_lehmer_codes_to_permutations():
    codes = np.array(list(itertools.product(range(5), range(4), range(3))), np.uint64).T
    samples = sample_without_replacement(codes, 5).T
    assert list(map(tuple, samples)) == list(itertools.permutations(range(5), 3))
