"""For the operations that must not run in bf16: distances, softmax, sums and losses."""

import torch
from torch import Tensor


def to_full_precision(values: Tensor) -> Tensor:
    """Return `values` in fp32, or unchanged if they are fp64."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def disable_autocast(like: Tensor) -> torch.autocast:
    """Return a context that turns autocast off on the device of `like`."""
    return torch.autocast("cuda" if like.is_cuda else "cpu", enabled=False)
