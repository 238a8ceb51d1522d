"""Tests of graph capture, and of the eager steps that follow a failed capture."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import fewshard
from episodes.batch import Batch
from episodes.cuda_runtime import GPU_LOCK
from fsl_train.models.methods import METHODS
from fsl_train.models.methods.protonet import ProtoNet
from fsl_train.runtime import cuda_graph
from fsl_train.runtime.determinism import seed_torch
from fsl_train.runtime.device import create_device_config
from fsl_train.runtime.distributed import SINGLE_PROCESS, DistributedContext
from fsl_train.training.memory import plan_memory
from fsl_train.training.objectives import build_objective
from fsl_train.training.step import TrainStep
from tests.helpers.steps import build_step_components

WARNING = "Could not capture a CUDA graph"


class DropoutHead(ProtoNet):
    supports_cuda_graph = True

    def forward(self, support, query, mask=None):
        return super().forward(support, F.dropout(query, 0.3, self.training), mask)


class SynchronizingHead(DropoutHead):
    supports_cuda_graph = True

    def forward(self, support, query, mask=None):
        logits = super().forward(support, query, mask)
        logits.sum().item()
        return logits


class CopyingHead(DropoutHead):
    supports_cuda_graph = True

    def forward(self, support, query, mask=None):
        return super().forward(support, query, mask) + torch.zeros(1).to(query.device)


def test_failed_capture_is_reported_once_and_every_step_runs_once(monkeypatch, caplog):
    def fail_capture(function):
        with ThreadPoolExecutor() as executor:
            assert not executor.submit(GPU_LOCK.acquire, blocking=False).result()
        assert not gc.isenabled()
        raise RuntimeError("operation not permitted\ndetails")

    stream = Mock(run_eagerly=lambda function: function(), capture_graph=fail_capture)
    monkeypatch.setattr(cuda_graph, "CaptureStream", lambda device: stream)
    function = Mock(side_effect=lambda batch: batch.images.sum())
    runner = cuda_graph.CudaGraphRunner(function, torch.device("cpu"))
    for index, size in enumerate([1] * 4 + [2] * 4):
        values = torch.full((size,), index)
        assert runner(Batch(values, values, values, values, 0, 0)) == index * size
    assert function.call_count == 8
    assert caplog.text.count(WARNING) == 1
    assert "operation not permitted" in caplog.text
    assert gc.isenabled()
    assert not runner.is_captured


def train_on_gpu(store, execution, distributed=SINGLE_PROCESS, **settings):
    """Take five steps with `execution` and `settings`. Return the weights, and whether a graph was replayed."""
    model, stage, _ = build_step_components(store, execution=execution, **settings)
    device_config = create_device_config("cuda")
    stage = plan_memory(model, stage, model.config.images, device_config).stage
    step = TrainStep(model.cuda(), build_objective(stage, model, store), device_config, distributed)
    for index, batch in enumerate(fewshard.episodes(store, way=3, shot=2, query=4, steps=5, per_step=3, device="cuda")):
        seed_torch(0, "step", index)
        step(batch.map_tensors(lambda tensor: tensor[step.rank_slice]), lr=1e-4)
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}, step.is_captured


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings",
    [{"backbone": "resnet12"}, {"backbone": "resnet18"}, {"options.summaries": ["mean", "layout", "covariance"]}],
    ids=str,
)
def test_default_execution_is_a_graph_that_matches_eager_steps(store, settings):
    actual, is_captured = train_on_gpu(store, "auto", **settings)
    assert is_captured
    torch.testing.assert_close(actual, train_on_gpu(store, "batched", **settings)[0], rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("head", [SynchronizingHead, CopyingHead])
def test_training_continues_after_failed_capture(store, monkeypatch, caplog, head):
    monkeypatch.setattr(METHODS, "added", {"faulty": head, "dropout": DropoutHead})
    actual, is_captured = train_on_gpu(store, "auto", method="faulty")
    assert not is_captured
    assert caplog.text.count(WARNING) == 1
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    torch.cuda.empty_cache()
    expected, is_captured = train_on_gpu(store, "auto", method="dropout")
    assert is_captured
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def run_rank(rank, store_path, directory):
    """Train as `rank` of two on the store at `store_path`, and save the weights in `directory`."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{directory}/rendezvous", rank=rank, world_size=2)
    store = fewshard.open_store(store_path)
    results = [train_on_gpu(store, execution, DistributedContext(rank, 2)) for execution in ("auto", "batched")]
    torch.save(results, f"{directory}/rank{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.gpu
def test_two_ranks_on_one_gpu_replay_graphs(store, tmp_path):
    torch.multiprocessing.spawn(run_rank, (store.path, tmp_path), nprocs=2)
    results = [torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2)]
    expected, _ = results[0][1]
    for (actual, is_captured), _ in results:
        assert is_captured
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
