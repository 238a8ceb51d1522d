"""Numba kernels for ProxyNet's two 3x3x3 convolutions. A pair's hidden volume exists only as three rows, in cache.

Arrays are contiguous fp32. A row of a volume is its width x depth values, and depth is a multiple of VECTOR_WIDTH.
A window [3, channels, (width + 2) x depth] holds row r of a volume at index (r + 1) % 3, between zero columns.
Weights are [channels, 3 rows, 3 columns, 3 depth offsets].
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
    select_maximum,
    store_vector,
    sum_lanes,
)


@njit
def _convolve_row(window: Any, row: int, depth: int, weight: Any, partial_sums: Any) -> None:
    """Convolve `window` around `row` with `weight`, into `partial_sums` for `_load_output`.

    Each depth offset has its own sum, so that one aligned load serves three products.
    """
    _, channel_count, padded_length = window.shape
    length = padded_length - 2 * depth
    stride = partial_sums.shape[1]
    for start in range(0, length, VECTOR_WIDTH):
        lower = center = upper = broadcast_scalar(np.float32(0), VECTOR_WIDTH)
        slot = row % 3
        for y in range(3):
            for channel in range(channel_count):
                offset = (slot * channel_count + channel) * padded_length + start
                tap = 27 * channel + 9 * y
                for x in range(3):
                    values = load_vector(window, offset + x * depth, VECTOR_WIDTH)
                    lower = lower + values * broadcast_element(weight, tap + 3 * x, VECTOR_WIDTH)
                    center = center + values * broadcast_element(weight, tap + 3 * x + 1, VECTOR_WIDTH)
                    upper = upper + values * broadcast_element(weight, tap + 3 * x + 2, VECTOR_WIDTH)
            slot = 0 if slot == 2 else slot + 1
        store_vector(partial_sums, start, center)
        store_vector(partial_sums, stride + start, lower)
        store_vector(partial_sums, 2 * stride + start, upper)
    for start in range(0, length, depth):  # the padding in depth
        partial_sums[1, start + depth - 1] = 0
        partial_sums[2, start] = 0


@njit(inline="always")
def _load_output(partial_sums: Any, start: int) -> Any:
    """Return VECTOR_WIDTH outputs from `start`. `partial_sums` [3, length + padding] has zeros as its padding."""
    stride = partial_sums.shape[1]
    lower = load_vector(partial_sums, stride + start - 1, VECTOR_WIDTH)
    upper = load_vector(partial_sums, 2 * stride + start + 1, VECTOR_WIDTH)
    return load_vector(partial_sums, start, VECTOR_WIDTH) + lower + upper


@njit
def _compute_term(volume: Any, weights: Any, biases: Any, window: Any, partial_sums: Any, term: Any) -> None:
    """Fill `term` [H, hidden, W x depth] with the convolution of `volume` [H, W, depth], plus `biases` [hidden]."""
    height, width, depth = volume.shape
    length = width * depth
    zero = broadcast_scalar(np.float32(0), VECTOR_WIDTH)
    for row in range(-1, height + 1):
        target = (row + 1) % 3 * window.shape[2] + depth
        for start in range(0, length, VECTOR_WIDTH):
            values = load_vector(volume, row * length + start, VECTOR_WIDTH) if 0 <= row < height else zero
            store_vector(window, target + start, values)
        if row < 1:
            continue
        for channel in range(len(weights)):
            _convolve_row(window, row - 1, depth, weights[channel], partial_sums)
            bias = broadcast_element(biases, channel, VECTOR_WIDTH)
            target = ((row - 1) * len(weights) + channel) * length
            for start in range(0, length, VECTOR_WIDTH):
                store_vector(term, target + start, _load_output(partial_sums, start) + bias)


@njit
def _compute_distance(proxy_term: Any, query_term: Any, weight: Any, bias: Any, window: Any, partial_sums: Any) -> Any:
    """Return the mean of relu(`bias` + the convolution of relu(`proxy_term` + `query_term`) with `weight`)."""
    height, channel_count, length = proxy_term.shape
    depth = (window.shape[2] - length) // 2
    zero = broadcast_scalar(np.float32(0), VECTOR_WIDTH)
    bias_vector = broadcast_element(bias, 0, VECTOR_WIDTH)
    total = 0.0
    for row in range(-1, height + 1):
        for channel in range(channel_count):
            source = (row * channel_count + channel) * length
            target = ((row + 1) % 3 * channel_count + channel) * window.shape[2] + depth
            for start in range(0, length, VECTOR_WIDTH):
                values = zero
                if 0 <= row < height:
                    values = load_vector(proxy_term, source + start, VECTOR_WIDTH)
                    values = select_maximum(zero, values + load_vector(query_term, source + start, VECTOR_WIDTH))
                store_vector(window, target + start, values)
        if row < 1:
            continue
        _convolve_row(window, row - 1, depth, weight, partial_sums)
        sums = zero
        for start in range(0, length, VECTOR_WIDTH):
            sums = sums + select_maximum(zero, _load_output(partial_sums, start) + bias_vector)
        total += sum_lanes(sums)
    return total / (height * length)


@compile_kernel
def compute_distances(
    proxies: Any,
    queries: Any,
    first_weights: Any,
    first_biases: Any,
    second_weight: Any,
    second_bias: Any,
    distances: Any,
    proxy_terms: Any,
    query_terms: Any,
    input_windows: Any,
    hidden_windows: Any,
    partial_sums: Any,
) -> None:
    """Fill `distances` [n, way] for `proxies` [way, H, W, depth] and `queries` [n, H, W, depth].

    `first_weights` and `first_biases` are [2, hidden, ...], for the proxy and for the query.
    `proxy_terms` has one entry per proxy. The arrays after it have one per thread, and are initially zero.
    """
    thread_count = len(query_terms)
    way = len(proxies)
    for thread in prange(thread_count):
        for proxy in range(np.int64(thread), way, thread_count):
            _compute_term(
                proxies[proxy],
                first_weights[0],
                first_biases[0],
                input_windows[thread],
                partial_sums[thread],
                proxy_terms[proxy],
            )
    for thread in prange(thread_count):
        start = distances.size * np.int64(thread) // thread_count
        end = distances.size * (np.int64(thread) + 1) // thread_count
        term = query_terms[thread]
        sums = partial_sums[thread]
        for pair in range(start, end):
            query, proxy = divmod(pair, way)
            if pair == start or proxy == 0:
                _compute_term(queries[query], first_weights[1], first_biases[1], input_windows[thread], sums, term)
            distances[query, proxy] = _compute_distance(
                proxy_terms[proxy], term, second_weight, second_bias, hidden_windows[thread], sums
            )
