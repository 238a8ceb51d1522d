"""Numba kernels for DN4's nearest-neighbour search, which never store the cosines.

The search multiplies int16 copies of the descriptors, at twice the rate of fp32. It keeps the k groups of GROUP_ROWS
rows with the largest maxima, which contain the k nearest rows. The cosines of those groups are then computed in fp32.
A packed descriptor has two int16 channels in each int32.
"""

from typing import Any

import numpy as np
from numba import njit, prange

from episodes.numba_runtime import compile_kernel
from fsl_train.ops.cpu.constants import VECTOR_WIDTH
from fsl_train.ops.cpu.vectors import (
    broadcast_element,
    broadcast_scalar,
    load_vector,
    multiply_int16_pairs,
    select_maximum,
    select_minimum,
    store_vector,
    sum_lanes,
)

GROUP_ROWS = 5
MIN_KEY = -(2**31)


@njit
def _find_nearest_groups(packed_queries: Any, packed_groups: Any, index_mask: int, keys: Any) -> None:
    """Fill `keys` [k, VECTOR_WIDTH] with each query's largest group maxima, with the group index in `index_mask`."""
    group_count, pair_count, _ = packed_groups.shape
    value_mask = broadcast_scalar(np.int32(~index_mask), VECTOR_WIDTH)
    for rank in range(len(keys)):
        store_vector(keys, rank * VECTOR_WIDTH, broadcast_scalar(np.int32(MIN_KEY), VECTOR_WIDTH))
    for group in range(group_count):
        sum0 = sum1 = sum2 = sum3 = sum4 = broadcast_scalar(np.int32(0), VECTOR_WIDTH)
        for pair in range(pair_count):
            queries = load_vector(packed_queries, pair * VECTOR_WIDTH, VECTOR_WIDTH)
            offset = (group * pair_count + pair) * GROUP_ROWS
            sum0 = sum0 + multiply_int16_pairs(queries, broadcast_element(packed_groups, offset, VECTOR_WIDTH))
            sum1 = sum1 + multiply_int16_pairs(queries, broadcast_element(packed_groups, offset + 1, VECTOR_WIDTH))
            sum2 = sum2 + multiply_int16_pairs(queries, broadcast_element(packed_groups, offset + 2, VECTOR_WIDTH))
            sum3 = sum3 + multiply_int16_pairs(queries, broadcast_element(packed_groups, offset + 3, VECTOR_WIDTH))
            sum4 = sum4 + multiply_int16_pairs(queries, broadcast_element(packed_groups, offset + 4, VECTOR_WIDTH))
        maximum = select_maximum(select_maximum(select_maximum(sum0, sum1), select_maximum(sum2, sum3)), sum4)
        key = (maximum & value_mask) + broadcast_scalar(np.int32(group), VECTOR_WIDTH)
        for rank in range(len(keys)):
            ranked_key = load_vector(keys, rank * VECTOR_WIDTH, VECTOR_WIDTH)
            store_vector(keys, rank * VECTOR_WIDTH, select_maximum(ranked_key, key))
            key = select_minimum(ranked_key, key)


@njit
def _sum_largest_cosines(queries: Any, query: int, descriptors: Any, keys: Any, index_mask: int, largest: Any) -> float:
    """Return the sum of the len(`largest`) largest cosines of `queries[query]` with the groups in `keys`."""
    row_count, channels = descriptors.shape
    for rank in range(len(largest)):
        largest[rank] = -np.inf
    for group_rank in range(len(keys)):
        first_row = (keys[group_rank, query % VECTOR_WIDTH] & index_mask) * GROUP_ROWS
        for row in range(first_row, min(first_row + GROUP_ROWS, row_count)):
            products = broadcast_scalar(np.float32(0), VECTOR_WIDTH)
            for channel in range(0, channels, VECTOR_WIDTH):
                query_values = load_vector(queries, query * channels + channel, VECTOR_WIDTH)
                products = products + query_values * load_vector(descriptors, row * channels + channel, VECTOR_WIDTH)
            cosine = sum_lanes(products)
            for rank in range(len(largest)):
                largest[rank], cosine = max(largest[rank], cosine), min(largest[rank], cosine)
    total = 0.0
    for cosine in largest:
        total += cosine
    return total


@compile_kernel
def sum_nearest_cosines(
    queries: Any,
    packed_queries: Any,
    descriptors: Any,
    packed_groups: Any,
    index_mask: Any,
    sums: Any,
    keys: Any,
    largest: Any,
) -> None:
    """Fill `sums` [m] with the sum of the k largest cosines of each of `queries` [m, C] with `descriptors` [n, C].

    `packed_queries` is [blocks, C / 2, VECTOR_WIDTH], and `packed_groups` is [groups, C / 2, GROUP_ROWS].
    `index_mask` has ones in the bits of a group index.
    `keys` [threads, min(k, groups), VECTOR_WIDTH] and `largest` [threads, 1 + padding, min(k, n)] are the workspace.
    """
    thread_count = len(keys)
    for thread in prange(thread_count):
        start = len(packed_queries) * np.int64(thread) // thread_count
        end = len(packed_queries) * (np.int64(thread) + 1) // thread_count
        thread_keys = keys[thread]
        thread_largest = largest[thread, 0]
        for block in range(start, end):
            _find_nearest_groups(packed_queries[block], packed_groups, index_mask, thread_keys)
            for query in range(block * VECTOR_WIDTH, min((block + 1) * VECTOR_WIDTH, len(queries))):
                sums[query] = _sum_largest_cosines(queries, query, descriptors, thread_keys, index_mask, thread_largest)
