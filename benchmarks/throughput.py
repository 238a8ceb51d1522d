"""Times ProtoNet in fewshard and in easyfsl, with the same network, images, augmentation and episode shape."""

import argparse
import json
import sys
import tempfile
from collections.abc import Generator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import fewshard
from benchmarks.comparison import Comparison
from benchmarks.data import generate_photos, generate_store
from benchmarks.tools import (
    LOADERS,
    TAR_LOADERS,
    Rows,
    compute_training_rate,
    describe_machine,
    format_markdown_table,
    measure_command,
    measure_loading_rate,
    measure_process,
    read_run_metrics,
)
from episodes.sampler import Shape
from pipeline.store import Store

HEADER = ["workload", "tool", "episodes/s", "ratio", "end-to-end ratio", "peak MB"]
AUGMENT = {"crop": "resized", "jitter": 0.4, "flip": True}  # easyfsl's default for training
AUGMENT_SETTINGS = {f"augment.{key}": value for key, value in AUGMENT.items()}
FP32_SETTINGS = {"precision": "fp32"}
SHAPES = {"photos": (5, 5, 15), "drawings": (60, 1, 5)}

type Cases = dict[str, dict[str, Any]]  # the arguments of `Comparison.train_fewshard`, by row name


def measure_training(
    comparison: Comparison, workload: str, cases: Cases, includes_tuned_peer: bool = True
) -> Generator[list[str], None, Path]:
    """Yield the rows named `workload` for training the peer and each of `cases` in `comparison`.

    `includes_tuned_peer` adds a row. Return the directory of the last case's run.
    """
    peer_rate = comparison.measure_peer_rate("train")
    yield [workload, "easyfsl", f"{peer_rate:.2f}", "1.0x", "", ""]
    if includes_tuned_peer:
        rate = comparison.measure_peer_rate("train", "--tuned")
        yield ["", "easyfsl, tuned", f"{rate:.2f}", f"{rate / peer_rate:.1f}x", "", ""]
    for name, arguments in cases.items():
        run_directory, measurement = comparison.train_fewshard(**arguments)
        rate = compute_training_rate(run_directory)
        episode_count = read_run_metrics(run_directory)[-1]["episodes"]
        yield [
            "",
            f"{name} ({json.loads(measurement.stdout)['data_share']:.0%} waiting for data)",
            f"{rate:.2f}",
            f"{rate / peer_rate:.1f}x",
            f"{episode_count / measurement.seconds / peer_rate:.1f}x ({episode_count:,} episodes)",
            f"{measurement.peak_mb:,.0f}",
        ]
    return run_directory


def measure_testing(comparison: Comparison, run_directory: Path) -> Rows:
    """Yield the rows for testing the peer in `comparison`, and the checkpoint in `run_directory`."""
    peer_rate = comparison.measure_peer_rate("test", split="test")
    yield ["testing", "easyfsl", f"{peer_rate:.2f}", "1.0x", "", ""]
    tuned_measurements = comparison.run_peer("test-once", "--tuned", split="test")
    measure_eval = partial(measure_command, "eval", ckpt=run_directory, device=comparison.device)
    for name, episode_count, measurement in [
        ("easyfsl, tuned", 600, min(tuned_measurements, key=lambda measurement: measurement.seconds)),
        ("fewshard, bf16 off", 600, measure_eval(precision="fp32")),
        ("fewshard", 600, measure_eval()),
        ("fewshard", 10_000, measure_eval(episodes=10_000)),
    ]:
        ratio = episode_count / measurement.seconds / peer_rate
        ratio_cell = f"{ratio:.0f}x ({episode_count:,} episodes, {measurement.seconds:.1f} s)"
        yield ["", name, "", "", ratio_cell, f"{measurement.peak_mb:,.0f}"]


def measure_loading(comparison: Comparison, workload: str, loaders: list[str], augment: dict[str, Any]) -> Rows:
    """Yield the rows named `workload` for the peer's loader in `comparison`, and each of `loaders` with `augment`."""
    peer_rate = comparison.measure_peer_rate("load")
    yield [workload, "easyfsl", f"{peer_rate:.1f}", "1.0x", "", ""]
    for loader in loaders:
        batches = fewshard.episodes(
            comparison.store, steps=10**6, augment=augment, loader=loader, device=comparison.device
        )
        rate = measure_loading_rate(batches, comparison.seconds / 2)
        yield ["", f"fewshard.episodes, {loader}", f"{rate:.1f}", f"{rate / peer_rate:.1f}x", "", ""]


