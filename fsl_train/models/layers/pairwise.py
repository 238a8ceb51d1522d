"""Operations over all (query, class) pairs, for heads that begin with a convolution of the two concatenated maps.

That convolution is the sum of a class term and a query term, so each term is computed once. The batch-norm statistics
of the sums follow from the moments of the two terms, so the norm is also applied before any pair is formed.
Maps here have their channels last, and each term is [E, n, ..., channels].
"""

import torch
from torch import Tensor, nn

from fsl_train.ops.batch_norm import fold_batch_statistics, fold_running_statistics
from fsl_train.ops.dispatch import conv2d
from fsl_train.runtime.precision import to_full_precision

# The number of values in one chunk of pairs. A CPU is fastest when a chunk fits in its cache.
VALUES_PER_CHUNK = {"cpu": 2**21, "cuda": 2**27}

Moments = tuple[Tensor, Tensor]  # the mean and the mean square


def convolve_maps(maps: Tensor, weight: Tensor, bias: Tensor | None = None, padding: int = 1) -> Tensor:
    """Return the 2-D convolution of `maps` [..., H, W, channels] with `weight`, `bias` and `padding`."""
    output = conv2d(maps.flatten(0, -4).permute(0, 3, 1, 2), weight, bias, padding)
    return output.permute(0, 2, 3, 1).unflatten(0, maps.shape[:-3])


def compute_moments(maps: Tensor) -> Moments:
    """Return the mean and mean square of `maps` over dimension 1, in full precision."""
    return to_full_precision(maps.mean(1)), to_full_precision((maps * maps).mean(1))


def compute_pair_moments(class_moments: Moments, query_moments: Moments) -> Moments:
    """Return the moments of all sums of a class term and a query term, from `class_moments` and `query_moments`."""
    class_mean, class_mean_square = class_moments
    query_mean, query_mean_square = query_moments
    return class_mean + query_mean, class_mean_square + query_mean_square + 2 * class_mean * query_mean


def fold_moments(
    norm: nn.BatchNorm2d, bias: Tensor | None, moments: Moments, sample_count: int
) -> tuple[Tensor, Tensor]:
    """Return the scale and shift that apply `bias` and then `norm` in training, and update the running statistics.

    `moments` are [..., channels], and each of their elements is a mean over `sample_count` values.
    """
    mean, mean_square = (moment.flatten(0, -2).mean(0) for moment in moments)
    variance = (mean_square - mean**2).clamp_min(0)
    values_per_channel = sample_count * moments[0].shape[:-1].numel()
    return fold_batch_statistics(norm, bias, mean, variance, values_per_channel)


def fold_norm(conv: nn.Conv2d | nn.Conv3d, norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """Return the weight and bias that apply `conv` and then `norm` with its running statistics."""
    scale, shift = fold_running_statistics(norm, conv.bias)
    return conv.weight * scale.view(-1, *[1] * (conv.weight.ndim - 1)), shift


def split_queries(queries: Tensor, classes: Tensor) -> tuple[Tensor, ...]:
    """Split `queries` along dimension 1 into chunks whose pairs with `classes` fit in VALUES_PER_CHUNK values."""
    if torch.compiler.is_exporting():  # a loop would make the number of queries static
        return (queries,)
    max_values = VALUES_PER_CHUNK["cuda" if queries.is_cuda else "cpu"]
    return queries.split(max(1, max_values // classes.numel()), 1)


def sum_pairs(queries: Tensor, classes: Tensor) -> Tensor:
    """Return the sums [E, n, way, ...] of all pairs of `queries` [E, n, ...] and `classes` [E, way, ...]."""
    return queries.unsqueeze(2) + classes.unsqueeze(1)
