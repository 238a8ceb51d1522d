"""ProxyNet's metric: two 3-D convolutions over a proxy and a query, with the feature channels as depth.

A 3-D convolution with so few channels is slow. Here the depth is split into overlapping tiles, and on each tile it is a
2-D convolution with banded weights. That takes six times the arithmetic, but runs at the rate of a matrix product.
Evaluation on a CPU without gradients uses a direct kernel instead.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsl_train.models.layers import pairwise
from fsl_train.ops.heads import compute_relation3d_distances, should_fuse_relation3d
from fsl_train.ops.reference_mode import is_reference_mode, require_first_order
from fsl_train.runtime.precision import to_full_precision

MAX_TILE_DEPTH = 16  # the output depth of a tile; each convolution reads one more slice at both ends
HIDDEN_CHANNELS = 4


class Relation3d(nn.Module):
    """A learned distance between two feature maps that have `depth` channels."""

    padding_mask: Tensor

    def __init__(self, depth: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv3d(2, HIDDEN_CHANNELS, 3, padding=1)
        self.norm1 = nn.BatchNorm2d(HIDDEN_CHANNELS)
        self.conv2 = nn.Conv3d(HIDDEN_CHANNELS, 1, 3, padding=1)
        self.norm2 = nn.BatchNorm2d(1)
        self.tile_depth = math.gcd(depth, MAX_TILE_DEPTH)
        self.hidden_depth = self.tile_depth + 2  # the depth of a tile between the two convolutions
        depth_indices = torch.arange(-1, depth + 1).repeat_interleave(HIDDEN_CHANNELS)
        tile_indices = depth_indices.unfold(0, self.hidden_depth * HIDDEN_CHANNELS, self.tile_depth * HIDDEN_CHANNELS)
        padding_mask = (tile_indices < 0) | (tile_indices >= depth)
        self.register_buffer("padding_mask", padding_mask[:, None, None], persistent=False)

    def forward(self, proxies: Tensor, queries: Tensor) -> Tensor:
        """Return the distances [E, n, way] between `proxies` [E, way, H, W, C] and `queries` [E, n, H, W, C]."""
        is_training = self.norm1.training or self.norm2.training
        if not is_training and should_fuse_relation3d(proxies, queries, self.conv2.weight):
            first = pairwise.fold_norm(self.conv1, self.norm1)
            return compute_relation3d_distances(proxies, queries, first, pairwise.fold_norm(self.conv2, self.norm2))
        proxies, queries = self._apply_first_layer(proxies, queries)
        # The ReLU turns these elements into zeros, which are the second convolution's padding in depth.
        proxies = proxies.masked_fill(self.padding_mask, -math.inf)
        query_chunks = pairwise.split_queries(queries, proxies)
        hidden_chunks = (pairwise.sum_pairs(chunk, proxies).relu_() for chunk in query_chunks)
        if self.norm2.training:
            weight = _build_banded_weight(self.conv2.weight, self.tile_depth)
            return self._normalize_and_average(
                [pairwise.convolve_maps(chunk, weight).flatten(3) for chunk in hidden_chunks]
            )
        weight, shift = pairwise.fold_norm(self.conv2, self.norm2)
        weight = _build_banded_weight(weight, self.tile_depth)
        bias = shift.repeat(self.tile_depth)
        output_chunks = (pairwise.convolve_maps(chunk, weight, bias).flatten(3).relu() for chunk in hidden_chunks)
        return torch.cat([to_full_precision(chunk).mean(-1) for chunk in output_chunks], 1)

    def _apply_first_layer(self, proxies: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
        """Return the proxy term and the query term of the normalised first convolution.

        Each is [E, n, tiles, H, W, hidden_depth x HIDDEN_CHANNELS].
        """
        if not self.norm1.training:
            weight, shift = pairwise.fold_norm(self.conv1, self.norm1)
            proxy_weight, query_weight = weight.chunk(2, 1)
            bias = shift.repeat(self.hidden_depth)
            return self._convolve_tiles(proxies, proxy_weight, bias), self._convolve_tiles(queries, query_weight)
        proxy_weight, query_weight = self.conv1.weight.chunk(2, 1)
        proxies = self._convolve_tiles(proxies, proxy_weight)
        queries = self._convolve_tiles(queries, query_weight)
        moments = pairwise.compute_pair_moments(pairwise.compute_moments(proxies), pairwise.compute_moments(queries))
        # Exclude the overlaps between tiles, so that each depth slice counts once.
        tile_shape = (self.hidden_depth, HIDDEN_CHANNELS)
        mean, mean_square = (moment.unflatten(-1, tile_shape)[..., 1:-1, :] for moment in moments)
        pair_count = proxies.shape[1] * queries.shape[1]
        scale, shift = pairwise.fold_moments(self.norm1, self.conv1.bias, (mean, mean_square), pair_count)
        scale = scale.repeat(self.hidden_depth).to(queries.dtype)
        shift = shift.repeat(self.hidden_depth).to(queries.dtype)
        return proxies * scale + shift, queries * scale

    def _convolve_tiles(self, maps: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Split the channels of `maps` [E, n, H, W, C] into overlapping tiles, and apply the 3-D `weight` to each."""
        padded = F.pad(maps, (2, 2))
        input_depth = self.hidden_depth + 2
        tiles = [padded[..., start : start + input_depth] for start in range(0, maps.shape[-1], self.tile_depth)]
        return pairwise.convolve_maps(torch.stack(tiles, 2), _build_banded_weight(weight, self.hidden_depth), bias)

    def _normalize_and_average(self, chunks: list[Tensor]) -> Tensor:
        """Apply the second norm in training, the ReLU and the mean to `chunks`, each [E, n, way, values]."""
        with torch.set_grad_enabled(torch.is_grad_enabled() and is_reference_mode()):
            chunk_sums = [torch.stack([y.sum(), y.square().sum()]) for y in map(to_full_precision, chunks)]
            sums = torch.stack(chunk_sums).sum(0)
        value_count = sum(chunk.numel() for chunk in chunks)
        mean, mean_square = (sums / value_count).view(2, 1, 1)
        scale, shift = pairwise.fold_moments(self.norm2, self.conv2.bias, (mean, mean_square), value_count)
        if is_reference_mode():
            return torch.cat([(scale * to_full_precision(chunk) + shift).relu().mean(-1) for chunk in chunks], 1)
        variance = (mean_square - mean**2).clamp_min(0) + self.norm2.eps
        return _MeanOfRelu.apply(scale, shift, mean[0], variance[0], *chunks)


