"""Lanczos iteration, on matrices with known eigenvalues."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fsl_train.experiments.lanczos import compute_largest_eigenvalues


def build_symmetric_matrix(eigenvalues, seed):
    """Return an fp64 matrix with `eigenvalues`, and the random eigenvectors of `seed`."""
    generator = torch.Generator().manual_seed(seed)
    size = len(eigenvalues)
    rotation = torch.linalg.qr(torch.randn(size, size, generator=generator, dtype=torch.float64))[0]
    return rotation * torch.tensor(eigenvalues, dtype=torch.float64) @ rotation.T


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.integers(-100, 100), min_size=1, max_size=50, unique=True), st.integers(1, 10), st.integers(0, 99))
def test_lanczos_returns_largest_signed_eigenvalues(eigenvalues, top, seed):
    matrix = build_symmetric_matrix(eigenvalues, seed)
    actual = compute_largest_eigenvalues(matrix.mv, matrix[0], top, 1e-8, 100, seed + 1)
    assert actual.values == pytest.approx(sorted(eigenvalues, reverse=True)[:top], abs=1e-4)
    assert all(actual.converged)


@pytest.mark.parametrize("eigenvalues", [[5, 2] + [0] * 20, [0] * 8])
def test_lanczos_restarts_on_low_rank_matrix(eigenvalues):
    matrix = build_symmetric_matrix(eigenvalues, 0)
    actual = compute_largest_eigenvalues(matrix.mv, matrix[0], 5, 1e-4, 50, 1)
    assert actual.values == pytest.approx(eigenvalues[:5], abs=1e-9)


def test_lanczos_flags_unconverged_eigenvalues():
    matrix = build_symmetric_matrix([1000, *range(200)], 0)
    actual = compute_largest_eigenvalues(matrix.mv, matrix[0], 3, 1e-4, 8, 1)
    assert actual.converged == [True, False, False]
    assert actual.product_count == 8
    assert actual.values[0] == pytest.approx(1000, rel=1e-4)
    assert actual.values[1] < 199
