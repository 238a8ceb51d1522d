"""Parameter groups, learning-rate schedules and optimisers."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from fsl_train.recipes.schema import Stage
from fsl_train.training.optimizers import (
    Muon,
    build_optimizers,
    build_parameter_groups,
    compute_learning_rate,
    load_optimizer_state,
)


@pytest.mark.parametrize(
    ("optimizer", "decay_names", "muon_names"),
    [
        ("adamw", ["stem.weight", "hidden.weight", "classifier.weight"], []),
        ("muon", ["stem.weight", "classifier.weight"], ["hidden.weight"]),
    ],
)
def test_parameter_groups_are_named_and_exclude_frozen_parameters(optimizer, decay_names, muon_names):
    model = nn.Module()
    model.stem = nn.Conv2d(3, 8, 3, bias=False)
    model.frozen = nn.Conv2d(8, 8, 3).requires_grad_(False)
    model.hidden = nn.Conv2d(8, 8, 3)
    model.classifier = nn.Linear(8, 2)
    names = {parameter: name for name, parameter in model.named_parameters()}
    groups = build_parameter_groups(model, Stage(name="a", steps=1, optimizer=optimizer, weight_decay=0.1))
    actual = [(group["name"], group["weight_decay"], list(map(names.get, group["params"]))) for group in groups]
    assert actual == [
        ("decay", 0.1, decay_names),
        ("no_decay", 0.0, ["hidden.bias", "classifier.bias"]),
        ("muon", 0.1, muon_names),
    ]


def test_linear_schedule_warms_up_holds_and_decays():
    stage = Stage(name="a", steps=100, lr=1, schedule="linear", warmup=0.1, hold=0.5)
    rates = [compute_learning_rate(stage, step, 100, 0) for step in (0, 9, 50, 75, 99)]
    assert rates == pytest.approx([0.1, 1, 1, 0.5, 0.02])


@pytest.mark.parametrize("shape", [(16, 8, 3, 3), (24, 8, 1, 1)])
def test_muon_matches_torch_muon(shape):
    torch.manual_seed(0)
    initial = torch.randn(shape) / 10
    actual = nn.Parameter(initial.clone())
    expected = nn.Parameter(initial.flatten(1).clone())
    settings = {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.5}
    optimizer = Muon(
        [{"params": [actual], "weight_decay": settings["weight_decay"]}], settings["lr"], settings["momentum"]
    )
    reference = torch.optim.Muon([expected], **settings, adjust_lr_fn="match_rms_adamw")
    for _ in range(5):
        actual.grad = torch.randn(shape)
        expected.grad = actual.grad.flatten(1).clone()
        optimizer.step()
        reference.step()
    assert (actual.flatten(1) - expected).norm() < 0.03 * (actual - initial).norm()  # PyTorch's rounds to bf16


@pytest.mark.parametrize(
    ("name", "momentum", "create_reference"),
    [
        ("sgd", 0, torch.optim.SGD),
        ("sgd", 0.8, partial(torch.optim.SGD, momentum=0.8, nesterov=True)),
        ("adam", 0.8, partial(torch.optim.Adam, betas=(0.8, 0.999), fused=True)),
        ("adamw", 0.8, partial(torch.optim.AdamW, betas=(0.8, 0.999), fused=True)),
    ],
)
def test_optimizer_equals_torch_optimizer_and_loads_its_state(name, momentum, create_reference):
    stage = Stage(name="a", steps=1, optimizer=name, lr=0.1, momentum=momentum, weight_decay=0.1)
    actual = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    expected = copy.deepcopy(actual)
    optimizer = build_optimizers(actual, stage)["optimizer"]
    reference = create_reference(build_parameter_groups(expected, stage)[:2], stage.lr)
    for step in range(5):
        inputs = torch.randn(5, 3)
        for model in (actual, expected):
            model.zero_grad()
            (model if step else model[0])(inputs).square().sum().backward()  # one layer has no gradient at first
        optimizer.step()
        reference.step()
        torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(optimizer.state_dict()["state"], reference.state_dict()["state"], rtol=0, atol=0)
        if step == 2:
            optimizer = build_optimizers(actual, stage)["optimizer"]
            load_optimizer_state(optimizer, reference.state_dict(), actual, stage)
