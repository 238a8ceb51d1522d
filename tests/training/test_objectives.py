"""The losses of a stage's objective."""

import torch

from fsl_train.training.objectives import build_objective
from tests.helpers.steps import build_step_components, compute_reference_loss


def test_swap_roles_averages_loss_over_support_rotations(store):
    model, stage, batch = build_step_components(store, per_step=1, swap_roles=True)
    actual = build_objective(stage, model, store)(model, batch)["loss"]
    embeddings = model.embed_images(batch.images[0])
    by_class = torch.stack([embeddings[batch.labels[0] == label] for label in range(3)])
    labels = torch.cat([torch.arange(3).repeat_interleave(2), torch.arange(3).repeat_interleave(4)])
    losses = []
    for support_indices in ([0, 1], [2, 3], [4, 5]):
        query_indices = [index for index in range(6) if index not in support_indices]
        features = torch.cat([by_class[:, support_indices].flatten(0, 1), by_class[:, query_indices].flatten(0, 1)])
        losses.append(compute_reference_loss(features, labels, 3, 2))
    torch.testing.assert_close(actual, torch.stack(losses).mean())
