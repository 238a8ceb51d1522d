"""Deep nearest neighbour neural network: Li et al. (2019), arXiv:1903.12290.

Of all the cosines between a query's descriptors and a class's, only k per descriptor contribute to the logit. So the
neighbour search runs in chunks and without gradients, and the logit is computed from the neighbours alone.
"""

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat
from torch import Tensor

from fsl_train.models.backbones.base import Variant
from fsl_train.models.methods.base import Method
from fsl_train.ops.heads import should_fuse_neighbor_search, sum_nearest_cosines
from fsl_train.ops.reference_mode import is_reference_mode, require_first_order
from fsl_train.runtime.precision import disable_autocast, to_full_precision
from pipeline.utils.config import BaseConfig

DISTANCES_PER_CHUNK = {"cpu": 2**21, "cuda": 2**28}
COLUMN_ALIGNMENT = 128  # reductions along a column are vectorised over this many columns
GROUP_SIZE = 8  # each level of the search divides the row count by this factor
MAX_DIRECT_ROWS = 64  # up to this many rows are searched without grouping
PADDING_DISTANCE = 4.0  # exceeds every real distance, since 1 - cosine is at most 2
ROW_INDEX_BITS = 15


class DN4(Method):
    """A head that sums the cosines between each query descriptor and its k nearest descriptors in a class."""

    class Options(BaseConfig):
        """The recipe's [options] table for DN4."""

        k: int = Field(default=3, ge=1, le=1024)  # neighbours per descriptor
        scale: PositiveFloat | None = None  # a logit is this times the mean cosine; by default it is their sum

    variant = Variant(maps=True, bias=False, leak=0.2)
    mixed_precision = True
    supports_cuda_graph = True
    cost = 3.0

    def prepare(self, features: Tensor) -> Tensor:
        """Return the unit descriptors [n, positions, C] of `features` [n, C, H, W]."""
        return F.normalize(to_full_precision(features).flatten(2).mT, dim=2).to(features.dtype)

    def forward(self, support: Tensor, query: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the image-to-class similarities of `query` to the classes of `support` under `mask`."""
        if mask is None:
            mask = torch.ones_like(support[..., 0, 0], dtype=torch.bool)
        valid_mask = mask[..., None].expand(support.shape[:4]).flatten(2)
        class_descriptors = support.flatten(2, 3).where(valid_mask[..., None], 0)
        with disable_autocast(query):
            if torch.compiler.is_exporting():  # an exported graph cannot loop over a dynamic number of queries
                logits = self._score_densely(class_descriptors, valid_mask, query)
            else:
                episodes = zip(class_descriptors, valid_mask, query, strict=True)
                logits = torch.stack([self._score_episode(*episode) for episode in episodes])
        if self.options.scale is None:
            return logits
        return logits * (self.options.scale / (self.options.k * query.shape[2]))

    def _score_episode(self, class_descriptors: Tensor, valid_mask: Tensor, query: Tensor) -> Tensor:
        """Return cosine sums [queries, way] for `class_descriptors` [way, n, C] and `query` [queries, positions, C]."""
        if should_fuse_neighbor_search(class_descriptors, query, self.options.k):
            return sum_nearest_cosines(class_descriptors, valid_mask, query, self.options.k)
        # A class with fewer than k descriptors gets padding as its other neighbours, which is zero and adds nothing.
        row_count = class_descriptors.shape[1]
        padding = _compute_padded_row_count(row_count, self.options.k) - row_count
        class_descriptors = F.pad(class_descriptors, (0, 0, 0, padding))
        valid_mask = F.pad(valid_mask, (0, padding))
        neighbor_indices = _find_nearest_neighbors(class_descriptors, valid_mask, query.flatten(0, 1), self.options.k)
        query = to_full_precision(query).flatten(1)
        logits = []
        for descriptors, indices in zip(to_full_precision(class_descriptors), neighbor_indices, strict=True):
            neighbor_sums = self._sum_neighbors(descriptors, indices)
            logits.append(torch.linalg.vecdot(query, neighbor_sums.view_as(query)))
        return torch.stack(logits, 1)

    def _sum_neighbors(self, descriptors: Tensor, indices: Tensor) -> Tensor:
        """Return the sums [m, C] of the rows of `descriptors` [n, C] that `indices` [m, k] selects."""
        if torch.is_grad_enabled() and (not self.training or is_reference_mode()):
            return F.embedding(indices, descriptors).sum(1)  # slower, but twice differentiable
        sums = F.embedding_bag(indices, descriptors, mode="sum")
        if sums.requires_grad:
            sums.register_hook(lambda _: require_first_order())
        return sums

    def _score_densely(self, class_descriptors: Tensor, valid_mask: Tensor, query: Tensor) -> Tensor:
        """Return the cosine sums [E, queries, way] from the full tensor of cosines, without loops."""
        padding_cosine = 1 - PADDING_DISTANCE
        cosines = torch.einsum("eqpc,ewnc->eqwpn", query, class_descriptors)
        cosines = cosines.where(valid_mask[:, None, :, None], padding_cosine)
        top_cosines = cosines.topk(min(self.options.k, class_descriptors.shape[2])).values
        return top_cosines.where(top_cosines > padding_cosine, 0).sum((3, 4))


@torch.no_grad()
def _find_nearest_neighbors(class_descriptors: Tensor, valid_mask: Tensor, query_descriptors: Tensor, k: int) -> Tensor:
    """Return the indices [way, m, k] of the `class_descriptors` [way, n, C] nearest to `query_descriptors` [m, C]."""
    # With one more channel the product is 1 - cosine. That is never negative, and bf16 is most precise near zero.
    offsets = torch.where(valid_mask, 1, PADDING_DISTANCE).to(class_descriptors.dtype)
    class_descriptors = torch.cat([-class_descriptors, offsets[..., None]], 2)
    query_descriptors = F.pad(query_descriptors, (0, 1), value=1)
    max_distances = DISTANCES_PER_CHUNK["cuda" if class_descriptors.is_cuda else "cpu"]
    chunk_size = COLUMN_ALIGNMENT * max(1, max_distances // (COLUMN_ALIGNMENT * class_descriptors.shape[1]))
    chunks = query_descriptors.split(chunk_size)
    return torch.stack(
        [torch.cat([_search_chunk(descriptors, chunk, k) for chunk in chunks]) for descriptors in class_descriptors]
    )


def _search_chunk(descriptors: Tensor, chunk: Tensor, k: int) -> Tensor:
    """Return the indices [m, k] of the `descriptors` [n, C + 1] with the smallest products with `chunk` [m, C + 1]."""
    distances = descriptors @ chunk.T
    if distances.dtype == torch.bfloat16:
        # Non-negative bf16 values are ordered like their bit patterns, and integers compare several times faster.
        distances = distances.view(torch.int16)
    return _find_smallest_rows(distances, k).T


def _compute_padded_row_count(row_count: int, k: int) -> int:
    """Return the smallest count, at least `row_count`, that `_find_smallest_rows` divides evenly at every level."""
    if row_count <= max(MAX_DIRECT_ROWS, GROUP_SIZE * k):
        return max(row_count, k)
    group_count = -(-row_count // GROUP_SIZE)
    return GROUP_SIZE * _compute_padded_row_count(group_count, k)


def _find_smallest_rows(values: Tensor, k: int) -> Tensor:
    """Return the row indices [k, m] of the `k` smallest values in each column of `values` [n, m].

    The search is recursive, since those values lie in the `k` groups of rows with the smallest minima.
    """
    if len(values) <= max(MAX_DIRECT_ROWS, GROUP_SIZE * k):
        return _find_smallest_rows_directly(values, k)
    groups = values.unflatten(0, (GROUP_SIZE, -1))
    group_indices = _find_smallest_rows(groups.amin(0), k)
    candidates = groups.gather(1, group_indices.expand(GROUP_SIZE, -1, -1)).transpose(0, 1).flatten(0, 1)
    candidate_indices = _find_smallest_rows_directly(candidates, k)
    return candidate_indices % GROUP_SIZE * groups.shape[1] + group_indices.gather(0, candidate_indices // GROUP_SIZE)


def _find_smallest_rows_directly(values: Tensor, k: int) -> Tensor:
    if values.dtype != torch.int16:
        return values.topk(k, 0, largest=False, sorted=False).indices
    # With the row index in the low bits of a key, one minimum finds both value and row, ten times faster than topk.
    row_indices = torch.arange(len(values), dtype=torch.int32, device=values.device)[:, None]
    # Rounding can make a distance slightly negative.
    keys = row_indices.add(values.clamp_min(0).int(), alpha=2**ROW_INDEX_BITS)
    minima = [keys.amin(0)]
    while len(minima) < k:
        # Setting a high bit excludes the previous minimum.
        keys.add_(torch.eq(keys, minima[-1], out=torch.empty_like(keys)), alpha=2 ** (2 * ROW_INDEX_BITS))
        minima.append(keys.amin(0))
    return (torch.stack(minima) & (2**ROW_INDEX_BITS - 1)).long()
