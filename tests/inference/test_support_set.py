"""Leave-one-out logits in closed form, against one masked episode for each example."""

import pytest
import torch

from fsl_train.inference.support_set import SupportSet
from fsl_train.models.methods.protonet import ProtoNet
from fsl_train.models.model import FewShotModel
from fsl_train.recipes.schema import Recipe

LABELS = list("abcabcaabda")
GROUPS = [0, 1, 2, 0, 4, 5, 6, 0, 4, 9, 10]


@pytest.mark.parametrize("groups", [GROUPS, []])
@pytest.mark.parametrize("fields", [{"options": {"metric": "cosine"}}, {}, {"method": "simpleshot"}])
def test_closed_form_matches_masked_episodes(store, monkeypatch, fields, groups):
    table = {**fields, "images": store.preprocessing, "stages": [{"name": "a", "steps": 1}]}
    model = FewShotModel(Recipe.parse(table, "the test")).eval()
    embeddings = 3 + torch.randn(len(LABELS), 16, generator=torch.Generator().manual_seed(0))
    support_set = SupportSet(embeddings, LABELS, LABELS, LABELS, groups)
    indices = support_set.find_held_out_indices(model).flip(0)
    monkeypatch.setattr(type(model.head), "test_batch_values", 3 * 16)
    assert model.head.scores_class_means
    actual = support_set.compute_held_out_logits(model, indices)
    monkeypatch.setattr(type(model.head), "scores_class_means", False)
    torch.testing.assert_close(actual, support_set.compute_held_out_logits(model, indices), rtol=1e-5, atol=1e-5)


def test_subclass_does_not_inherit_closed_form():
    class Subclass(ProtoNet):
        pass

    assert not Subclass.scores_class_means
