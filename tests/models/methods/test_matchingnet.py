"""Tests of MatchingNet."""

import pytest
import torch
import torch.nn.functional as F

from fsl_train.models.methods.matchingnet import MatchingNet
from tests.references.agreement import assert_matches_reference, build_model, count_parameters
from tests.references.matchingnet import build_reference_network


def build_reference_with_eval_backbone(model):
    reference = build_reference_network(model)
    reference.backbone.eval()
    return reference


def run_forward_backward(head, support, query, use_bf16):
    with torch.autocast("cpu", torch.bfloat16, enabled=use_bf16):
        logits = head(support, query)
    loss = head.loss(logits, torch.zeros(query.shape[:2], dtype=torch.long)).sum()
    return logits, torch.autograd.grad(loss, list(head.parameters()))


def test_parameter_count():
    backbone = build_model("matchingnet").backbone
    with torch.device("meta"):
        assert count_parameters(backbone, MatchingNet(MatchingNet.Options(), (64, 5, 5), 5, 5)) == 71_831_488
        assert count_parameters(backbone, MatchingNet(MatchingNet.Options(), (64, 14, 14), 5, 5)) == 71_831_488


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("size", "options"), [(16, {}), (32, {"scale": 7})])
def test_matches_reference(training, size, options):
    assert_matches_reference(build_model("matchingnet", size, **options).train(training), build_reference_network, size)


@pytest.mark.parametrize("training", [True, False])
def test_unequal_classes_match_reference_on_valid_supports(training):
    model = build_model("matchingnet").train(training)
    model.backbone.eval()
    assert_matches_reference(model, build_reference_with_eval_backbone, sizes=[[3, 1, 2], [1, 1, 2]])


def test_second_backward_pass_gives_same_gradients():
    head = MatchingNet(MatchingNet.Options(scale=3), (6, 1, 1), 3, 2)
    loss = head(torch.randn(2, 3, 2, 6), torch.randn(2, 4, 6)).sum()
    first_gradients = torch.autograd.grad(loss, list(head.parameters()), retain_graph=True)
    second_gradients = torch.autograd.grad(loss, list(head.parameters()), retain_graph=True)
    torch.testing.assert_close(first_gradients, second_gradients)


def test_evaluation_mode_is_twice_differentiable():
    torch.manual_seed(0)
    head = MatchingNet(MatchingNet.Options(scale=3), (3, 1, 1), 2, 2).double().eval()
    inputs = [torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in [(1, 2, 2, 3), (1, 2, 3)]]
    assert torch.autograd.gradgradcheck(head, inputs)


def test_bf16_is_close_to_fp32():
    torch.manual_seed(0)
    head = MatchingNet(MatchingNet.Options(), (64, 1, 1), 3, 2)
    support = torch.rand(2, 3, 2, 64)
    query = torch.rand(2, 8, 64)
    fp32_logits, fp32_gradients = run_forward_backward(head, support, query, use_bf16=False)
    bf16_logits, bf16_gradients = run_forward_backward(head, support, query, use_bf16=True)
    assert 0 < (fp32_logits - bf16_logits).abs().max() < 0.2
    for expected, actual in zip(fp32_gradients, bf16_gradients, strict=True):
        assert F.cosine_similarity(expected.flatten(), actual.flatten(), 0) > 0.99
