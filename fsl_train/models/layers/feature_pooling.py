"""Mean, grid and covariance pooling of a feature map. All three give more weight to the centre of the image."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PoolingKind = Literal["mean", "layout", "covariance"]

OUTPUT_NORMS = {"mean": 1, "layout": 1, "covariance": 2**0.5}
RADIAL_DECAY = 0.85  # a position has weight exp(-RADIAL_DECAY * r^2), where r is 1 at the midpoints of the edges
GRID_SIZE = 3  # cells per axis
MAX_COVARIANCE_CHANNELS = 128  # all channel pairs of a ResNet would take a megabyte per image


class FeaturePooling(nn.Module):
    """A layer that concatenates the poolings named in `kinds`, for feature maps with `channels` channels."""

    triu_indices: Tensor

    def __init__(self, kinds: Sequence[PoolingKind], channels: int) -> None:
        super().__init__()
        self.kinds = kinds
        if "covariance" in kinds:
            channels = min(channels, MAX_COVARIANCE_CHANNELS)
            rows, columns = torch.triu_indices(channels, channels)
            self.register_buffer("triu_indices", rows * channels + columns, persistent=False)
            # Without standardisation, the covariances of all images would be very similar.
            self.standardise = nn.BatchNorm1d(len(rows), eps=1e-3, affine=False)

    def forward(self, maps: Tensor) -> Tensor:
        """Return the concatenated poolings [n, D] of `maps` [n, C, H, W], each scaled to its norm in OUTPUT_NORMS."""
        poolings = {"mean": self.compute_mean, "layout": self.compute_grid_means, "covariance": self.compute_covariance}
        return torch.cat([OUTPUT_NORMS[kind] * F.normalize(poolings[kind](maps), dim=1) for kind in self.kinds], 1)

    def compute_mean(self, maps: Tensor) -> Tensor:
        """Return the weighted spatial mean [n, C] of `maps` [n, C, H, W]."""
        return maps.flatten(2) @ _compute_position_weights(maps, 1)[0]

    def compute_grid_means(self, maps: Tensor) -> Tensor:
        """Return the weighted means of `maps` [n, C, H, W] in each grid cell, as [n, C x cells]."""
        return (maps.flatten(2) @ _compute_position_weights(maps, GRID_SIZE).T).flatten(1)

    def compute_covariance(self, maps: Tensor) -> Tensor:
        """Return the standardised upper triangle [n, D] of the weighted channel covariance of `maps` [n, C, H, W]."""
        maps = maps[:, :MAX_COVARIANCE_CHANNELS]
        channels = maps.shape[1]
        deviations = maps.flatten(2) - self.compute_mean(maps)[..., None]
        deviations = deviations * _compute_position_weights(maps, 1).sqrt()
        upper_triangle = (deviations @ deviations.mT).flatten(1).index_select(1, self.triu_indices)
        return self.standardise(F.normalize(upper_triangle, dim=1) * channels)


def _compute_position_weights(maps: Tensor, grid_size: int) -> Tensor:
    """Return the weights [`grid_size` squared, H x W] of the positions of `maps`. For a single cell they sum to 1."""
    row_weights, column_weights = (_compute_axis_weights(size, grid_size, maps) for size in maps.shape[2:])
    return (row_weights[:, None, :, None] * column_weights[None, :, None, :]).flatten(2).flatten(0, 1)


def _compute_axis_weights(size: int, grid_size: int, like: Tensor) -> Tensor:
    """Return the weights [`grid_size`, `size`] along one axis, with the dtype and device of `like`."""
    positions = torch.arange(size, device=like.device)
    cells = torch.arange(grid_size, device=like.device)[:, None]
    coordinates = (2 * positions.to(like.dtype) + 1) / size - 1
    weights = (-RADIAL_DECAY * coordinates**2).softmax(0)
    # A position belongs to every cell that it overlaps.
    overlap_mask = ((positions + 1) * grid_size > cells * size) & (positions * grid_size < (cells + 1) * size)
    return weights * overlap_mask * (size / overlap_mask.sum(1, keepdim=True).to(like.dtype))
