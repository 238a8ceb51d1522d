"""DN4's image-to-class similarity on a CPU with AVX2, without gradients."""

import torch
from torch import Tensor

from episodes.numba_runtime import launch_kernel
from fsl_train.ops.cpu import neighbor_kernels as kernels
from fsl_train.ops.cpu.constants import VECTOR_WIDTH

# The int16 value of 1. It leaves room for a unit vector rounded to bf16, and keeps a cosine within int32.
INT16_SCALE = 32_500


def sum_nearest_cosines(class_descriptors: Tensor, valid_mask: Tensor, query: Tensor, k: int) -> Tensor:
    """Return the fp32 sums [queries, way] of each query descriptor's `k` largest cosines with each class.

    `class_descriptors` [way, n, C] and `query` [queries, positions, C] are unit vectors.
    `valid_mask` [way, n] is false for padding.
    """
    queries = query.flatten(0, 1).float().contiguous()
    packed_queries = _pack_descriptors(queries, VECTOR_WIDTH)
    thread_count = torch.get_num_threads()
    sums = queries.new_zeros(len(class_descriptors), len(queries))
    for padded_descriptors, class_mask, class_sums in zip(class_descriptors, valid_mask, sums, strict=True):
        descriptors = padded_descriptors[class_mask].float()
        packed_groups = _pack_descriptors(descriptors, kernels.GROUP_ROWS)
        index_mask = 2 ** len(packed_groups).bit_length() - 1
        keys = packed_groups.new_empty(thread_count, min(k, len(packed_groups)), VECTOR_WIDTH)
        # The unused rows keep the threads on separate cache lines.
        largest = queries.new_empty(thread_count, 2 * VECTOR_WIDTH, min(k, len(descriptors)))
        operands = queries, packed_queries, descriptors, packed_groups
        launch_kernel(kernels.sum_nearest_cosines, *operands, index_mask, class_sums, keys, largest)
    return sums.unflatten(1, query.shape[:2]).sum(2).T


def _pack_descriptors(descriptors: Tensor, block_rows: int) -> Tensor:
    """Return `descriptors` [n, C] as int16 pairs [blocks, C / 2, `block_rows`], padded with copies of the last row."""
    pairs = (descriptors * INT16_SCALE).round_().short().view(torch.int32)
    padding = pairs[-1:].repeat(-len(pairs) % block_rows, 1)
    return torch.cat([pairs, padding]).unflatten(0, (-1, block_rows)).mT.contiguous()
