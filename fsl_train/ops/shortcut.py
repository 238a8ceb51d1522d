"""The skip connection of a residual block."""

from typing import NamedTuple

from torch import Tensor, nn


class Shortcut(NamedTuple):
    """A residual block's input, and the layers that the input passes before it is added to the block's output."""

    x: Tensor
    # A convolution without bias, and a batch norm with the `eps` of the block's. None is the identity.
    projection: nn.Sequential | None
