"""Tests of the relation module."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from fsl_train.models.layers.relation import RelationModule
from tests.helpers.relation_checks import get_running_statistics, randomize_norms
from tests.references.relationnet import ReferenceRelationModule


@settings(derandomize=True, deadline=None, max_examples=25)
@given(height=st.integers(1, 13), width=st.integers(1, 13), episode_count=st.integers(1, 3), training=st.booleans())
def test_relation_module_matches_reference_at_any_shape(height, width, episode_count, training):
    """The norms treat all entries of the episode dimension, such as an episode's role swaps, as one batch."""
    torch.manual_seed(0)
    module = randomize_norms(RelationModule((6, height, width))).train(training)
    reference = ReferenceRelationModule(module).train(training)
    classes = torch.randn(episode_count, 3, 6, height, width, dtype=torch.float64)
    queries = torch.randn(episode_count, 2, 6, height, width, dtype=torch.float64)
    pairs = torch.cat(torch.broadcast_tensors(classes[:, None], queries[:, :, None]), 3)
    scores = module(classes.movedim(2, -1).unsqueeze(2), queries.movedim(2, -1))
    assert_close(scores.flatten(), reference.layers(pairs.flatten(0, 2)).flatten())
    assert_close(get_running_statistics(module), get_running_statistics(reference))