def run_main_suite(photos: Comparison, drawings: Comparison) -> Rows:
    """Yield the rows for training, testing and loading on `photos`, and for training on `drawings`."""
    cases: Cases = {
        "fewshard, bf16 off": {"steps": 100, "settings": AUGMENT_SETTINGS | FP32_SETTINGS},
        "fewshard": {"steps": 300, "settings": AUGMENT_SETTINGS},
        "fewshard.train": {"steps": 150, "settings": AUGMENT_SETTINGS, "use_api": True},
    }
    loaders = LOADERS[-1:] if photos.device == "cpu" else LOADERS
    for loader in loaders:
        arguments = {"steps": 30, "settings": AUGMENT_SETTINGS, "episodes": 5, "loader": loader}
        cases[f"fewshard, E = 5, {loader}"] = arguments
    workload = f"training, {photos.store.manifest.source.name}, 5-way 5-shot 15-query"
    run_directory = yield from measure_training(photos, workload, cases)
    yield from measure_testing(photos, run_directory)
    yield from measure_loading(photos, "augmented episodes, no model", LOADERS, AUGMENT)

    cases = {
        "fewshard, bf16 off": {"steps": 150, "settings": FP32_SETTINGS},
        "fewshard": {"steps": 600, "settings": {}},
    }
    workload = f"training, {drawings.store.manifest.source.name}, 60-way 1-shot 5-query"
    yield from measure_training(drawings, workload, cases)


def run_photograph_suite(photos: Comparison, _: Comparison) -> Rows:
    """Yield the rows for loading and training with source crops, on the full-size images of `photos`."""
    name = photos.store.manifest.source.name
    yield from measure_loading(
        photos, f"source crops, {name}, no model", TAR_LOADERS, AUGMENT | {"crop_from": "source"}
    )
    # Enough steps for the tar loaders to decode once, as they do in any but the shortest run.
    steps = max(100, 2 * len(photos.store.get_rows("train")) // Shape(*photos.shape).image_count)
    cases: Cases = {"zarr, crops of the resized pixels": {"steps": steps, "settings": AUGMENT_SETTINGS}}
    for loader in TAR_LOADERS:
        settings = AUGMENT_SETTINGS | {"augment.crop_from": "source"}
        cases[loader] = {"steps": steps, "settings": settings, "loader": loader}
    yield from measure_training(photos, f"training, source crops, {name}", cases, includes_tuned_peer=False)


def run_shape_suite(photos: Comparison, _: Comparison) -> Rows:
    """Yield the rows for training with other shapes, stores and backbones than those of `photos`."""
    source_directory = generate_photos(photos.scratch_directory / "small-source", 1000, (84, 84), class_count=25)
    store_directory = photos.scratch_directory / "small"
    small_store = fewshard.prepare("folder", source_directory, store_directory, fit="squash", quiet=True)
    resnet = replace(photos, shape=(5, 1, 3))
    for workload, steps, comparison in [
        ("20-way 5-shot 5-query", 40, replace(photos, shape=(20, 5, 5))),
        ("30-way 1-shot 5-query", 40, replace(photos, shape=(30, 1, 5))),
        ("5-way 1-shot 15-query", 80, replace(photos, shape=(5, 1, 15))),
        ("a store of 1,000 images", 80, replace(photos, store=small_store)),
        ("Conv-6", 80, replace(photos, backbone="conv6")),
        ("ResNet-12, 5-way 1-shot 3-query", 20, replace(resnet, backbone="resnet12")),
        ("ResNet-18 at 224 px, 5-way 1-shot 3-query", 20, replace(resnet, backbone="resnet18", image_size=224)),
    ]:
        cases: Cases = {"fewshard": {"steps": steps, "settings": AUGMENT_SETTINGS}}
        yield from measure_training(comparison, workload, cases, includes_tuned_peer=False)


SUITES = {"main": run_main_suite, "photographs": run_photograph_suite, "shapes": run_shape_suite}


def open_photograph_store(path: Path | None, scratch_directory: Path) -> Store:
    """Open the store at `path`, or generate one of JPEGs of CUB's size in `scratch_directory`."""
    if path:
        return Store(path)
    source_directory = generate_photos(scratch_directory / "photographs", 3000, (500, 375))
    return fewshard.prepare("folder", source_directory, scratch_directory / "full-size", fit="squash", quiet=True)


def run_suites(options: argparse.Namespace, scratch_directory: Path) -> Rows:
    """Yield the rows of the suites in the command-line `options`, and print each to standard error as progress."""

    def create_comparison(kind: str, store_path: Path | None) -> Comparison:
        store = Store(store_path) if store_path else generate_store(kind, scratch_directory / kind)
        return Comparison(store, SHAPES[kind], scratch_directory, options.device, options.seconds)

    photos = create_comparison("photos", options.miniimagenet)
    drawings = create_comparison("drawings", options.omniglot)
    for suite in options.suites:
        comparison = photos
        if suite == "photographs":
            comparison = replace(photos, store=open_photograph_store(options.cub, scratch_directory))
        for row in SUITES[suite](comparison, drawings):
            print(*row, sep="  ", file=sys.stderr)
            yield row


def main() -> None:
    """Run the benchmark with the options in `sys.argv`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--miniimagenet", type=Path, help="its store; by default, generated images of its size")
    parser.add_argument("--omniglot", type=Path, help="its store; by default, generated images of its size")
    parser.add_argument("--cub", type=Path, help="its store, of the full-size images; by default, generated ones")
    parser.add_argument("--parts", dest="suites", nargs="+", choices=list(SUITES), default=list(SUITES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=int, default=8, help="how long each of the peer's loops is timed")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        print(format_markdown_table(HEADER, run_suites(options, Path(directory))))
    startup = measure_process([sys.executable, "cli.py", "--help"])
    print(f"\n--help: {startup.seconds:.2f} s\n{describe_machine()}")


if __name__ == "__main__":
    main()
