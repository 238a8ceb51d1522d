"""Category traversal: Li et al. (2019), arXiv:1905.11116, in the form that the ProxyNet paper compares with."""

from typing import Literal

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from fsl_train.models.backbones.base import Variant
from fsl_train.models.layers.functional import FeatureShape, compute_prototypes
from fsl_train.models.layers.relation import RelationModule
from fsl_train.models.methods.base import Method
from fsl_train.ops.batch_norm import fold_running_statistics
from fsl_train.ops.dispatch import conv2d
from fsl_train.runtime.precision import to_full_precision
from pipeline.utils.config import BaseConfig

BLOCKS_PER_STACK = 4


class CTM(Method):
    """A head that computes an attention map from all classes together, and applies it before a relation module."""

    class Options(BaseConfig):
        """The recipe's [options] table for CTM."""

        combine: Literal["matrix", "elementwise"] = "matrix"  # how the attention applies to each channel of a map
        # The initial weight of each bottleneck's last norm. A small value makes the block close to the identity.
        branch_gain: PositiveFloat = 1.0

    variant = Variant(maps=True)
    fixed_way = True  # the projector reads the concatenated channels of all classes
    needs_episodes = True
    mixed_precision = True
    supports_cuda_graph = True
    cost = 0.6

    def __init__(self, options: Options, features: FeatureShape, way: int, shot: int) -> None:
        super().__init__(options, features, way, shot)
        channels = features[0]
        self.concentrator = _build_bottleneck_stack(channels, channels, options.branch_gain)
        self.projector = _build_bottleneck_stack(way * channels, channels, options.branch_gain)
        self.reshaper = _build_bottleneck_stack(channels, channels, options.branch_gain)
        self.relation = RelationModule(features)

    def prepare(self, features: Tensor) -> Tensor:
        """Return `features` [n, C, H, W] stacked with the reshaper's output, as [n, 2, H, W, C].

        The concentrator reads the first of the two maps, if the image is a support.
        """
        reshaped = self.reshaper(features)
        return torch.stack([maps.permute(0, 2, 3, 1) for maps in (features, reshaped)], 1)

    def forward(self, support: Tensor, query: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the negative mean distances from `query` to each class's maps in `support` under `mask`."""
        support_features, support_maps = support.unbind(3)
        attention = self._compute_attention(support_features, mask).to(query.dtype)
        support_maps = support_maps.flatten(1, 2)
        query_maps = query[:, :, 1]
        support_maps = self._apply_attention(support_maps, attention)
        query_maps = self._apply_attention(query_maps, attention)
        distances = self.relation(support_maps.unflatten(1, support.shape[1:3]), query_maps)
        return -compute_prototypes(distances.movedim(1, -1), mask).mT

    def _compute_attention(self, support_features: Tensor, mask: Tensor | None) -> Tensor:
        """Return the attention [E, H, W, C] for `support_features` [E, way, shot, H, W, C], in full precision."""
        prototypes = compute_prototypes(_apply_to_channels_last(self.concentrator, support_features), mask)
        scores = _apply_to_channels_last(self.projector, prototypes.movedim(1, 3).flatten(3))
        return to_full_precision(scores).softmax(-1)

    def _apply_attention(self, maps: Tensor, attention: Tensor) -> Tensor:
        if self.options.combine == "elementwise":
            return maps * attention.unsqueeze(1)
        return torch.einsum("enhkc,ekwc->enhwc", maps, attention).contiguous()


class ConvNorm(nn.Module):
    """A size-preserving convolution followed by batch norm."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int) -> None:
        super().__init__()
        self.padding = kernel_size // 2
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, padding=self.padding, bias=False)
        self.norm = nn.BatchNorm2d(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        """Return the normalised convolution of `x` [n, C, H, W]."""
        # With 1x1 maps the projector receives one value per channel, which has no batch statistics.
        if self.norm.training and x.numel() > x.shape[1]:
            return self.norm(conv2d(x, self.conv.weight, padding=self.padding))
        scale, shift = fold_running_statistics(self.norm, None)
        return conv2d(x, self.conv.weight * scale.view(-1, 1, 1, 1), shift, self.padding)


class Bottleneck(nn.Module):
    """A ResNet bottleneck block whose last norm has the initial weight `branch_gain`."""

    def __init__(self, in_channels: int, out_channels: int, branch_gain: float) -> None:
        super().__init__()
        hidden_channels = max(1, out_channels // 4)
        self.narrow = ConvNorm(in_channels, hidden_channels, 1)
        self.middle = ConvNorm(hidden_channels, hidden_channels, 3)
        self.widen = ConvNorm(hidden_channels, out_channels, 1)
        nn.init.constant_(self.widen.norm.weight, branch_gain)
        self.shortcut = nn.Identity() if in_channels == out_channels else ConvNorm(in_channels, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        """Return the rectified sum of the residual branch and the shortcut for `x` [n, C, H, W]."""
        hidden = self.narrow(x).relu_()
        hidden = self.middle(hidden).relu_()
        return self.widen(hidden).add_(self.shortcut(x)).relu_()


def _build_bottleneck_stack(in_channels: int, out_channels: int, branch_gain: float) -> nn.Sequential:
    blocks = [Bottleneck(in_channels, out_channels, branch_gain)]
    blocks += [Bottleneck(out_channels, out_channels, branch_gain) for _ in range(BLOCKS_PER_STACK - 1)]
    return nn.Sequential(*blocks)


def _apply_to_channels_last(module: nn.Module, maps: Tensor) -> Tensor:
    """Apply `module`, which expects [n, C, H, W], to `maps` [..., H, W, C]."""
    batch = maps.flatten(0, -4).contiguous().permute(0, 3, 1, 2)
    return module(batch).permute(0, 2, 3, 1).unflatten(0, maps.shape[:-3])
