"""ResNet-10, 18 and 34 (He et al., 2016) without their classifier, and the ResNet-12 of few-shot learning."""

import itertools
from collections import OrderedDict
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock
from torchvision.models.resnet import ResNet as TorchvisionResNet

from fsl_train.models.backbones.base import Variant
from fsl_train.models.layers.conv_block import Conv3x3, ConvBlock
from fsl_train.ops import Shortcut, can_fuse_episodes, run_fused_block

RESNET12_WIDTHS = (64, 160, 320, 640)
RESNET12_NEGATIVE_SLOPE = 0.1


class ResNet(nn.Sequential):
    """A residual network. It keeps `nn.Sequential.forward`, so that gradient checkpointing can split it by block."""

    supports_cuda_graph = True

    def forward_episodes(self, images: Tensor) -> Tensor:
        """Return the features of `images` [E, n, C, H, W] with per-episode batch statistics, on a GPU in one pass."""
        episode_count = len(images)
        x = images.flatten(0, 1).to(memory_format=torch.channels_last)
        if not can_fuse_episodes(x, self):
            return torch.stack([self(episode) for episode in x.chunk(episode_count)])
        layers: list[Any] = list(self)
        if isinstance(layers[0], nn.Conv2d):  # torchvision's stem
            conv, norm, _relu, *layers = layers
            x = run_fused_block(x, conv, norm, False, 0.0, episode_count)
        for layer in layers:
            x = _run_fused_layer(layer, x, episode_count)
        return x.unflatten(0, images.shape[:2])


def _run_fused_layer(layer: Any, x: Tensor, episode_count: int) -> Tensor:
    """Apply `layer`, which is a stage, a residual block or a pool, to the `episode_count` episodes in `x`."""
    if isinstance(layer, nn.Sequential):
        for block in layer:
            x = _run_fused_layer(block, x, episode_count)
        return x
    if isinstance(layer, ResNet12Block):
        return layer.forward_fused(x, episode_count)
    if isinstance(layer, BasicBlock | _LinearOutputBlock):
        hidden = run_fused_block(x, layer.conv1, layer.bn1, False, 0.0, episode_count)
        negative_slope = 0.0 if isinstance(layer, BasicBlock) else None
        shortcut = Shortcut(x, layer.downsample)
        return run_fused_block(hidden, layer.conv2, layer.bn2, False, negative_slope, episode_count, shortcut)
    return layer(x)


def build_resnet(block_counts: list[int], in_channels: int, variant: Variant) -> ResNet:
    """Build `variant` of torchvision's ResNet, with `block_counts` blocks per stage, for images of `in_channels`."""
    network = TorchvisionResNet(BasicBlock, block_counts, num_classes=1)
    network.conv1 = nn.Conv2d(in_channels, 64, 7, stride=2, padding=3, bias=False)
    nn.init.kaiming_normal_(network.conv1.weight, mode="fan_out")
    for block in network.modules():
        if isinstance(block, BasicBlock):
            block.conv1 = _convert_convolution(block.conv1)
            block.conv2 = _convert_convolution(block.conv2)
    layers = OrderedDict(network.named_children())
    del layers["fc"]
    if not variant.has_global_pool:
        del layers["avgpool"]
    if not variant.last_relu:
        layers["layer4"][-1] = _LinearOutputBlock(layers["layer4"][-1])
    return ResNet(layers)


build_resnet10 = partial(build_resnet, [1, 1, 1, 1])
build_resnet18 = partial(build_resnet, [2, 2, 2, 2])
build_resnet34 = partial(build_resnet, [3, 4, 6, 3])


def _convert_convolution(conv: nn.Conv2d) -> nn.Conv2d:
    """Return the faster `Conv3x3` with the weight of `conv`, or `conv` itself if it is strided."""
    if conv.stride != (1, 1):
        return conv
    with torch.device("meta"):  # consumes no random numbers
        converted = Conv3x3(conv.in_channels, conv.out_channels)
    converted.weight = conv.weight
    return converted


class _LinearOutputBlock(nn.Module):
    """A `BasicBlock` without its final ReLU, with the same state_dict keys."""

    def __init__(self, block: BasicBlock) -> None:
        super().__init__()
        self.conv1 = block.conv1
        self.bn1 = block.bn1
        self.conv2 = block.conv2
        self.bn2 = block.bn2
        self.downsample = block.downsample

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.bn1(self.conv1(x)).relu()
        return self.bn2(self.conv2(hidden)) + (x if self.downsample is None else self.downsample(x))


class ResNet12Block(nn.Module):
    """Three convolution blocks and a 1x1 shortcut, followed by a 2x2 max pool and, if `last_relu`, a leaky ReLU."""

    def __init__(self, in_channels: int, out_channels: int, last_relu: bool) -> None:
        super().__init__()
        self.path = nn.Sequential(
            ConvBlock(in_channels, out_channels, pool=False, bias=False, negative_slope=RESNET12_NEGATIVE_SLOPE),
            ConvBlock(out_channels, out_channels, pool=False, bias=False, negative_slope=RESNET12_NEGATIVE_SLOPE),
            ConvBlock(out_channels, out_channels, pool=False, bias=False, negative_slope=None),
        )
        self.shortcut = nn.Sequential(nn.Conv2d(in_channels, out_channels, 1, bias=False), nn.BatchNorm2d(out_channels))
        self.last_relu = last_relu

    def forward(self, x: Tensor) -> Tensor:
        """Apply the block to `x` [n, C, H, W], which halves H and W."""
        x = F.max_pool2d(self.path(x) + self.shortcut(x), 2)
        return F.leaky_relu(x, RESNET12_NEGATIVE_SLOPE) if self.last_relu else x

    def forward_fused(self, x: Tensor, episode_count: int) -> Tensor:
        """Apply the block with the GPU kernels to `x`, in which each of `episode_count` episodes has its statistics."""
        blocks: list[Any] = list(self.path)
        first, second, last = blocks
        hidden = second(first(x, episode_count), episode_count)
        negative_slope = RESNET12_NEGATIVE_SLOPE if self.last_relu else None
        shortcut = Shortcut(x, self.shortcut)
        return run_fused_block(hidden, last.conv, last.norm, True, negative_slope, episode_count, shortcut)


def build_resnet12(in_channels: int, variant: Variant) -> ResNet:
    """Build `variant` of ResNet-12 for images of `in_channels`."""
    network = ResNet()
    for input_width, output_width in itertools.pairwise((in_channels, *RESNET12_WIDTHS)):
        has_activation = variant.last_relu or output_width != RESNET12_WIDTHS[-1]
        network.append(ResNet12Block(input_width, output_width, has_activation))
    if variant.has_global_pool:
        network.append(nn.AdaptiveAvgPool2d(1))
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, RESNET12_NEGATIVE_SLOPE, mode="fan_out")
    return network
