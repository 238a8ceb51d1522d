"""Tests of the Triton block against PyTorch's own layers, on a GPU or else on the CPU in Triton's interpreter."""

import copy
import dataclasses
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F

from fsl_train.models.layers.conv_block import ConvBlock
from fsl_train.runtime.device import create_device_config
from tests.helpers.modules import assert_error_within_baseline, randomize_parameters, run_forward_backward
from tests.helpers.steps import build_step_components, build_train_step
from tests.references.backbones import build_reference_block

triton_block = pytest.importorskip("fsl_train.ops.cuda.conv_block", exc_type=ImportError)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []


def generate_noise(*shape):
    """Return reproducible Gaussian noise of `shape` with mean 1."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)) + 1


def run_reference_episodes(block, episodes):
    """Run a reference copy of `block` on each of `episodes`. Return the output, summed gradients and mean buffers."""
    references = [build_reference_block(copy.deepcopy(block).double()) for _ in episodes]
    outputs = [reference(episode) for reference, episode in zip(references, episodes, strict=True)]
    output, *_ = run_forward_backward(references[0], torch.cat(outputs))
    parameter_groups = zip(*(reference.parameters() for reference in references), strict=True)
    buffer_groups = zip(*(reference.buffers() for reference in references), strict=True)
    gradients = [sum(parameter.grad for parameter in group) for group in parameter_groups]
    buffers = [sum(group) / len(episodes) for group in buffer_groups]
    return [output, *gradients, *buffers]


@pytest.mark.parametrize(
    ("in_channels", "out_channels", "sizes", "pool", "padding", "bias", "negative_slope", "episode_count"),
    [
        (3, 64, (12, 10), True, 1, True, 0.0, 1),
        (3, 32, (9, 12), True, 0, False, 0.2, 3),
        (1, 64, (7, 7), False, 1, True, None, 2),
        (16, 64, (11, 8), True, 1, True, 0.0, 2),
        (16, 80, (5, 5), False, 1, False, 0.2, 3),
        (16, 5, (6, 7), True, 0, True, None, 1),
    ],
)
def test_batched_episodes_match_per_episode_reference(
    monkeypatch, in_channels, out_channels, sizes, pool, padding, bias, negative_slope, episode_count
):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(triton_block._KernelLauncher, "programs_per_episode", 2)  # so that each loops several times
    torch.manual_seed(0)
    block = randomize_parameters(ConvBlock(in_channels, out_channels, pool, padding, bias, negative_slope))
    episode_scales = torch.arange(1, episode_count + 1).view(-1, 1, 1, 1, 1)
    images = generate_noise(episode_count, 7, in_channels, *sizes) * episode_scales
    reference_images = images.double().requires_grad_()
    expected = run_reference_episodes(block, reference_images)

    block = block.to(DEVICE)
    x = images.flatten(0, 1).to(DEVICE).requires_grad_(in_channels > 3)
    kernel_slope = 1.0 if negative_slope is None else negative_slope
    output = triton_block.run_triton_block(x, block.conv, block.norm, pool, kernel_slope, episode_count)
    actual = run_forward_backward(block, output.cpu())
    if x.requires_grad:
        actual.append(x.grad)
        expected.append(reference_images.grad.flatten(0, 1))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=5e-4, check_dtype=False, check_device=False)


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [3, 64])
def test_error_in_bf16_is_comparable_to_autocast(channels):
    torch.manual_seed(2)
    block = randomize_parameters(ConvBlock(channels, 64, True)).cuda()
    fp64_reference = build_reference_block(block).double()
    autocast_reference = build_reference_block(block)
    images = F.avg_pool2d(generate_noise(50, channels, 86, 86).cuda() - 1, 3, 1) * 3
    expected = run_forward_backward(fp64_reference, fp64_reference(images.double()).cpu())
    with torch.autocast("cuda", torch.bfloat16):
        output = block(images, episode_count=1)
        autocast_output = autocast_reference(images)
    assert output.grad_fn.next_functions[0][0].name() == "_TritonBlockBackward"
    actual = run_forward_backward(block, output.cpu())
    baseline = run_forward_backward(autocast_reference, autocast_output.cpu())
    for index in (0, 1, 3, 4, 5, 6):  # omits the gradient of conv.bias, which is zero
        assert_error_within_baseline(actual[index], baseline[index], expected[index])


def test_batched_step_with_triton_matches_serial_step(store, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr("fsl_train.ops.dispatch.is_triton_available", lambda _: True)
    spy = Mock(wraps=triton_block.run_triton_block)
    monkeypatch.setattr(triton_block, "run_triton_block", spy)
    model, base_stage, batch = build_step_components(store, per_step=2)
    batch = dataclasses.replace(batch, images=batch.images.to(DEVICE), labels=batch.labels.to(DEVICE))
    state_dicts = []
    for execution in ("serial", "batched"):
        stage = base_stage.replace(execution=execution)
        trained_model = copy.deepcopy(model).to(DEVICE)
        build_train_step(trained_model, stage, store, create_device_config(DEVICE, "fp32"))(batch, lr=0.01)
        state_dicts.append(trained_model.state_dict())
    assert [call.args[-1] for call in spy.call_args_list] == [base_stage.episodes] * 4
    torch.testing.assert_close(*state_dicts, rtol=1e-3, atol=1e-4)
