"""Tests of training on a GPU: agreement with the CPU, determinism and resuming."""

from pathlib import Path

import pytest
import torch

import fewshard
from fsl_train.models.backbones import BACKBONES
from fsl_train.models.methods import METHODS
from fsl_train.runtime.device import create_device_config
from tests.helpers.loaders import parametrize_loaders
from tests.helpers.runs import SMALL_RUN, assert_same_run, load_weights, train_until_crash
from tests.helpers.steps import build_step_components, build_train_step

pytestmark = pytest.mark.gpu


def compute_weight_changes(store, device, execution, optimizer="sgd", precision="fp32", method="protonet"):
    """Return the change in each tensor of the state dict after five steps, on different episodes and rates."""
    model, stage, _ = build_step_components(
        store, method=method, execution=execution, optimizer=optimizer, momentum=0.9
    )
    initial_weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    train_step = build_train_step(model.to(device), stage, store, create_device_config(device, precision))
    batches = fewshard.episodes(store, way=3, shot=2, query=4, steps=5, per_step=3, device=device)
    for step, batch in enumerate(batches, 1):
        train_step(batch, lr=1e-5 * step)
    assert train_step.is_captured == (execution == "captured")
    return {name: tensor.cpu() - initial_weights[name] for name, tensor in model.state_dict().items()}


def load_kernels(run_directory):
    """Return the convolution kernels of last.pt in `run_directory`, as one vector."""
    weights = load_weights(Path(run_directory, "last.pt"))
    return torch.cat([tensor.flatten().cpu() for tensor in weights.values() if tensor.ndim == 4])


@pytest.mark.parametrize("execution", ["serial", "batched", "captured"])
def test_steps_match_cpu(store, monkeypatch, execution):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    actual_changes = compute_weight_changes(store, "cuda", execution)
    for name, expected in compute_weight_changes(store, "cpu", "serial").items():
        assert (actual_changes[name] - expected).double().norm() <= 0.02 * expected.double().norm() + 1e-6, name


@pytest.mark.parametrize(
    ("method", "optimizer"),
    [*((name, "adam") for name in METHODS.built_in if name != "baseline++"), ("protonet", "sgd"), ("protonet", "muon")],
)
def test_cuda_graph_is_bit_identical_to_eager_execution(store, method, optimizer):
    actual = compute_weight_changes(store, "cuda", "captured", optimizer, "bf16", method)
    expected = compute_weight_changes(store, "cuda", "batched", optimizer, "bf16", method)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"recipe": "miniimagenet-fast", "settings": {"images.size": 32}},
        {"recipe": "miniimagenet-fast", "settings": {"images.size": 32, "execution": "serial"}},
        {"recipe": "omniglot-fast"},
        *({"method": name, "settings": {"images.size": 84}} for name in METHODS.built_in),
        *({"method": "protonet", "backbone": name, "settings": {"images.size": 84}} for name in BACKBONES.built_in),
    ],
    ids=lambda options: options.get("backbone") or options.get("method") or options["recipe"],
)
def test_run_resumes_exactly_and_evaluates_as_on_cpu(store, monkeypatch, caplog, options):
    options = options | {"steps": 16, "device": "cuda"}
    checkpoint = fewshard.train(store, out="uninterrupted", **options).checkpoint
    train_until_crash(7, store, out="resumed", **options)
    fewshard.train(out="resumed", resume=True)
    assert_same_run("uninterrupted", "resumed")
    assert "Could not capture" not in caplog.text

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    actual = fewshard.evaluate(checkpoint, episodes=20, device="cuda", precision="fp32")
    expected = fewshard.evaluate(checkpoint, episodes=20, device="cpu", precision="fp32")
    assert actual.accuracy == pytest.approx(expected.accuracy, abs=1)


@pytest.mark.parametrize("optimizer", ["sgd", "muon"])
@pytest.mark.parametrize(("first_device", "second_device"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_run_resumes_on_other_device_type(store, monkeypatch, first_device, second_device, optimizer):
    # Small steps in fp32, since rounding would soon make two typical runs diverge.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    settings = {"optimizer": optimizer, "lr": 1e-5, "precision": "fp32"}
    options = {"method": "protonet", "steps": 12, "settings": settings, **SMALL_RUN}
    train_until_crash(5, store, out="resumed", device=first_device, **options)
    kernels_at_crash = load_kernels("resumed")
    fewshard.train(out="resumed", resume=True, device=second_device)
    expected = load_kernels(fewshard.train(store, **options).run)
    assert (load_kernels("resumed") - expected).norm() < 0.1 * (expected - kernels_at_crash).norm()


@parametrize_loaders
def test_frozen_episodes_train_identically_to_store(store, name):
    options = {"method": "protonet", "steps": 8, "loader": name, "device": "cuda", **SMALL_RUN}
    fewshard.freeze(store, out="shards", split="train", episodes=8, with_images=name != "zarr", **SMALL_RUN)
    sampled_result = fewshard.train(store, **options)
    frozen_result = fewshard.train(store, frozen=[Path("shards")], **options)
    assert_same_run(sampled_result.run, frozen_result.run)


@pytest.mark.parametrize(
    ("headroom_fraction", "description"), [(0.5, "zarr, resident on cuda"), (0, "zarr, memory-mapped")]
)
def test_pixels_are_cached_on_gpu_only_with_memory_headroom(store, cli, monkeypatch, headroom_fraction, description):
    monkeypatch.setattr("fsl_train.training.memory.HEADROOM_FRACTION", headroom_fraction)
    options = ["--steps", 2, "--device", "cuda", "--set", "execution=serial"]
    exit_code, _, stderr = cli("train", "--store", store.path, *options)
    assert exit_code == 0
    assert f"Loader: {description}" in stderr
