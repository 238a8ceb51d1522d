"""RelationNet's learned comparison of two feature maps, which CTM and one ablation of ProxyNet also use."""

from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsl_train.models.layers import pairwise
from fsl_train.models.layers.conv_block import ConvBlock
from fsl_train.models.layers.functional import FeatureShape
from fsl_train.ops.heads import RELATION_INPUT_SIZE, convolve_relation_pairs, should_fuse_relation
from fsl_train.runtime.precision import disable_autocast, to_full_precision

MIN_UNPADDED_SIZE = 10  # a smaller map would be empty after two unpadded, pooled blocks


class RelationModule(nn.Module):
    """Two convolution blocks and two linear layers over a class's map concatenated with a query's."""

    def __init__(self, feature_shape: FeatureShape) -> None:
        super().__init__()
        channels, height, width = feature_shape
        self.padding = 1 if min(height, width) < MIN_UNPADDED_SIZE else 0
        first_has_pool, height, width = _plan_block(height, width, self.padding)
        second_has_pool, height, width = _plan_block(height, width, self.padding)
        self.first = ConvBlock(2 * channels, channels, first_has_pool, self.padding)
        self.second = ConvBlock(channels, channels, second_has_pool, self.padding)
        self.linear = nn.Sequential(nn.Linear(channels * height * width, 8), nn.ReLU(), nn.Linear(8, 1))

    def forward(self, classes: Tensor, queries: Tensor) -> Tensor:
        """Return the scores [E, n, way, groups] for `classes` [E, way, groups, H, W, C] and `queries` [E, n, H, W, C].

        In training, the pairs of each group form one batch for the norms.
        """
        if self.first.norm.training:
            return self._score_with_batch_statistics(classes, queries)
        maps = classes.flatten(1, 2)
        if not self.second.norm.training and should_fuse_relation(maps, queries, self.second.conv.weight):
            scores = self._score_with_fused_kernel(maps, queries)
        else:
            scores = self._score_with_running_statistics(maps, queries)
        return scores.unflatten(2, classes.shape[1:3])

    def _score_with_batch_statistics(self, classes: Tensor, queries: Tensor) -> Tensor:
        conv = self.first.conv
        classes, queries = self._convolve_separately(classes, queries, conv.weight)
        query_moments = pairwise.compute_moments(queries)
        pair_count = classes.shape[1] * queries.shape[1]
        scores = []
        for group in classes.unbind(2):
            moments = pairwise.compute_pair_moments(pairwise.compute_moments(group), query_moments)
            scale, shift = pairwise.fold_moments(self.first.norm, conv.bias, moments, pair_count)
            scale = scale.to(queries.dtype)
            shift = shift.to(queries.dtype)
            group = group * scale + shift
            chunks = pairwise.split_queries(queries * scale, group)
            pooled = [self._pool_pairs(pairwise.sum_pairs(chunk, group)) for chunk in chunks]
            scores.append(self._apply_output_layers(torch.cat(pooled, 1).relu_()))
        return torch.stack(scores, -1)

    def _score_with_running_statistics(self, classes: Tensor, queries: Tensor) -> Tensor:
        first = pairwise.fold_norm(self.first.conv, self.first.norm)
        classes, queries = self._convolve_separately(classes, queries, *first)
        classes = self._stack_window_corners(classes)
        queries = self._stack_window_corners(queries)
        scores = []
        # Pooling as the maximum of four sums avoids the indices that max_pool2d writes.
        for chunk in pairwise.split_queries(queries, classes[:, :, 0]):
            corner_sums = map(pairwise.sum_pairs, chunk.unbind(2), classes.unbind(2), strict=True)
            pooled = reduce(torch.maximum, corner_sums)
            scores.append(self._apply_output_layers(pooled.relu()))
        return torch.cat(scores, 1)

    def _score_with_fused_kernel(self, classes: Tensor, queries: Tensor) -> Tensor:
        # The two pools discard whatever the other rows and columns contribute.
        classes, queries = (maps[:, :, :RELATION_INPUT_SIZE, :RELATION_INPUT_SIZE] for maps in (classes, queries))
        first, second = (pairwise.fold_norm(block.conv, block.norm) for block in (self.first, self.second))
        pairs = convolve_relation_pairs(*self._convolve_separately(classes, queries, *first), second)
        return self._apply_linear_layers(pairs.movedim(-1, 3).flatten(3))

    def _convolve_separately(
        self, classes: Tensor, queries: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the class term and the query term of the first convolution. The class term includes `bias`."""
        class_weight, query_weight = weight.chunk(2, 1)
        return (
            pairwise.convolve_maps(classes, class_weight, bias, self.padding),
            pairwise.convolve_maps(queries, query_weight, None, self.padding),
        )

    def _pool_pairs(self, pairs: Tensor) -> Tensor:
        """Apply the first block's max pool, if it has one, to `pairs` [E, n, way, H, W, C]."""
        if not self.first.pool:
            return pairs
        pooled = F.max_pool2d(pairs.flatten(0, 2).permute(0, 3, 1, 2), 2)
        return pooled.permute(0, 2, 3, 1).unflatten(0, pairs.shape[:3])

    def _stack_window_corners(self, maps: Tensor) -> Tensor:
        """Return `maps` [E, n, H, W, C] as [E, n, corner of the pooling window, H / 2, W / 2, C]."""
        if not self.first.pool:
            return maps.unsqueeze(2)
        height, width = (size // 2 * 2 for size in maps.shape[2:4])
        return torch.stack([maps[:, :, top:height:2, left:width:2] for top in (0, 1) for left in (0, 1)], 2)

    def _apply_output_layers(self, pairs: Tensor) -> Tensor:
        """Return the scores [E, n, way] for `pairs` [E, n, way, H, W, C], which are the first block's output."""
        vectors = self.second(pairs.flatten(0, 2).permute(0, 3, 1, 2)).flatten(1)
        return self._apply_linear_layers(vectors).view(pairs.shape[:3])

    def _apply_linear_layers(self, vectors: Tensor) -> Tensor:
        """Return the scores [...] for `vectors` [..., D], which are the second block's output."""
        with disable_autocast(vectors):
            return self.linear(to_full_precision(vectors)).squeeze(-1)


def _plan_block(height: int, width: int, padding: int) -> tuple[bool, int, int]:
    """Return whether a block can pool an input of `height` x `width`, and the height and width of its output."""
    height, width = (size - 2 + 2 * padding for size in (height, width))
    if min(height, width) < 2:
        return False, height, width
    return True, height // 2, width // 2
