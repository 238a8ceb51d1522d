"""Pillow's resampling filters, as tables of fixed-point weights. Integer sums give the same bytes on every device."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

WEIGHT_BITS = 14
TAP_MULTIPLE = 4  # the CPU kernel reads this many taps at a time


class FilterTable(NamedTuple):
    """How each of `size` output pixels is computed from an input of each length. The first axis is that length."""

    starts: np.ndarray  # int32 [lengths, size]: the first input pixel
    tap_counts: np.ndarray  # int32 [lengths]: the most input pixels that any output reads, rounded up
    weights: np.ndarray  # int16 [lengths, size, taps]; zero beyond an output's last input pixel


def _evaluate_bicubic(x: np.ndarray) -> np.ndarray:
    return np.where(x < 1, (1.5 * x - 2.5) * x**2 + 1, -0.5 * (((x - 5) * x + 8) * x - 4))


# Each filter's radius, and its value at a distance below that radius.
FILTERS: dict[str, tuple[int, Callable[[np.ndarray], np.ndarray]]] = {
    "bilinear": (1, lambda x: 1 - x),
    "bicubic": (2, _evaluate_bicubic),
    "lanczos": (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
}


@lru_cache(maxsize=4)
def build_filter_table(resample: str, size: int, max_length: int) -> FilterTable:
    """Return the table that resizes any length up to `max_length` to `size`, with the filter named `resample`."""
    filters = [_compute_weights(resample, size, max(1, length)) for length in range(max_length + 1)]
    tap_counts = np.array([math.ceil(weights.shape[1] / TAP_MULTIPLE) * TAP_MULTIPLE for _, weights in filters])
    table = np.zeros((len(filters), size, tap_counts.max()), np.int16)
    for length, (_, weights) in enumerate(filters):
        table[length, :, : weights.shape[1]] = np.rint(weights * 2**WEIGHT_BITS)
    return FilterTable(np.array([starts for starts, _ in filters], np.int32), tap_counts.astype(np.int32), table)


def _compute_weights(resample: str, size: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    scale = length / size
    if resample == "nearest":
        # Pillow accumulates the positions, and its rounding decides between two equally near pixels.
        return np.cumsum([scale / 2, *[scale] * (size - 1)]).astype(int), np.ones((size, 1))
    radius, evaluate_filter = FILTERS[resample]
    stretch = max(1, scale)  # shrinking widens the filter, which prevents aliasing
    centers = (np.arange(size) + 0.5) * scale
    starts = np.floor(centers - radius * stretch + 0.5).clip(0).astype(int)
    positions = starts[:, None] + np.arange(math.ceil(2 * radius * stretch))
    distances = np.abs(positions + 0.5 - centers[:, None]) / stretch
    weights = np.where((distances < radius) & (positions < length), evaluate_filter(distances), 0)
    return starts, weights / weights.sum(1, keepdims=True)
