"""Tests of Baseline++."""

import pytest
import torch

from fsl_train.models.layers.classifiers import WeightNormClassifier
from fsl_train.models.methods.baseline import BaselinePlusPlus, generate_initial_weights, generate_support_orders
from tests.references.agreement import assert_matches_reference, build_model, count_parameters
from tests.references.baseline import build_reference_network


def test_parameter_count_with_200_class_classifier_matches_paper():
    assert count_parameters(build_model("baseline++", 84), WeightNormClassifier(1600, 200)) == 433_288


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("options", [{}, {"passes": 7, "batch": 3, "lr": 0.5}, {"passes": 3, "batch": 50}])
def test_matches_reference(training, options):
    assert_matches_reference(build_model("baseline++", **options).train(training), build_reference_network)


def test_unequal_classes_match_reference_on_valid_supports():
    assert_matches_reference(
        build_model("baseline++", passes=9, lr=0.3).eval(),
        build_reference_network,
        sizes=[[4, 1, 4], [1, 1, 1], [1, 3, 1]],
    )


@pytest.mark.parametrize("width", [3, 40])
def test_fit_handles_duplicate_supports_and_more_supports_than_dimensions(width):
    model = build_model("baseline++", passes=5, lr=0.3)
    support = torch.randn(4, 1, width, 1, 1, dtype=torch.float64).repeat(1, 3, 1, 1, 1)
    query = torch.randn(6, width, 1, 1, dtype=torch.float64)
    support_embeddings = model.head.prepare(support.flatten(0, 1)).view(1, 4, 3, width)
    query_embeddings = model.head.prepare(query)[None]
    expected = build_reference_network(model).compute_logits(support, query)
    torch.testing.assert_close(model.head(support_embeddings, query_embeddings)[0], expected)


def test_fit_classifies_supports_without_using_torch_rng():
    torch.manual_seed(0)
    head = BaselinePlusPlus(BaselinePlusPlus.Options(), (64, 1, 1), 5, 3)
    support = head.prepare(torch.randn(15, 64, 1, 1))
    rng_state = torch.get_rng_state()
    logits = head(support.view(1, 5, 3, 64), support[None])
    assert torch.equal(logits[0].argmax(1), torch.arange(15) // 3)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_initial_weights_have_distribution_of_linear_layer():
    weights = generate_initial_weights(50, 400)
    expected = torch.nn.Linear(400, 50).weight.detach().double()
    quantiles = torch.linspace(0, 1, 11, dtype=torch.float64)
    torch.testing.assert_close(weights.quantile(quantiles), expected.quantile(quantiles), rtol=0, atol=3e-3)


def test_support_orders_are_distinct_permutations():
    orders = generate_support_orders(100, 25)
    assert torch.equal(orders.sort().values, torch.arange(25).expand(100, -1))
    assert len(orders.unique(dim=0)) == 100
