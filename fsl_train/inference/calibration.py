"""Fits a softmax temperature and a rejection threshold to the logits of held-out examples."""

import math

import torch
from torch import Tensor

from pipeline.utils.errors import FewshardError

MIN_HELD_OUT_COUNT = 10  # to fit a temperature
BISECTION_STEPS = 50


def fit_inverse_temperature(logits: Tensor, labels: Tensor) -> float:
    """Return the factor on `logits` [n, way] that maximises the likelihood of `labels` [n] (Guo et al., 2017)."""
    count, way = logits.shape
    logits = logits.double() - logits.double().mean(1, keepdim=True)
    # As in Platt scaling, n correct predictions justify a confidence of only (n + 1) / (n + 2): the factor is finite.
    targets = torch.full_like(logits, 1 / ((count + 2) * (way - 1)))
    targets.scatter_(1, labels[:, None], (count + 1) / (count + 2))
    logit_std = float(logits.std().clamp_min(1e-30))
    low = 1e-3 / logit_std
    high = 1e4 / logit_std
    for _ in range(BISECTION_STEPS):  # the loss is convex, so bisect on its slope
        middle = math.sqrt(low * high)
        slope = (((middle * logits).softmax(1) - targets) * logits).sum()
        if slope > 0:
            high = middle
        else:
            low = middle
    return low


def count_required_examples(rate: float, max_count: int) -> int:
    """Return how many held-out examples a false-rejection `rate` takes to estimate, or raise if over `max_count`."""
    if not 0 < rate < 1:
        raise FewshardError(
            f"--unknown is the fraction of known images that may be rejected, such as 0.05, not {rate}."
        )
    if rate * (max_count + 1) < 1:
        raise FewshardError(f"--unknown must be at least {1 / max_count:g}: there are at most {max_count:,} examples.")
    return max(1, math.ceil(1 / rate - 1 - 1e-9))


def select_rejection_threshold(max_logits: Tensor, rate: float) -> float:
    """Return the one of the held-out examples' `max_logits` [n] that gives a false-rejection rate of at most `rate`.

    A new image of a known class falls below the k-th lowest of n such values with probability k / (n + 1).
    """
    rank = max(1, math.floor(rate * (len(max_logits) + 1) + 1e-9))
    return float(max_logits.kthvalue(min(rank, len(max_logits))).values)
