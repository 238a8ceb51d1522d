"""The relation module's second block for all pairs, on a CPU without gradients."""

import numpy as np
import torch
from torch import Tensor

from episodes.numba_runtime import launch_kernel
from fsl_train.ops.cpu import relation_kernels as kernels
from fsl_train.ops.cpu.constants import GEMM_ROWS, VECTOR_WIDTH

PAIRS_PER_BLOCK = 4 * GEMM_ROWS
_WEIGHT_TRANSFORM_1D = kernels.build_evaluation_matrix(3) / kernels.TRANSFORM_SCALES
WEIGHT_TRANSFORM = np.kron(_WEIGHT_TRANSFORM_1D, _WEIGHT_TRANSFORM_1D).astype(np.float32)  # [64, 9]


def convolve_pairs(class_terms: Tensor, query_terms: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return the fp32 maps [E, n, classes, 3, 3, C] for all sums of `class_terms` and `query_terms` [E, *, 16, 16, C].

    Each sum is pooled and rectified, convolved with `weight` and `bias` without padding, then pooled and rectified.
    """
    channels = len(weight)
    taps = weight.reshape(-1, VECTOR_WIDTH, channels, 9).permute(3, 0, 2, 1).reshape(9, -1)
    weights = (torch.from_numpy(WEIGHT_TRANSFORM) @ taps).view(kernels.POINT_COUNT, -1, channels, VECTOR_WIDTH)
    thread_count = torch.get_num_threads()
    blocks = weight.new_zeros(thread_count, PAIRS_PER_BLOCK, 1 + kernels.POINT_COUNT, channels)
    tiles = weight.new_empty(thread_count, kernels.POINT_COUNT, channels)
    pair_shape = (*query_terms.shape[:2], class_terms.shape[1])
    output = weight.new_empty(*pair_shape, kernels.POOLED_SIZE, kernels.POOLED_SIZE, channels)
    for episode, episode_output in enumerate(output):
        terms = (maps[episode].float().contiguous() for maps in (class_terms, query_terms))
        launch_kernel(kernels.convolve_pairs, *terms, weights, bias, episode_output, blocks, tiles)
    return output
