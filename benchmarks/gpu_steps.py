"""Times the training step, with its data on the device, against the reference networks under autocast."""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.profiler import profile

import fewshard
from benchmarks.data import generate_store
from benchmarks.tools import format_markdown_table
from episodes.batch import Batch
from fsl_train.models.model import FewShotModel
from fsl_train.recipes.overrides import RecipeOverrides
from fsl_train.recipes.resolve import resolve_recipe
from fsl_train.recipes.schema import Recipe, Stage
from fsl_train.runtime.cuda_graph import WARMUP_STEPS
from fsl_train.runtime.device import DeviceConfig, create_device_config
from fsl_train.training.memory import plan_memory
from fsl_train.training.objectives import build_objective
from fsl_train.training.step import TrainStep
from pipeline.store import Store
from tests.references import protonet, proxynet

MODELS: dict[str, dict[str, Any]] = {
    "conv4": {"recipe": "protonet"},
    "pyramid": {"recipe": "miniimagenet-fast"},
    "resnet12": {"recipe": "protonet", "backbone": "resnet12"},
    "resnet18": {"recipe": "protonet", "backbone": "resnet18"},
    "proxynet": {"method": "proxynet"},
}
REFERENCE_MODULES = {"protonet": protonet, "proxynet": proxynet}
LEARNING_RATE = 1e-4
PROFILED_STEPS = 5
PROFILED_KERNELS = 25

type StepFunction = Callable[[], object]


def build_step(recipe: Recipe, stage: Stage, store: Store, batch: Batch, device_config: DeviceConfig) -> StepFunction:
    """Return fewshard's step on `batch`, as `train` would plan it for the model of `recipe` in `stage`."""
    model = FewShotModel(recipe)
    stage = plan_memory(model, stage, recipe.images, device_config).stage
    objective = build_objective(stage, model, store).to(device_config.device)
    return partial(TrainStep(model.to(device_config.device), objective, device_config), batch, LEARNING_RATE)


def build_reference_step(
    recipe: Recipe, batch: Batch, device_config: DeviceConfig, channels_last: bool, compiled: bool = False
) -> StepFunction:
    """Return a plain Adam step of the reference network of `recipe`, on one episode of `batch` at a time."""
    network = REFERENCE_MODULES[recipe.method].build_reference_network(FewShotModel(recipe)).to(device_config.device)
    support, query = batch.support, batch.query
    if channels_last:
        network.backbone.to(memory_format=torch.channels_last)
    else:
        support, query = support.contiguous(), query.contiguous()
    forward = torch.compile(network) if compiled else network
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE, fused=True)

    def run_step() -> None:
        optimizer.zero_grad()
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            for episode_support, episode_query, labels in zip(support, query, batch.query_labels, strict=True):
                with device_config.autocast():
                    loss = network.loss(forward(episode_support, episode_query), labels)
                (loss / len(support)).backward()
        optimizer.step()

    return run_step


def run_steps(step: StepFunction, step_count: int, device: torch.device) -> float:
    """Call `step` `step_count` times, wait for `device`, and return the seconds per step."""
    start_time = time.perf_counter()
    for _ in range(step_count):
        step()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return (time.perf_counter() - start_time) / step_count


def measure_step_seconds(step: StepFunction, device: torch.device, seconds: float) -> float:
    """Warm `step` up on `device`, run it for about `seconds`, and return the seconds per step."""
    run_steps(step, WARMUP_STEPS + 2 if device.type == "cuda" else 1, device)
    estimate = run_steps(step, 1, device)
    return run_steps(step, int(seconds / estimate), device) if estimate < seconds else estimate


def profile_step(step: StepFunction, device: torch.device) -> str:
    """Return a table of the kernels that take the most time in `step` on `device`, or on a CPU the operators."""
    run_steps(step, WARMUP_STEPS + 2, device)
    with profile() as profiler:
        run_steps(step, PROFILED_STEPS, device)
    events = [event for event in profiler.key_averages() if event.device_type.name.lower() == device.type]
    attribute = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
    totals = sorted(((getattr(event, attribute), event.count, event.key) for event in events), reverse=True)
    overall = (sum(total[0] for total in totals), sum(total[1] for total in totals), "all")
    rows = [
        [f"{microseconds / PROFILED_STEPS:.0f}", count // PROFILED_STEPS, name[:120]]
        for microseconds, count, name in [overall, *totals[:PROFILED_KERNELS]]
    ]
    return format_markdown_table(["microseconds a step", "calls", "kernel"], rows)


def build_variants(
    name: str, store: Store, device_config: DeviceConfig, options: argparse.Namespace
) -> Iterator[tuple[str, StepFunction]]:
    """Yield the labelled steps of the model `name`, starting with fewshard's default."""
    recipe = resolve_recipe(RecipeOverrides(**MODELS[name], settings={"images.size": options.size}), store)
    stage = Stage(name="benchmark", steps=1, episodes=options.episodes)
    (batch,) = fewshard.episodes(store, steps=1, per_step=options.episodes)
    images = torch.nn.functional.interpolate(batch.images.flatten(0, 1), options.size)
    images = images.to(memory_format=torch.channels_last).unflatten(0, batch.labels.shape)
    batch = Batch(**vars(batch) | {"images": images}).map_tensors(lambda tensor: tensor.to(device_config.device))
    yield "default", build_step(recipe, stage, store, batch, device_config)
    yield "serial", build_step(recipe, stage.replace(execution="serial"), store, batch, device_config)
    yield "reference", build_reference_step(recipe, batch, device_config, channels_last=False)
    yield "channels-last", build_reference_step(recipe, batch, device_config, channels_last=True)
    if options.compile:
        yield "compiled", build_reference_step(recipe, batch, device_config, channels_last=True, compiled=True)


def main() -> None:
    """Run the benchmark with the options in `sys.argv`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", help="by default, generated images of miniImageNet's size")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--device", default="auto")
    parser.add_argument("--episodes", type=int, default=1, help="5-way 5-shot 15-query episodes a step")
    parser.add_argument("--size", type=int, default=84, help="the images' height and width")
    parser.add_argument("--seconds", type=float, default=0.4, help="the duration of each measurement")
    parser.add_argument("--compile", action="store_true", help="add torch.compile of the channels-last reference")
    parser.add_argument("--profile", choices=MODELS, help="print the top kernels of this model's default step instead")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        store = fewshard.open_store(options.store) if options.store else generate_store("photos", Path(directory))
        print_results(store, options)


def print_results(store: Store, options: argparse.Namespace) -> None:
    """Print the table or the profile that the command-line `options` ask for, with the images of `store`."""
    device_config = create_device_config(options.device)
    print(f"{device_config}, torch {torch.__version__}, {options.episodes} episodes a step, {options.size} px\n")
    if options.profile:
        _, step = next(build_variants(options.profile, store, device_config, options))
        print(profile_step(step, device_config.device))
        return

    rows = []
    for name in options.models:
        rates = {}
        for label, step in build_variants(name, store, device_config, options):
            rates[label] = options.episodes / measure_step_seconds(step, device_config.device, options.seconds)
            print(f"{name}, {label}: {rates[label]:.1f} episodes a second", file=sys.stderr)
        default_rate, *other_rates = rates.values()
        rows.append(
            [name, f"{default_rate:.1f}", *(f"{rate:.1f} ({default_rate / rate:.2f}x)" for rate in other_rates)]
        )
    print("Episodes a second. In parentheses is the default's speed-up over that column.\n")
    print(format_markdown_table(["model", *rates], rows))


if __name__ == "__main__":
    main()
