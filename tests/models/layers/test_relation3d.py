"""Tests of ProxyNet's 3-D convolutional metric."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from fsl_train.models.layers.relation3d import Relation3d
from tests.helpers.relation_checks import compute_gradients, get_running_statistics, randomize_norms
from tests.references.proxynet import ReferenceRelation3d


@settings(derandomize=True, deadline=None, max_examples=20)
@given(
    depth=st.sampled_from([1, 3, 8, 16, 24, 48]),
    map_size=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    way=st.integers(2, 4),
    query_count=st.integers(1, 4),
    gain=st.sampled_from([-1.5, 0.0, 2.0]),
)
def test_relation3d_matches_conv3d_at_any_shape(depth, map_size, way, query_count, gain):
    torch.manual_seed(0)
    module = randomize_norms(Relation3d(depth))
    module.norm2.weight.data.fill_(gain)
    reference = ReferenceRelation3d(module)
    proxies = torch.randn(way, depth, *map_size, dtype=torch.float64)
    queries = torch.randn(query_count, depth, *map_size, dtype=torch.float64)
    weights = torch.randn(query_count, way, dtype=torch.float64)
    actual = module(proxies.permute(0, 2, 3, 1)[None], queries.permute(0, 2, 3, 1)[None])[0]
    expected = reference(proxies, queries)
    assert_close(actual, expected)
    assert_close(
        compute_gradients((actual * weights).sum(), module), compute_gradients((expected * weights).sum(), reference)
    )
    assert_close(get_running_statistics(module), get_running_statistics(reference))
