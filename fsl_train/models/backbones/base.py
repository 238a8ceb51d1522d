"""The interface between a backbone and the model."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor, nn


@dataclass(frozen=True)
class Variant:
    """The backbone configuration that a method requests."""

    maps: bool = False  # keep a high-resolution feature map: a ConvNet pools twice instead of four times
    positions: bool = False  # omit the final global average pool, as `maps` also does
    pad_pooled: bool = True  # whether a ConvNet's pooled blocks pad their convolutions
    bias: bool = True
    leak: float = 0.0  # the negative slope of the ReLUs
    last_relu: bool = True
    native_embedding: bool = False  # a timm model returns its authors' embedding where timm's default differs
    size: int = 84  # the height and width of the input images

    @property
    def has_global_pool(self) -> bool:
        """Return whether a backbone that ends in a global average pool keeps it."""
        return not (self.maps or self.positions)


class Backbone(Protocol):
    """The optional members of a backbone. Any module from images [n, C, H, W] to feature maps works without them."""

    supports_cuda_graph: bool  # training neither branches on a tensor nor waits for the device

    def forward_episodes(self, images: Tensor) -> Tensor:
        """Return the features of `images` [E, n, C, H, W] in one pass, with per-episode batch statistics."""

    def set_grad_checkpointing(self, enable: bool) -> None:
        """Set whether to recompute activations in the backward pass. Otherwise an `nn.Sequential` is split."""

    def get_checkpoint_boundaries(self) -> list[nn.Module]:
        """Return the modules whose outputs `set_grad_checkpointing` keeps, for estimating the memory of a step."""

    def load_pretrained_weights(self) -> None:
        """Load the weights that a new run starts from. It is not called when a checkpoint is opened."""
