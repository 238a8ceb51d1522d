"""Measures memory, speed, sampling and integrity checks on a large store, and loading from episode shards."""

import argparse
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import torch

import fewshard
from benchmarks.tools import (
    LOADERS,
    TAR_LOADERS,
    Rows,
    compute_training_rate,
    describe_machine,
    format_markdown_table,
    measure_command,
    measure_loading_rate,
)
from episodes.draws import Augment
from episodes.episode_file import EpisodeFileSampler, open_episode_file
from episodes.loaders import open_loader
from episodes.sampler import EpisodeSampler, Shape
from pipeline.store import Store
from pipeline.store.readers import PixelReader
from tests.helpers.stores import make_store

SHAPE = Shape(5, 5, 15)
SHARD_EPISODES = 600
TRAINING_STEPS = 100
TEST_EPISODES = {"protonet": 2000, "proxynet": 400, "dn4": 400}  # enough that feature maps exceed their memory limit
SAMPLING_CLASS_COUNTS = (64, 20_000)
SAMPLING_CALLS = 200
LOADING_SECONDS = 3


def measure_training(stores: list[Store], scratch_directory: Path) -> Rows:
    """Yield the rows for checking and training on each of `stores`. Runs go to `scratch_directory`."""
    for index, store in enumerate(stores):
        start_time = time.perf_counter()
        PixelReader(Store(store.path), ["train", "val"])
        yield _format_row("checking the pixels that train reads", store, f"{time.perf_counter() - start_time:.1f} s")
        run_directory = scratch_directory / f"protonet{index}"
        measurement = measure_command(
            "train", store=store.path.resolve(), method="protonet", steps=TRAINING_STEPS, out=run_directory
        )
        rate = compute_training_rate(run_directory)
        yield _format_row("training protonet", store, f"{rate:.2f} episodes/s", measurement.peak_mb)


def measure_testing(stores: list[Store], scratch_directory: Path) -> Rows:
    """Yield the rows for testing each method on each of `stores`. Runs go to `scratch_directory`."""
    for method, episode_count in TEST_EPISODES.items():
        run_directory = scratch_directory / method
        measure_command("train", store=stores[0].path.resolve(), method=method, steps=1, out=run_directory)
        workload = f"testing {method}, {episode_count:,} episodes"
        for store in stores:
            measurement = measure_command(
                "eval", ckpt=run_directory, store=store.path.resolve(), episodes=episode_count
            )
            yield _format_row(workload, store, f"{measurement.seconds:.1f} s", measurement.peak_mb)


def _format_row(workload: str, store: Store, result: str, peak_mb: float = 0) -> list[str]:
    return [workload, f"{store.class_starts[-1]:,} images", result, f"{peak_mb:,.0f}" if peak_mb else ""]


def measure_sampling(scratch_directory: Path) -> Rows:
    """Yield the rows for sampling among few and many classes. Their stores go to `scratch_directory`."""
    for class_count in SAMPLING_CLASS_COUNTS:
        store = make_store(scratch_directory / f"classes{class_count}", {"train": [2] * class_count}, size_range=(4, 4))
        sampler = EpisodeSampler(store, ["train"], Shape(20, 1, 1), 0)
        durations = timeit.repeat(partial(sampler.sample_episodes, 0, 1), number=SAMPLING_CALLS, repeat=5)
        microseconds = 1e6 * min(durations) / SAMPLING_CALLS
        yield ["sampling a 20-way episode", f"{class_count:,} classes", f"{microseconds:.0f} µs", ""]


def measure_loading(store: Store, scratch_directory: Path) -> Rows:
    """Yield the rows for loading from `store`, and from its episode shards, which go to `scratch_directory`."""
    shard_directory = scratch_directory / "shards"
    fewshard.freeze(store, out=shard_directory, split="train", episodes=SHARD_EPISODES, with_images=True)
    episode_file = open_episode_file(shard_directory)
    assert episode_file.shards
    for source, sampler, loader_names in (
        ("the store", EpisodeSampler(store, ["train"], SHAPE, 0), LOADERS),
        ("episode shards", EpisodeFileSampler(episode_file, episode_file.shards), TAR_LOADERS),
    ):
        for name in loader_names:
            loader = open_loader(name, sampler.store, ["train"], store.preprocessing, Augment(), torch.device("cpu"))
            rate = measure_loading_rate(loader.batches(sampler, 0, SHARD_EPISODES, 1), LOADING_SECONDS)
            yield [f"loading with {name}", source, f"{rate:,.0f} episodes/s", ""]


def main() -> None:
    """Run the benchmark with the options in `sys.argv`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("small", type=Store, help="a store of photographs, such as miniImageNet's")
    parser.add_argument("large", type=Store, help="a store of 600,000 images, from `benchmarks.prepare --keep`")
    options = parser.parse_args()
    stores = [options.small, options.large]
    with tempfile.TemporaryDirectory() as directory:
        scratch_directory = Path(directory)
        rows = [
            *measure_sampling(scratch_directory),
            *measure_loading(options.small, scratch_directory),
            *measure_training(stores, scratch_directory),
            *measure_testing(stores, scratch_directory),
        ]
    print(f"{describe_machine()}\n\n{format_markdown_table(['workload', 'data', 'result', 'peak MB'], rows)}")


if __name__ == "__main__":
    main()
