"""Convolution layers. They hold the parameters, and `fsl_train.ops` selects the implementation."""

from torch import Tensor, nn

from fsl_train.ops import conv2d, conv_bn_act_pool


class Conv3x3(nn.Conv2d):
    """A 3x3 convolution with stride 1 that uses Winograd's algorithm where that is faster."""

    def __init__(self, in_channels: int, out_channels: int, padding: int = 1, bias: bool = False) -> None:
        super().__init__(in_channels, out_channels, 3, padding=padding, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        """Convolve `x` [n, C, H, W]."""
        return conv2d(x, self.weight, self.bias, int(self.padding[0]))


class ConvBlock(nn.Module):
    """A 3x3 convolution, batch norm, a leaky ReLU unless `negative_slope` is None, and a 2x2 max pool if `pool`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        pool: bool,
        padding: int = 1,
        bias: bool = True,
        negative_slope: float | None = 0.0,
    ) -> None:
        super().__init__()
        self.conv = Conv3x3(in_channels, out_channels, padding, bias)
        self.norm = nn.BatchNorm2d(out_channels)
        self.pool = pool
        self.negative_slope = negative_slope

    def forward(self, x: Tensor, episode_count: int | None = None) -> Tensor:
        """Apply the block to `x` [n, C, H, W]. Each of `episode_count` equal episodes gets its own batch statistics."""
        return conv_bn_act_pool(x, self.conv, self.norm, self.pool, self.negative_slope, episode_count)
