"""Batch norm utilities: folding a bias and a norm into one scale and shift, and one running update per step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

BatchNorm = nn.modules.batchnorm._BatchNorm


def fold_running_statistics(norm: nn.BatchNorm2d, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the scale and shift that equal adding `bias` and then applying `norm` with its running statistics."""
    assert norm.running_mean is not None and norm.running_var is not None
    scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
    offset = (0 if bias is None else bias) - norm.running_mean
    return scale, norm.bias + offset * scale


def fold_batch_statistics(
    norm: nn.BatchNorm2d, bias: Tensor | None, mean: Tensor, variance: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Return the scale and shift that equal adding `bias` and then applying `norm`, and update its running statistics.

    `mean` and the biased `variance` are per channel, over `count` values before `bias` is added.
    """
    if bias is None:
        bias = torch.zeros_like(mean)
    with torch.no_grad():
        # A batch of two values with this mean and unbiased variance lets the layer apply its own update rule.
        center = mean + bias
        deviation = (variance * count / (count - 1) / 2).sqrt()
        norm(torch.stack([center - deviation, center + deviation])[..., None, None])
    scale = norm.weight * torch.rsqrt(variance + norm.eps)
    # The bias cancels against the mean. It stays in the graph, so that its gradient is zero and not None.
    return scale, norm.bias + (bias - bias - mean) * scale


def find_batch_norms(module: nn.Module) -> list[BatchNorm]:
    """Return all batch norm layers in `module`."""
    return [layer for layer in module.modules() if isinstance(layer, BatchNorm)]


@contextmanager
def update_running_statistics_once(norms: list[BatchNorm]) -> Iterator[None]:
    """Update the running statistics of `norms` once, towards the mean over all their calls inside the context."""
    tracked_norms = [norm for norm in norms if norm.training and norm.track_running_stats and norm.momentum is not None]
    if not tracked_norms:
        yield
        return
    momenta = {norm: cast(float, norm.momentum) for norm in tracked_norms}
    call_counts = dict.fromkeys(tracked_norms, 0)
    buffers: list[Any] = [buffer for norm in tracked_norms for buffer in (norm.running_mean, norm.running_var)]
    # Like batch norm's own update, `data` leaves the version counter unchanged, which a later backward pass checks.
    statistics = [buffer.data for buffer in buffers]
    initial_statistics = list(torch._foreach_mul(statistics, 1))  # copies all tensors in one kernel launch

    def set_averaging_momentum(norm: Any, _: Any) -> None:
        call_counts[norm] += 1
        norm.momentum = 1 / call_counts[norm]

    hooks = [norm.register_forward_pre_hook(set_averaging_momentum) for norm in tracked_norms]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
        for norm, momentum in momenta.items():
            norm.momentum = momentum
    initial_weights = [1 - momenta[norm] for norm in tracked_norms for _ in range(2)]  # for the mean and the variance
    torch._foreach_lerp_(statistics, initial_statistics, initial_weights)
    batch_counts: list[Any] = [norm.num_batches_tracked for norm in tracked_norms]
    torch._foreach_sub_(batch_counts, [max(0, call_counts[norm] - 1) for norm in tracked_norms])
