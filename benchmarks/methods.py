"""Times each method's training step and 600-episode test, beside its reference network and beside easyfsl.

python -m benchmarks.methods --store stores/miniimagenet
"""

import argparse
import contextlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fewshard
from benchmarks.tools import DEFAULT_OPENMP_ENVIRONMENT, describe_machine, format_markdown_table, measure_process
from episodes.batch import Batch
from episodes.draws import Augment
from episodes.loaders import open_loader
from episodes.loaders.base import Loader
from episodes.sampler import ClassBatchSampler, EpisodeSampler, Sampler, Shape
from fsl_train.evaluation.scoring import score_episodes
from fsl_train.models.methods import METHODS
from fsl_train.models.model import FewShotModel
from fsl_train.recipes.overrides import RecipeOverrides
from fsl_train.recipes.resolve import resolve_recipe
from fsl_train.runtime.device import create_device_config
from fsl_train.runtime.process import configure_process
from fsl_train.training.memory import plan_memory
from fsl_train.training.objectives import build_objective
from fsl_train.training.step import TrainStep
from tests.references.backbones import build_reference_backbone
from tests.references.baseline import build_reference_pretraining_network

SHAPE = Shape(5, 5, 15)
TEST_EPISODES = 600
EASYFSL_CLASSES = {
    "protonet": "PrototypicalNetworks",
    "matchingnet": "MatchingNetworks",
    "relationnet": "RelationNetworks",
    "baseline++": "Finetune",
}
NOTES = f"""\
Conv-4, {SHAPE} episodes, random weights. Baseline++ trains on classification batches of {SHAPE.image_count} images.
A step is the median after one warm-up, with its optimiser update and without loading. Peak is anonymous host memory.
In brackets: how many times longer than fewshard. "from n" marks a test scaled from n of its {TEST_EPISODES} episodes.
fewshard's test loads and embeds every image once, and that phase is always timed in full.
The reference networks and easyfsl run in fp32 and embed each episode's images, which are already in memory.
easyfsl has its own relation module. Its Finetune, which is compared with Baseline++, takes 200 full-batch Adam steps.\
"""

# "step_seconds", "test_seconds", "timed_episodes" and "peak_mb", or those of them that a workload measures.
type Result = dict[str, float]


class TimeLimitExceeded(Exception):
    """Stops a test that has been timed for long enough."""


class MethodBenchmark:
    """The model and data of `method` on `store`, which every implementation gets. A timing lasts `seconds`."""

    def __init__(self, method: str, store: str, device: str, seconds: float) -> None:
        self.store = fewshard.open_store(store)
        self.device_config = create_device_config(device)
        self.device = self.device_config.device
        self.seconds = seconds
        self.recipe = resolve_recipe(RecipeOverrides(method=method, way=SHAPE.way, shot=SHAPE.shot), self.store)
        stage = self.recipe.stages[-1]
        self.train_sampler: Sampler
        if stage.is_episodic:
            self.stage = stage.replace(way=SHAPE.way, shot=SHAPE.shot, query=SHAPE.query, swap_roles=False)
            self.train_sampler = EpisodeSampler(self.store, ["train"], SHAPE, 0)
        else:
            self.stage = stage.replace(batch=SHAPE.image_count)
            self.train_sampler = ClassBatchSampler(self.store, ["train"], SHAPE.image_count, 0, "benchmark")
        self.test_sampler = EpisodeSampler(self.store, ["test"], SHAPE, 0)
        torch.manual_seed(0)
        self.model = FewShotModel(self.recipe).to(self.device)

    def open_loader(self, sampler: Sampler) -> Loader:
        """Open a loader, without augmentation, for the splits of `sampler`."""
        return open_loader("auto", self.store, sampler.splits, self.recipe.images, Augment(), self.device)

    def load_batch(self, sampler: Sampler) -> Batch:
        """Return the first batch of `sampler`."""
        [batch] = self.open_loader(sampler).batches(sampler, 0, 1, 1)
        return batch

    def read_clock(self) -> float:
        """Wait for the device, and return the time in seconds."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def time_calls(self, function: Callable[[], object]) -> list[float]:
        """Return the durations of repeated calls of `function`, after one warm-up call."""
        function()
        durations: list[float] = []
        while sum(durations) < self.seconds and len(durations) < TEST_EPISODES:
            start_time = self.read_clock()
            function()
            durations.append(self.read_clock() - start_time)
        return durations


class EasyfslNetwork(nn.Module):
    """easyfsl's `method` on the reference backbone of `model`, with the interface of the reference networks."""

    def __init__(self, method: str, model: FewShotModel) -> None:
        super().__init__()
        backbone = build_reference_backbone(model.backbone)
        if method != "relationnet":
            backbone = nn.Sequential(backbone, nn.Flatten())
        channels, height, width = model.feature_shape
        feature_dims = {"matchingnet": channels * height * width, "relationnet": channels}
        options = {"feature_dimension": feature_dims[method]} if method in feature_dims else {}
        classifier_class = getattr(import_module("easyfsl.methods"), EASYFSL_CLASSES[method])
        self.classifier = classifier_class(backbone, **options)
        self.loss = F.cross_entropy

    def forward(self, support: Tensor, query: Tensor) -> Tensor:
        """Return the scores [queries, way] of `query` [queries, C, H, W] for `support` [way, shot, C, H, W]."""
        labels = torch.arange(len(support), device=support.device).repeat_interleave(support.shape[1])
        self.classifier.process_support_set(support.flatten(0, 1), labels)
        return self.classifier(query)