def _build_banded_weight(weight: Tensor, depth: int) -> Tensor:
    """Return the 3-D kernels `weight` [out, in, 3, 3, 3] as 2-D kernels [`depth` x out, (`depth` + 2) x in, 3, 3]."""
    depth_first = weight.transpose(1, 2)
    rows = [F.pad(depth_first, (0, 0, 0, 0, 0, 0, offset, depth - 1 - offset)) for offset in range(depth)]
    return torch.cat(rows).flatten(1, 2).contiguous(memory_format=torch.channels_last)


class _MeanOfRelu(torch.autograd.Function):
    """Each pair's mean of relu(scale * y + shift), in full precision, for chunks y of shape [E, n, way, values].

    `scale` and `shift` treat the batch's mean and variance as constants, so `backward` adds the gradient through those.
    """

    @staticmethod
    def forward(ctx: Any, scale: Tensor, shift: Tensor, mean: Tensor, variance: Tensor, *chunks: Tensor) -> Tensor:
        chunk_fractions = []
        chunk_means = []
        for y in map(to_full_precision, chunks):
            relu_mask = _compute_relu_mask(y, scale, shift)
            chunk_fractions.append(relu_mask.mean(-1))
            chunk_means.append(relu_mask.mul_(y).mean(-1))
        active_fractions = torch.cat(chunk_fractions, 1)
        masked_means = torch.cat(chunk_means, 1)
        ctx.save_for_backward(scale, shift, mean, variance, active_fractions, masked_means, *chunks)
        return scale * masked_means + shift * active_fractions

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        require_first_order()
        scale, shift, mean, variance, active_fractions, masked_means, *chunks = ctx.saved_tensors
        grad_scale = (grad_output * masked_means).sum()[None]
        grad_shift = (grad_output * active_fractions).sum()[None]
        # The gradient through the batch statistics is slope * y + offset.
        value_count = sum(chunk.numel() for chunk in chunks)
        slope = -scale * (grad_scale - mean * grad_shift) / (variance * value_count)
        offset = -scale * grad_shift / value_count - slope * mean
        chunk_sizes = [chunk.shape[1] for chunk in chunks]
        direct_grads = (grad_output * scale / chunks[0].shape[-1])[..., None].split(chunk_sizes, 1)
        grad_chunks = [
            _compute_relu_mask(y, scale, shift).mul_(direct_grad).add_(offset).addcmul_(y, slope).to(chunks[0].dtype)
            for y, direct_grad in zip(map(to_full_precision, chunks), direct_grads, strict=True)
        ]
        return grad_scale, grad_shift, None, None, *grad_chunks


def _compute_relu_mask(y: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Return 1 where `scale` * `y` + `shift` is positive and 0 elsewhere, in the dtype of `y`, since bool is slow."""
    return (y * scale).gt_(-shift)
