"""Fixtures and assertions for the methods that compare feature maps in pairs."""

from unittest.mock import patch

import torch
from torch import nn
from torch.testing import assert_close

from fsl_train.models.layers import pairwise
from fsl_train.ops.batch_norm import find_batch_norms, update_running_statistics_once
from tests.references.agreement import build_model


def build_relation_model(method, size=12, way=3, shot=2, **options):
    """Return a model of `method` whose default `size`, `way` and `shot` match those of `generate_episodes`."""
    return build_model(method, size, way, shot, **options)


def generate_episodes(size=12, way=3, shot=2, query_count=4, episode_count=1):
    """Return random support and query images of `size` pixels, in fp64."""
    support = torch.randn(episode_count, way, shot, 3, size, size, dtype=torch.float64)
    query = torch.randn(episode_count, query_count, 3, size, size, dtype=torch.float64)
    return support, query


@torch.no_grad()
def randomize_norms(model):
    """Return `model` in fp64 with random batch norms: some gains are negative, and no ReLU is always inactive."""
    for module in model.double().modules():
        if isinstance(module, nn.BatchNorm2d):
            module.weight.uniform_(0.5, 1.5)[1::3].neg_()
            module.bias.uniform_(0.2, 0.6)
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.3, 0.8)
    return model


def get_running_statistics(network):
    return [buffer for name, buffer in network.named_buffers() if "running" in name or "tracked" in name]


def compute_gradients(loss, network, **options):
    return torch.autograd.grad(loss, list(network.parameters()), allow_unused=True, **options)


def assert_matches_in_both_modes(reference_factory, model, support, query, values_per_chunk=1):
    """Assert that `model` matches its reference in logits, loss, gradients and running statistics.

    The comparison runs on `support` and `query`, in training mode and then in evaluation mode.
    """
    reference = reference_factory(randomize_norms(model))
    labels = torch.arange(query.shape[1]) % support.shape[1]
    for training in (True, False):
        model.train(training)
        reference.train(training)
        with patch.dict(pairwise.VALUES_PER_CHUNK, cpu=values_per_chunk):
            logits = model(support, query)
        with update_running_statistics_once(find_batch_norms(reference)):
            expected_logits = reference(support[0], query[0])
        assert expected_logits.std(1).min() > 1e-7
        loss = model.head.loss(logits, labels[None])[0]
        expected_loss = reference.loss(expected_logits, labels)
        assert_close((logits[0], loss), (expected_logits, expected_loss), rtol=1e-8, atol=1e-10)
        assert_close(compute_gradients(loss, model), compute_gradients(expected_loss, reference), rtol=1e-6, atol=1e-9)
        assert_close(get_running_statistics(model), get_running_statistics(reference), rtol=1e-8, atol=1e-10)


def assert_second_derivatives_match(reference_factory, model):
    """Assert that `model` matches its reference in the gradient of the squared gradient norm, in evaluation mode."""
    reference = reference_factory(randomize_norms(model).eval())
    support, query = generate_episodes()
    actual = _compute_second_derivatives(model(support, query), model)
    expected = _compute_second_derivatives(reference(support[0], query[0]), reference)
    assert_close(actual, expected, rtol=1e-6, atol=1e-9)


def _compute_second_derivatives(logits, network):
    gradients = compute_gradients(logits.square().sum(), network, create_graph=True)
    return compute_gradients(sum(gradient.square().sum() for gradient in gradients), network)


def assert_masked_supports_are_ignored(reference_factory, model):
    """Assert that `model` on two masked episodes matches its reference on the valid supports of each.

    The episodes have 2 and 1 valid supports per class, at indices that differ between classes.
    """
    reference = reference_factory(randomize_norms(model).eval())
    support, query = generate_episodes(shot=3, episode_count=2)
    mask = torch.stack([~torch.eye(3, dtype=torch.bool), torch.eye(3, dtype=torch.bool)])
    expected = [reference(support[index][mask[index]].unflatten(0, (3, -1)), query[index]) for index in range(2)]
    assert_close(model(support, query, mask), torch.stack(expected))


def assert_bf16_is_close(model):
    """Assert that under bf16 autocast, `model` gives full-precision logits and gradients close to those in fp32."""
    support, query = (images.float() for images in generate_episodes(size=24, query_count=6))
    fp32_logits, fp32_gradient = _run_forward_backward(model, support, query, use_bf16=False)
    bf16_logits, bf16_gradient = _run_forward_backward(model, support, query, use_bf16=True)
    assert not torch.equal(bf16_logits, bf16_logits.bfloat16().float())
    assert_close(bf16_logits, fp32_logits, rtol=0, atol=0.1)
    assert torch.cosine_similarity(fp32_gradient, bf16_gradient, dim=0) > 0.8


def _run_forward_backward(model, support, query, use_bf16):
    with torch.autocast("cpu", torch.bfloat16, enabled=use_bf16):
        logits = model(support, query)
    labels = torch.arange(query.shape[1])[None] % support.shape[1]
    gradients = compute_gradients(model.head.loss(logits, labels)[0], model)
    return logits, torch.cat([gradient.flatten() for gradient in gradients])
