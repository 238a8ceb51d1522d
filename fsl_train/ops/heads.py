"""Fused CPU kernels for the heads that compare feature maps, in evaluation without gradients.

Each `should_fuse_*` function says whether the function after it supports the inputs and is worth loading Numba for.
The kernels compute in fp32, also for bf16 inputs. Their modules are imported lazily, because Numba is slow to import.
"""

import torch
from torch import Tensor

from fsl_train.ops.cpu.constants import VECTOR_WIDTH
from fsl_train.ops.reference_mode import is_reference_mode
from fsl_train.runtime.precision import disable_autocast

MIN_FUSED_MULTIPLICATIONS = 2**27  # so that a small input does not load Numba
MAX_FUSED_NEIGHBORS = 16  # the search's insertion sort is linear in k
RELATION_INPUT_SIZE = 18  # the rows and columns of a map that determine a relation module's 3x3 output

Convolution = tuple[Tensor, Tensor]  # a weight and a bias, with the norm folded in


def should_fuse_relation3d(proxies: Tensor, queries: Tensor, weight: Tensor) -> bool:
    """Return whether to run `compute_relation3d_distances` on `proxies` and `queries`, with the second `weight`."""
    return (
        _is_cpu_inference(proxies, queries, weight)
        and queries.shape[-1] % VECTOR_WIDTH == 0
        and queries.numel() * proxies.shape[1] * weight.numel() >= MIN_FUSED_MULTIPLICATIONS
    )


def compute_relation3d_distances(proxies: Tensor, queries: Tensor, first: Convolution, second: Convolution) -> Tensor:
    """Return the distances [E, n, way] between `proxies` [E, way, H, W, C] and `queries` [E, n, H, W, C].

    A distance is the mean of the pair's volume after the rectified 3-D convolutions `first` and `second`.
    """
    from fsl_train.ops.cpu import relation3d

    return relation3d.compute_distances(proxies, queries, *first, *second)


def should_fuse_relation(classes: Tensor, queries: Tensor, weight: Tensor) -> bool:
    """Return whether to run `convolve_relation_pairs` on the terms of `classes` and `queries`, with `weight`."""
    return (
        _is_cpu_inference(classes, queries, weight)
        and all(RELATION_INPUT_SIZE <= size < RELATION_INPUT_SIZE + 4 for size in queries.shape[2:4])
        and queries.shape[-1] % VECTOR_WIDTH == 0
        and queries.shape[:2].numel() * classes.shape[1] * 36 * weight.numel() >= MIN_FUSED_MULTIPLICATIONS
    )


def convolve_relation_pairs(class_terms: Tensor, query_terms: Tensor, second: Convolution) -> Tensor:
    """Return the maps [E, n, classes, 3, 3, C] for all sums of `class_terms` and `query_terms` [E, *, 16, 16, C].

    Each sum is pooled and rectified, convolved with `second` without padding, then pooled and rectified.
    """
    from fsl_train.ops.cpu import relation

    with disable_autocast(query_terms):
        return relation.convolve_pairs(class_terms, query_terms, *second)


def should_fuse_neighbor_search(class_descriptors: Tensor, query: Tensor, k: int) -> bool:
    """Return whether to run `sum_nearest_cosines` on `class_descriptors`, `query` and `k`."""
    if not (
        _is_cpu_inference(class_descriptors, query)
        and k <= MAX_FUSED_NEIGHBORS
        and query.shape[-1] % VECTOR_WIDTH == 0
        and query.numel() * class_descriptors.shape[:2].numel() >= MIN_FUSED_MULTIPLICATIONS
        and (class_descriptors.sum() + query.sum()).isfinite()  # int16 has no NaN
    ):
        return False
    from fsl_train.ops.cpu.vectors import has_avx2

    return has_avx2()


def sum_nearest_cosines(class_descriptors: Tensor, valid_mask: Tensor, query: Tensor, k: int) -> Tensor:
    """Return the sums [queries, way] of each query descriptor's `k` largest cosines with each class.

    `class_descriptors` [way, n, C] and `query` [queries, positions, C] are unit vectors.
    `valid_mask` [way, n] is false for padding.
    """
    from fsl_train.ops.cpu import neighbors

    return neighbors.sum_nearest_cosines(class_descriptors, valid_mask, query, k)


def _is_cpu_inference(*tensors: Tensor) -> bool:
    if is_reference_mode() or torch.is_grad_enabled():
        return False
    return all(tensor.is_cpu and tensor.dtype in (torch.float32, torch.bfloat16) for tensor in tensors)
