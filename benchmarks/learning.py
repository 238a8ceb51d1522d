"""Trains each method's own recipe briefly, on several seeds and shapes, and prints its accuracies."""

import argparse
import itertools
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import fewshard  # before torch, which reads the OpenMP setting that this import makes
from fsl_train.models.methods import METHODS

SHAPES = {"5-way 5-shot": (5, 5, 8), "5-way 1-shot": (5, 1, 15), "10-way 3-shot": (10, 3, 4)}


def measure_accuracy(
    job: tuple[str, str, int], options: argparse.Namespace, settings: dict[str, Any] | None = None
) -> float | str:
    """Train `job`, a (method, shape, seed), with `options` and recipe `settings`.

    Return its accuracy, or the message of the error that stopped its training.
    """
    method, shape, seed = job
    way, shot, query = SHAPES[shape]
    with tempfile.TemporaryDirectory() as directory:
        try:
            run = fewshard.train(
                options.store,
                method=method,
                way=way,
                test_way=way,
                shot=shot,
                query=query,
                steps=options.steps,
                seed=seed,
                settings=settings,
                device=options.device,
                out=Path(directory, "run"),
                quiet=True,
            )
        except fewshard.FewshardError as error:
            return error.message
        result = fewshard.evaluate(
            run.checkpoint, split=options.split, query=15, episodes=options.episodes, device=options.device, quiet=True
        )
    return result.accuracy


def limit_threads(worker_count: int) -> None:
    """Divide torch's threads among `worker_count` processes."""
    import torch

    torch.set_num_threads(max(1, torch.get_num_threads() // worker_count))


def summarize_seeds(results: list[Any]) -> str:
    """Return the mean and range of the `results` of `measure_accuracy`, or the first error among them."""
    if errors := [result for result in results if isinstance(result, str)]:
        return f"{len(errors)} of {len(results)} runs stopped. {errors[0]}"
    return f"{fmean(results):.1f} ({min(results):.1f} to {max(results):.1f})"


def main() -> None:
    """Run the benchmark with the options in `sys.argv`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--methods", nargs="+", default=list(METHODS))
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES), choices=list(SHAPES))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--episodes", type=int, default=600)
    parser.add_argument("--split", default="val")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_args()
    jobs = list(itertools.product(options.methods, options.shapes, range(options.seeds)))
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.workers, context, limit_threads, (options.workers,)) as pool:
        results = pool.map(partial(measure_accuracy, options=options), jobs)
        for method, shape in itertools.product(options.methods, options.shapes):
            seed_results = list(itertools.islice(results, options.seeds))
            print(f"{method}, {shape}: {summarize_seeds(seed_results)}", flush=True)


if __name__ == "__main__":
    main()
