"""Tests of Winograd's convolution against PyTorch's own in fp64."""

import copy
from functools import partial
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fsl_train.models.backbones import BACKBONES
from fsl_train.models.backbones.base import Variant
from fsl_train.models.layers.conv_block import Conv3x3
from fsl_train.ops import conv2d, dispatch
from fsl_train.ops.cpu import winograd
from tests.references.backbones import build_reference_backbone


@pytest.fixture
def winograd_spy(monkeypatch):
    """Select Winograd's algorithm wherever it is supported, and return a mock that records its calls."""
    spy = Mock(wraps=winograd._compute_output)
    monkeypatch.setattr(dispatch, "_is_winograd_faster", lambda *_: True)
    monkeypatch.setattr(winograd, "_compute_output", spy)
    return spy


def assert_tensors_close(actual_tensors, expected_tensors, tolerance=3e-5):
    """Assert equal shapes, and errors of at most `tolerance` times each expected tensor's largest magnitude."""
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert actual.shape == expected.shape
        assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


def compute_output_and_gradients(function, inputs, dtype, second_order=False):
    """Return `function(*inputs)` in `dtype`, and its first or, if `second_order`, second derivatives."""
    inputs = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
    output = function(*inputs)
    gradients = torch.autograd.grad(output.square().sum(), inputs, create_graph=second_order)
    if second_order:
        gradients = torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), inputs)
    return [output.detach(), *gradients]


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    image_count=st.integers(1, 7),
    in_channels=st.sampled_from([16, 48, 64]),
    out_channels=st.sampled_from([16, 32, 80]),
    output_sizes=st.tuples(st.integers(1, 19), st.integers(1, 19)),
    padding=st.sampled_from([0, 1]),
    memory_format=st.sampled_from([torch.channels_last, torch.contiguous_format]),
    thread_count=st.integers(1, 3),
)
def test_outputs_and_gradients_match_torch(
    image_count, in_channels, out_channels, output_sizes, padding, memory_format, thread_count
):
    torch.manual_seed(0)
    height, width = (size + 2 - 2 * padding for size in output_sizes)
    x = torch.randn(image_count, in_channels, height, width).to(memory_format=memory_format)
    weight = torch.randn(out_channels, in_channels, 3, 3).to(memory_format=memory_format)
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        actual = compute_output_and_gradients(
            lambda x, weight: winograd.WinogradConv2d.apply(x, weight, padding), [x, weight], torch.float32
        )
    finally:
        torch.set_num_threads(original_thread_count)
    expected = compute_output_and_gradients(partial(F.conv2d, padding=padding), [x, weight], torch.float64)
    assert_tensors_close(actual, expected)


@pytest.mark.parametrize(("second_order", "max_accumulator_bytes"), [(False, 2**27), (False, 0), (True, 2**27)])
@pytest.mark.parametrize("padding", [0, 1])
def test_bias_second_derivatives_and_accumulator_fallback_match_torch(
    winograd_spy, monkeypatch, second_order, max_accumulator_bytes, padding
):
    monkeypatch.setattr(winograd, "MAX_ACCUMULATOR_BYTES", max_accumulator_bytes)
    torch.manual_seed(0)
    inputs = torch.randn(3, 16, 9, 6), torch.randn(32, 16, 3, 3) / 10, torch.randn(32)
    actual = compute_output_and_gradients(partial(conv2d, padding=padding), inputs, torch.float32, second_order)
    assert winograd_spy.called
    expected = compute_output_and_gradients(partial(F.conv2d, padding=padding), inputs, torch.float64, second_order)
    assert_tensors_close(actual, expected)


def test_images_in_a_batch_are_independent(winograd_spy):
    torch.manual_seed(0)
    x = torch.randn(5, 16, 7, 10)
    weight = torch.randn(16, 16, 3, 3)
    expected = conv2d(x[2:3], weight)
    x[[0, 1, 3, 4]] = torch.nan
    assert torch.equal(conv2d(x, weight)[2:3], expected)
    assert winograd_spy.called


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ["conv4", "pyramid", "resnet10", "resnet12"])
def test_backbones_match_reference(winograd_spy, name, training):
    torch.manual_seed(0)
    network = BACKBONES[name](3, Variant()).train(training)
    images = torch.randn(4, 3, 48, 48)
    expected = build_reference_backbone(network).double()(images.double())
    assert not winograd_spy.called
    assert_tensors_close([network(images)], [expected], tolerance=3e-4)
    assert winograd_spy.call_count >= 3


def test_autocast_disables_winograd_and_does_not_affect_its_backward(winograd_spy):
    x = torch.randn(2, 16, 8, 8, requires_grad=True)
    weight = torch.randn(16, 16, 3, 3, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert conv2d(x, weight).dtype == torch.bfloat16
    assert not winograd_spy.called
    loss = conv2d(x, weight).square().sum()
    expected = torch.autograd.grad(loss, [x, weight], retain_graph=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert all(map(torch.equal, torch.autograd.grad(loss, [x, weight]), expected, strict=True))


def test_export_records_the_convolution(winograd_spy):
    layer = Conv3x3(16, 16)
    example_input, test_input = torch.randn(2, 2, 16, 8, 8)
    exported = torch.export.export(layer, (example_input,)).module()
    assert_tensors_close([exported(test_input)], [copy.deepcopy(layer).double()(test_input.double())])


def test_conv2d_rejects_mismatched_channels(winograd_spy):
    with pytest.raises(RuntimeError, match="channels"):
        conv2d(torch.randn(2, 32, 8, 8), torch.randn(16, 16, 3, 3))
