"""Tests of DN4 and its neighbour search."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fsl_train.models.methods import dn4
from fsl_train.models.methods.dn4 import DN4
from tests.references.agreement import assert_matches_reference, build_model, count_parameters
from tests.references.dn4 import build_reference_network


def build_head_and_episodes(k=3, position_count=49):
    torch.manual_seed(0)
    support = F.normalize(torch.randn(2, 3, 2, position_count, 16), dim=-1)
    query = F.normalize(torch.randn(2, 4, position_count, 16), dim=-1)
    return DN4(DN4.Options(k=k), (16, position_count, 1), 3, 2).eval(), support, query


def test_parameter_count():
    assert count_parameters(build_model("dn4")) == 112_832


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("size", "options"), [(16, {"k": 1}), (28, {}), (8, {"k": 20}), (12, {"scale": 9})])
def test_matches_reference(training, size, options, monkeypatch):
    monkeypatch.setitem(dn4.DISTANCES_PER_CHUNK, "cpu", 1)
    assert_matches_reference(build_model("dn4", size, **options).train(training), build_reference_network, size)


@pytest.mark.parametrize(("size", "k"), [(24, 3), (8, 6)])
def test_unequal_classes_match_reference_on_valid_supports(size, k):
    assert_matches_reference(
        build_model("dn4", size, k=k).eval(), build_reference_network, size, sizes=[[3, 1, 2], [1, 1, 2]]
    )


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    row_count=st.integers(1, 3000),
    k=st.integers(1, 12),
    distinct_value_count=st.sampled_from([2, 50, 16512]),
    dtype=st.sampled_from([torch.int16, torch.float32]),
)
def test_search_matches_sorting_with_any_number_of_ties(row_count, k, distinct_value_count, dtype):
    torch.manual_seed(row_count)
    values = torch.randint(distinct_value_count, (dn4._compute_padded_row_count(row_count, k), 5)).to(dtype)
    indices = dn4._find_smallest_rows(values, k)
    assert torch.equal(values.gather(0, indices).sort(0).values, values.sort(0).values[:k])
    assert indices.sort(0).values.diff(dim=0).all()


@pytest.mark.parametrize("case", ["random", "negative cosines", "queries equal supports"])
def test_bf16_is_close_to_fp32(case):
    head, support, query = build_head_and_episodes()
    if case == "negative cosines":
        support = support.abs()
        query = -query.abs()
    elif case == "queries equal supports":
        query = support.flatten(1, 2)
    with torch.autocast("cpu", torch.bfloat16):
        bf16_logits = head(support.bfloat16(), query.bfloat16())
    torch.testing.assert_close(bf16_logits, head(support, query), rtol=0, atol=0.15)


def test_evaluation_mode_is_twice_differentiable():
    head, support, query = build_head_and_episodes(k=2, position_count=2)
    inputs = [descriptors[:1, :2].double().requires_grad_() for descriptors in (support, query)]
    assert torch.autograd.gradgradcheck(head, inputs)


@pytest.mark.parametrize("k", [3, 7, 20])
def test_exported_graph_accepts_any_query_count(k):
    head, support, query = build_head_and_episodes(k, position_count=5)
    mask = torch.arange(2) < torch.tensor([[2, 1, 2], [1, 1, 2]])[..., None]
    shapes = (None, {1: torch.export.Dim("queries")}, None)
    exported = torch.export.export(head, (support, query[:, :2].clone(), mask), dynamic_shapes=shapes).module()
    torch.testing.assert_close(exported(support, query, mask), head(support, query, mask))
