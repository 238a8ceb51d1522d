"""The largest eigenvalues of a symmetric matrix that is known only by its products with vectors."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.utils.errors import FewshardError


class Eigenvalues(NamedTuple):
    """The result of a Lanczos iteration."""

    values: list[float]  # largest first
    converged: list[bool]
    product_count: int


def compute_largest_eigenvalues(
    multiply: Callable[[Tensor], Tensor], like: Tensor, top: int, tolerance: float, max_products: int, seed: int
) -> Eigenvalues:
    """Return the `top` largest eigenvalues of the matrix that `multiply` applies to vectors such as `like`.

    Lanczos iteration starts from a random vector of `seed`, and stops at a relative error of `tolerance` or after
    `max_products` products.
    """
    generator = torch.Generator().manual_seed(seed)
    epsilon = torch.finfo(like.dtype).eps
    max_basis_size = min(max_products, len(like))
    basis = like.new_empty(max_basis_size, len(like))
    tridiagonal = torch.zeros(max_basis_size + 1, max_basis_size + 1, dtype=torch.float64)

    def sample_vector() -> Tensor:
        return torch.randn(len(like), generator=generator).to(like)

    vector = sample_vector()
    for count in range(1, max_basis_size + 1):
        basis[count - 1] = vector / vector.norm()
        vector = multiply(basis[count - 1])
        if not vector.isfinite().all():
            raise FewshardError("The Hessian is not finite, so it has no eigenvalues. Train the model again.")
        tridiagonal[count - 1, count - 1] = float(vector @ basis[count - 1])
        vector = _orthogonalize_vector(vector, basis[:count])
        off_diagonal = float(vector.norm())

        values, eigenvectors = (tensor.flip(-1) for tensor in torch.linalg.eigh(tridiagonal[:count, :count]))
        rounding_error = 10 * epsilon * float(values.abs().max())
        errors = _estimate_errors(values, off_diagonal * eigenvectors[-1].abs())
        converged = (errors <= tolerance * values.abs() + rounding_error)[:top]
        if count >= top and converged.all():
            break
        if off_diagonal > rounding_error:
            tridiagonal[count, count - 1] = off_diagonal  # eigh reads the lower triangle
        else:  # the basis spans an invariant subspace, so restart outside it
            vector = _orthogonalize_vector(sample_vector(), basis[:count])
    return Eigenvalues(values[:top].tolist(), converged.tolist(), count)


def _orthogonalize_vector(vector: Tensor, basis: Tensor) -> Tensor:
    for _ in range(2):  # one pass leaves enough rounding error to produce duplicate eigenvalues
        vector = vector - basis @ vector @ basis
    return vector


def _estimate_errors(values: Tensor, residuals: Tensor) -> Tensor:
    # A value is within its residual of an eigenvalue, and within residual^2 / gap once it is well separated.
    gaps = (values[:, None] - values).abs().fill_diagonal_(torch.inf).amin(1)
    return torch.where((gaps > residuals) & gaps.isfinite(), residuals**2 / gaps, residuals)