def time_fewshard_step(benchmark: MethodBenchmark) -> Result:
    """Time fewshard's training step on `benchmark`."""
    configure_process()
    batch = benchmark.load_batch(benchmark.train_sampler)
    memory_plan = plan_memory(benchmark.model, benchmark.stage, benchmark.recipe.images, benchmark.device_config)
    configure_process(keep_freed_memory=memory_plan.has_memory_headroom)
    objective = build_objective(memory_plan.stage, benchmark.model, benchmark.store)
    train_step = TrainStep(benchmark.model, objective.to(benchmark.device), benchmark.device_config)
    return {"step_seconds": statistics.median(benchmark.time_calls(lambda: train_step(batch, benchmark.stage.lr)))}


def time_fewshard_test(benchmark: MethodBenchmark) -> Result:
    """Time fewshard's test on `benchmark`. The scoring time is extrapolated if it exceeds the time limit."""
    configure_process()
    head_start_times = []
    episode_count = 0

    def record_head_call(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        nonlocal episode_count
        head_start_times.append(benchmark.read_clock())
        if head_start_times[-1] - head_start_times[0] > 2 * benchmark.seconds:
            raise TimeLimitExceeded
        episode_count += len(inputs[0])

    benchmark.model.head.register_forward_pre_hook(record_head_call)
    loader = benchmark.open_loader(benchmark.test_sampler)
    start_time = benchmark.read_clock()
    episodes = benchmark.test_sampler.sample_episodes(0, TEST_EPISODES)
    with contextlib.suppress(TimeLimitExceeded):
        score_episodes(benchmark.model, loader, [episodes], benchmark.device_config)
    embedding_seconds = head_start_times[0] - start_time
    scoring_seconds = (benchmark.read_clock() - head_start_times[0]) * TEST_EPISODES / episode_count
    return {"test_seconds": embedding_seconds + scoring_seconds, "timed_episodes": episode_count}


def time_reference(benchmark: MethodBenchmark) -> Result:
    """Time the reference network's training step and test on `benchmark`."""
    module_name = type(benchmark.model.head).__module__.rpartition(".")[2]
    test_network = import_module(f"tests.references.{module_name}").build_reference_network(benchmark.model)
    train_network = test_network
    if not benchmark.stage.is_episodic:
        train_network = build_reference_pretraining_network(benchmark.model, benchmark.train_sampler.class_count)
    del benchmark.model
    return _time_network_step(benchmark, train_network) | _time_network_test(benchmark, test_network)


def time_easyfsl(benchmark: MethodBenchmark) -> Result:
    """Time easyfsl's test on `benchmark`, and its training step if the method trains on episodes."""
    network = EasyfslNetwork(benchmark.recipe.method, benchmark.model)
    del benchmark.model
    step_result = _time_network_step(benchmark, network) if benchmark.stage.is_episodic else {}
    return step_result | _time_network_test(benchmark, network)


def _time_network_step(benchmark: MethodBenchmark, network: Any) -> Result:
    batch = benchmark.load_batch(benchmark.train_sampler)
    network.to(benchmark.device).train()
    tensors = [batch.support, batch.query] if benchmark.stage.is_episodic else [batch.images]
    inputs = [tensor[0].contiguous() for tensor in tensors]
    optimizer_class = torch.optim.SGD if benchmark.stage.optimizer == "sgd" else torch.optim.Adam
    optimizer = optimizer_class(network.parameters(), benchmark.stage.lr)

    def run_step() -> None:
        network.loss(network(*inputs), batch.query_labels[0]).backward()
        optimizer.step()
        optimizer.zero_grad()

    return {"step_seconds": statistics.median(benchmark.time_calls(run_step))}


@torch.no_grad()
def _time_network_test(benchmark: MethodBenchmark, network: nn.Module) -> Result:
    batch = benchmark.load_batch(benchmark.test_sampler)
    network.to(benchmark.device).eval()
    support = batch.support[0].contiguous()
    query = batch.query[0].contiguous()
    durations = benchmark.time_calls(lambda: network(support, query))
    return {"test_seconds": TEST_EPISODES * statistics.median(durations), "timed_episodes": len(durations)}


WORKLOADS = {
    "fewshard-step": time_fewshard_step,
    "fewshard-test": time_fewshard_test,
    "reference": time_reference,
    "easyfsl": time_easyfsl,
}


def run_workload(workload: str, method: str, options: argparse.Namespace) -> Result:
    """Run `workload` for `method` in a new process, with the command-line `options`."""
    print(f"{method}: {workload}", file=sys.stderr)
    command: list[object] = [sys.executable, "-m", __spec__.name, "--methods", method, "--workload", workload]
    command += ["--store", fewshard.open_store(options.store).path.resolve()]
    command += ["--device", options.device, "--seconds", options.seconds]
    measurement = measure_process(command, {} if workload.startswith("fewshard") else DEFAULT_OPENMP_ENVIRONMENT)
    return {**json.loads(measurement.stdout), "peak_mb": measurement.peak_mb}


def measure_method(method: str, options: argparse.Namespace) -> list[list[str]]:
    """Return one table row for each implementation of `method`, measured with the command-line `options`."""
    # The step runs last, so that its peak memory is the one kept.
    baseline = run_workload("fewshard-test", method, options) | run_workload("fewshard-step", method, options)
    results = {"fewshard": baseline, "reference": run_workload("reference", method, options)}
    if method in EASYFSL_CLASSES and find_spec("easyfsl"):
        results["easyfsl"] = run_workload("easyfsl", method, options)
    return [[method, name, *_format_cells(result, baseline)] for name, result in results.items()]


def _format_cells(result: Result, baseline: Result) -> list[str]:
    def format_ratio(key: str) -> str:
        return "" if result is baseline else f" ({result[key] / baseline[key]:.1f}x)"

    test_cell = f"{result['test_seconds']:,.1f}{format_ratio('test_seconds')}"
    if result["timed_episodes"] < TEST_EPISODES:
        test_cell += f", from {result['timed_episodes']}"
    if "step_seconds" not in result:
        return ["", "", test_cell]
    step_cell = f"{1000 * result['step_seconds']:,.0f}{format_ratio('step_seconds')}"
    return [step_cell, f"{result['peak_mb']:,.0f}", test_cell]


def main() -> None:
    """Run the benchmark with the options in `sys.argv`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", required=True)
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seconds", type=float, default=2, help="repeat each timing for this long")
    parser.add_argument("--workload", choices=list(WORKLOADS), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.seconds <= 0:
        parser.error("--seconds must be above 0")
    if options.workload:
        benchmark = MethodBenchmark(options.methods[0], options.store, options.device, options.seconds)
        print(json.dumps(WORKLOADS[options.workload](benchmark)))
        return
    rows = [row for method in options.methods for row in measure_method(method, options)]
    configure_process()  # so that the thread count below is that of fewshard's workloads
    print(f"{describe_machine()}; fewshard on {create_device_config(options.device)}\n")
    print(format_markdown_table(["method", "implementation", "step, ms", "training peak, MB", "test, s"], rows))
    print(f"\n{NOTES}")
    if not find_spec("easyfsl"):
        print('easyfsl is missing: pip install ".[bench]"')


if __name__ == "__main__":
    main()
