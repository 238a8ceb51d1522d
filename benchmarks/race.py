"""Plots Omniglot's validation accuracy against time: easyfsl, fewshard on the same recipe, and the default recipe."""

import argparse
import json
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.comparison import Comparison
from benchmarks.tools import describe_machine, format_markdown_table, measure_command, read_run_metrics
from pipeline.store import Store

PEER_RECIPE_SETTINGS = {"schedule": "constant", "warmup": 0, "lr": 1e-3, "options.scale": 1, "validation.every": 200}

type Curve = list[tuple[float, float]]  # training seconds and validation accuracy


def read_curve(run_directory: Path) -> Curve:
    """Return the validation curve of the run in `run_directory`."""
    records = read_run_metrics(run_directory)
    return [(record["seconds"], record["accuracy"]) for record in records if record["split"] == "val"]


def measure_curves(store: Store, scratch_directory: Path, peer_recipe_steps: int) -> dict[str, Curve]:
    """Train on `store` in `scratch_directory`, and return the three curves by name.

    fewshard takes `peer_recipe_steps` on easyfsl's recipe. easyfsl trains for as long as the default recipe took.
    """
    measure_command("train", store=store.path.resolve(), out=scratch_directory / "default", device="cpu")
    default_curve = read_curve(scratch_directory / "default")
    default_seconds, _ = default_curve[-1]
    comparison = Comparison(store, (60, 1, 5), scratch_directory, "cpu", round(default_seconds))
    peer_recipe_run = comparison.train_fewshard(peer_recipe_steps, PEER_RECIPE_SETTINGS)
    (peer,) = comparison.run_peer("curve", "--val", comparison.export_split("val"), "--val-shape", 20, 1, 15)
    return {
        "fewshard, default recipe": default_curve,
        "fewshard, easyfsl's recipe": read_curve(peer_recipe_run.directory),
        "easyfsl": json.loads(peer.stdout),
    }


def plot_curves(curves: dict[str, Curve], output_path: Path) -> None:
    """Save a plot of the named `curves` to `output_path`."""
    figure = Figure((6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        seconds, accuracies = zip(*curve, strict=True)
        axes.plot(seconds, accuracies, marker="o", label=f"{name}: {accuracies[-1]:.1f}%")
    axes.set(xlabel="seconds of training", ylabel="20-way 1-shot validation accuracy (%)", xlim=0)
    axes.set_title(f"Omniglot on {describe_machine()}", fontsize="medium")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(output_path, dpi=100)


def main() -> None:
    """Run the benchmark with the options in `sys.argv`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--omniglot", type=Store, required=True, help="its store")
    parser.add_argument("--peer-recipe-steps", type=int, default=1400, help="fewshard's steps on easyfsl's recipe")
    parser.add_argument("--out", type=Path, default=Path("race.png"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        curves = measure_curves(options.omniglot, Path(directory), options.peer_recipe_steps)
    plot_curves(curves, options.out)
    rows = ([name, *(f"{value:.1f}" for value in curve[-1])] for name, curve in curves.items())
    print(format_markdown_table(["tool", "seconds", "accuracy"], rows))


if __name__ == "__main__":
    main()
