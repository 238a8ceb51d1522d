"""Conv-4 (Vinyals et al., 2016) and its deeper and wider variants."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from fsl_train.models.backbones.base import Variant
from fsl_train.models.layers.conv_block import ConvBlock

BlockSpec = tuple[int, bool]  # a block's output channels, and whether it pools
CONV4_BLOCKS = ((64, True),) * 4
CONV6_BLOCKS = (*CONV4_BLOCKS, (64, False), (64, False))
PYRAMID_BLOCKS = ((32, True), (48, True), (64, False), (64, True), (80, False), (96, False))


class ConvNet(nn.Sequential):
    """A sequence of convolution blocks, one for each of `blocks`."""

    supports_cuda_graph = True

    def __init__(self, blocks: Sequence[BlockSpec], in_channels: int, variant: Variant) -> None:
        super().__init__()
        for index, (out_channels, default_pool) in enumerate(blocks):
            pool = default_pool and not (variant.maps and index >= 2)
            padding = 1 if variant.pad_pooled or not pool else 0
            has_activation = variant.last_relu or index < len(blocks) - 1
            negative_slope = variant.leak if has_activation else None
            self.append(ConvBlock(in_channels, out_channels, pool, padding, variant.bias, negative_slope))
            in_channels = out_channels

    def forward_episodes(self, images: Tensor) -> Tensor:
        """Return the features of `images` [E, n, C, H, W] in one pass, with per-episode batch statistics."""
        x = images.flatten(0, 1).to(memory_format=torch.channels_last)
        for layer in self:
            x = layer(x, episode_count=len(images)) if isinstance(layer, ConvBlock) else layer(x)
        return x.unflatten(0, images.shape[:2])


build_conv4 = partial(ConvNet, CONV4_BLOCKS)
build_conv6 = partial(ConvNet, CONV6_BLOCKS)


def build_pyramid(in_channels: int, variant: Variant) -> ConvNet:
    """Build `variant` of a six-block ConvNet for images of `in_channels`.

    Its blocks are narrow at high resolution, where channels cost most, and wide at low resolution.
    """
    network = ConvNet(PYRAMID_BLOCKS, in_channels, variant)
    if variant.has_global_pool:
        network.append(nn.AdaptiveAvgPool2d(1))
    return network
