"""Tests of FRN."""

import pytest
import torch

from tests.references.agreement import assert_matches_reference, build_model, count_parameters
from tests.references.frn import build_reference_network


def test_head_adds_three_parameters():
    assert count_parameters(build_model("frn")) == 113_088 + 3


@pytest.mark.parametrize(("training", "class_sizes"), [(True, None), (False, None), (False, [[3, 1, 2], [1, 1, 2]])])
@pytest.mark.parametrize("options", [{}, {"unit": False, "scale": 1, "ridge": 0.5}])
def test_matches_reference(training, class_sizes, options):
    model = build_model("frn", 32, **options).train(training)
    model.head.log_gains.data = torch.tensor([0.3, -0.2, 0.1])
    assert_matches_reference(model, build_reference_network, 32, class_sizes)
