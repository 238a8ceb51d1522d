"""ProtoNet's logits, against their definition and the reference network."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fsl_train.models.methods.protonet import ProtoNet
from tests.references.agreement import assert_matches_reference, build_model
from tests.references.protonet import build_reference_network


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(st.integers(2, 5), st.integers(1, 4), st.sampled_from(["euclidean", "cosine"]), st.sampled_from([0.0, 300.0]))
def test_logits_match_definition(way, shot, metric, offset):
    torch.manual_seed(way * shot)
    support = torch.randn(2, way, shot, 7) + offset
    query = torch.randn(2, 3, 7) + offset
    mask = torch.rand(2, way, shot) > 0.4
    mask[..., 0] = True
    logits = ProtoNet(ProtoNet.Options(metric=metric, scale=2), (7, 1, 1), way, shot)(support, query, mask)
    for episode, index, label in torch.cartesian_prod(*map(torch.arange, logits.shape)):
        prototype = support[episode, label][mask[episode, label]].mean(0)
        vector = query[episode, index]
        if metric == "cosine":
            expected = F.cosine_similarity(vector, prototype, 0)
        else:
            expected = -(vector - prototype).square().sum()
        assert logits[episode, index, label].item() == pytest.approx(2 * expected.item(), abs=2e-3)


@pytest.mark.parametrize(("metric", "expected_scale"), [("cosine", 10), ("euclidean", 1 / 64)])
def test_auto_scale_depends_on_metric(metric, expected_scale):
    assert ProtoNet(ProtoNet.Options(metric=metric, scale="auto"), (64, 5, 5), 5, 5).scale == expected_scale


@pytest.mark.parametrize("class_sizes", [None, [[1, 3, 2]]])
def test_protonet_matches_reference_network(class_sizes):
    assert_matches_reference(build_model("protonet").eval(), build_reference_network, sizes=class_sizes)
