"""One training step, against reference PyTorch and across execution modes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import fewshard
from fsl_train.models.methods import METHODS
from fsl_train.training.objectives import ClassObjective, EpisodeObjective
from fsl_train.training.step import TrainStep
from tests.helpers.steps import CPU, build_step_components, build_train_step, compute_reference_loss
from tests.references.backbones import build_reference_backbone


def test_step_equals_mean_of_single_episode_reference_steps(store):
    model, stage, batch = build_step_components(store)
    model.double()
    batch.images.data = batch.images.double()
    references = [build_reference_backbone(model.backbone) for _ in range(3)]
    losses = []
    for network, images, labels in zip(references, batch.images, batch.labels, strict=True):
        losses.append(compute_reference_loss(network(images).flatten(1), labels, 3, 2))
        losses[-1].backward()
        torch.optim.SGD(network.parameters(), 0.1).step()

    metrics = build_train_step(model, stage, store)(batch, lr=0.1)

    torch.testing.assert_close(metrics["loss"], torch.stack(losses).mean())
    # This covers the weights, the running statistics and their count of updates.
    reference_tensors = zip(*(network.state_dict().values() for network in references), strict=True)
    for actual, tensors in zip(model.backbone.state_dict().values(), reference_tensors, strict=True):
        torch.testing.assert_close(actual.double(), torch.stack(tensors).double().mean(0))
    assert model.backbone[0].norm.momentum == 0.1


@pytest.mark.parametrize("backbone", ["conv4", "resnet10", "resnet12"])
def test_recomputation_changes_neither_gradients_nor_statistics(store, backbone):
    model, stage, batch = build_step_components(store, per_step=2, backbone=backbone)
    checkpointed = copy.deepcopy(model)
    build_train_step(model, stage, store)(batch, lr=0.01)
    build_train_step(checkpointed, stage.replace(recompute=True), store)(batch, lr=0.01)
    assert checkpointed.gradient_checkpointing
    assert not model.gradient_checkpointing
    torch.testing.assert_close(checkpointed.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        *((method, {}) for method in ("protonet", "proxynet", "relationnet", "frn", "simpleshot")),
        ("protonet", {"swap_roles": True}),
        ("protonet", {"freeze_norm": True}),
        ("protonet", {"backbone": "pyramid"}),
    ],
)
def test_batched_execution_matches_serial_execution(store, method, settings):
    model, stage, batch = build_step_components(store, method=method, **settings)
    batch.images.data = batch.images.double()
    results = []
    for execution in ("serial", "batched"):
        trained = copy.deepcopy(model).double()
        train_step = build_train_step(trained, stage.replace(execution=execution), store)
        results.append([train_step(batch, lr=0.01), train_step(batch, lr=0.01), trained.state_dict()])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("method", ["protonet", "baseline++"])
def test_batched_execution_works_in_bf16_and_captured_needs_gpu(store, method):
    def compute_validation_loss(execution):
        settings = {"execution": execution, "precision": "bf16"}
        result = fewshard.train(store, method=method, episodes=2, steps=1, settings=settings, device="cpu")
        return result.validation["loss"]

    assert compute_validation_loss("batched") == pytest.approx(compute_validation_loss("serial"), rel=0.05)
    with pytest.raises(fewshard.FewshardError, match="needs a GPU"):
        compute_validation_loss("captured")


def test_freeze_norm_keeps_running_statistics_and_trains_affine_parameters(store):
    model, stage, batch = build_step_components(store, freeze_norm=True)
    initial_norm = copy.deepcopy(model.backbone[1].norm)
    build_train_step(model, stage, store)(batch, lr=10.0)
    assert torch.equal(model.backbone[1].norm.running_var, initial_norm.running_var)
    assert not torch.equal(model.backbone[1].norm.weight, initial_norm.weight)


@pytest.mark.parametrize("execution", ["serial", "batched"])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"swap_roles": True},
        {"swap_roles": True, "method": "frn"},
        {"swap_roles": True, "options.summaries": ["mean", "layout", "covariance"]},
    ],
)
def test_step_never_synchronizes_with_device(store, changes, execution):
    """The meta device fails on `.item()` and on a CPU tensor among its own, where a GPU would stall or fail."""
    model, stage, batch = build_step_components(store, execution=execution, **changes)
    meta_batch = batch.map_tensors(lambda tensor: tensor.to("meta"))
    for objective_class in (EpisodeObjective, ClassObjective):
        objective = objective_class(stage, model, 3).to("meta")
        metrics = TrainStep(copy.deepcopy(model).to("meta"), objective, CPU)(meta_batch, lr=0.1)
        assert list(metrics) == ["loss", "accuracy"]
        assert all(value.is_meta and value.ndim == 0 for value in metrics.values())


@pytest.mark.parametrize("method", METHODS)
def test_custom_training_loop_matches_train_step(store, method):
    model, stage, batch = build_step_components(store, method=method)
    batch.images.data = batch.images.double()
    custom_model = copy.deepcopy(model.double()).train()
    build_train_step(model, stage, store)(batch, lr=0.1)
    loss = custom_model.head.loss(custom_model(batch.support, batch.query), batch.query_labels).mean()
    if loss.requires_grad:
        loss.backward()
    torch.optim.SGD(custom_model.parameters(), 0.1).step()
    torch.testing.assert_close(custom_model.state_dict(), model.state_dict())


@pytest.mark.parametrize("method", sorted(set(METHODS) - {"baseline++"}))  # whose fit passes no gradient
def test_second_derivatives_need_reference_ops_and_match_finite_differences(store, method):
    model, _, batch = build_step_components(store, per_step=1, method=method)
    parameters = list(model.double().parameters())
    support = batch.support.double()
    query = batch.query.double()
    initial = parameters_to_vector(parameters).detach()
    direction = F.normalize(torch.randn_like(initial), dim=0)

    def compute_gradient(outputs, create_graph=False):
        gradients = torch.autograd.grad(outputs, parameters, create_graph=create_graph, materialize_grads=True)
        return torch.cat([gradient.flatten() for gradient in gradients])

    def compute_loss():
        return model.head.loss(model(support, query), batch.query_labels).mean()

    with pytest.raises(fewshard.FewshardError, match="use_reference_ops"):
        compute_gradient(compute_loss(), create_graph=True)
    with fewshard.use_reference_ops():
        loss = compute_loss()
    actual = compute_gradient(compute_gradient(loss, create_graph=True) @ direction)
    shifted_gradients = []
    for shift in (1e-8, -1e-8):  # central differences of the fast kernels' own gradient
        vector_to_parameters(initial + shift * direction, parameters)
        shifted_gradients.append(compute_gradient(compute_loss()))
    expected = (shifted_gradients[0] - shifted_gradients[1]) / 2e-8
    assert (actual - expected).norm() < 1e-4 * actual.norm()
