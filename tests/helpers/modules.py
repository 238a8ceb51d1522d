"""Helpers that compare the outputs and gradients of two modules."""

import torch
from torch import nn


def randomize_parameters(module):
    """Randomise the parameters and running statistics of every 2-D batch norm in `module`, and return `module`."""
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.normal_(layer.weight)  # with a negative weight, the max pool selects the minimum input
            nn.init.normal_(layer.bias)
            nn.init.normal_(layer.running_mean, std=0.1)
            nn.init.uniform_(layer.running_var, 0.5, 2)
    return module


def run_forward_backward(module, output):
    """Backpropagate a fixed random projection of `output`. Return `output`, and `module`'s gradients and buffers."""
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    (output * weights).sum().backward()
    return [output.detach(), *(parameter.grad for parameter in module.parameters()), *module.buffers()]


def assert_error_within_baseline(actual, baseline, expected):
    """Assert that the relative error of `actual` from `expected` is not much larger than that of `baseline`."""
    actual_error = (actual - expected).norm() / expected.norm()
    baseline_error = (baseline - expected).norm() / expected.norm()
    assert actual_error < 1.5 * baseline_error + 0.002
