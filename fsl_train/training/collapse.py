"""Detects a model that gives every class nearly the same logit, and so stays at chance."""

from collections import deque
from statistics import fmean

import torch
from torch import Tensor

# A query's logits are flat if their range is within both limits. A collapsed ProxyNet has about 0.01 and 0.001, and
# one that is learning has 2 and 0.2.
MAX_FLAT_RANGE = 0.05
MAX_FLAT_RELATIVE_RANGE = 0.005
MIN_GAIN_OVER_CHANCE = 0.1  # of the distance from chance to 1. Small logits that rank the classes are still learning.
MAX_COLLAPSED_STEPS = 50


class CollapseDetector:
    """Tracks, on `device`, whether most queries' logits are flat while accuracy stays at chance."""

    def __init__(self, device: torch.device) -> None:
        self._flat_margin = torch.zeros((), device=device)  # updated in place, so that a CUDA graph replays it
        self._chance_accuracy = 0.0
        self._accuracies: deque[float] = deque(maxlen=MAX_COLLAPSED_STEPS)  # of the steps since logits became flat

    def observe_logits(self, logits: Tensor) -> None:
        """Count the flat rows of `logits` [..., classes] against the others, without waiting for the device."""
        low, high = logits.detach().aminmax(dim=-1)
        is_flat = high - low <= (MAX_FLAT_RELATIVE_RANGE * high.abs()).clamp_max(MAX_FLAT_RANGE)
        self._flat_margin.add_(is_flat.float().mean() - 0.5)
        self._chance_accuracy = 1 / logits.shape[-1]

    def has_collapsed(self, step_count: int, accuracy: float) -> bool:
        """Close a window of `step_count` steps with this mean `accuracy`. Return whether a collapse has lasted."""
        if self._flat_margin > 0:
            self._accuracies.extend([accuracy] * step_count)
        else:
            self._accuracies.clear()
        self._flat_margin.zero_()
        max_accuracy = self._chance_accuracy + MIN_GAIN_OVER_CHANCE * (1 - self._chance_accuracy)
        return len(self._accuracies) == MAX_COLLAPSED_STEPS and fmean(self._accuracies) < max_accuracy
