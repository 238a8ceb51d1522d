"""Run directories, and finding the checkpoint that a user names."""

import time
from pathlib import Path

from pipeline.utils.errors import FewshardError
from pipeline.utils.filesystem import get_unique_path

RUNS_DIRECTORY = Path("runs")
BEST_CHECKPOINT = "best.pt"
LAST_CHECKPOINT = "last.pt"
RECIPE_FILE = "recipe.toml"
METRICS_FILE = "metrics.jsonl"


def create_run_path(store_name: str, method: str) -> Path:
    """Return an unused path under runs/, named after the current time, `store_name` and `method`."""
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{store_name}-{method}".replace(".", "_")
    return get_unique_path(RUNS_DIRECTORY / name)


def find_newest_run() -> Path:
    """Return the directory under runs/ whose last.pt was written most recently."""
    runs = [path.parent for path in RUNS_DIRECTORY.glob(f"[!.]*/{LAST_CHECKPOINT}")]
    if not runs:
        raise FewshardError(
            f"There is no run under {RUNS_DIRECTORY}/. Run `fewshard train` first, or give the full path."
        )
    return max(runs, key=lambda run: (run / LAST_CHECKPOINT).stat().st_mtime_ns)


def find_checkpoint(location: str | Path) -> Path:
    """Return the file that `location` names: itself, a run directory's best.pt, or a file of the newest run."""
    path = Path(location)
    if path.is_dir():
        path /= BEST_CHECKPOINT
    elif not path.exists() and str(location) == path.name:
        path = find_newest_run() / path
    if path.is_file():
        return path
    message = f"There is no checkpoint {path}."
    if path.name == BEST_CHECKPOINT and path.with_name(LAST_CHECKPOINT).is_file():
        message += " The run has not validated yet: use last.pt, or `fewshard train --resume`."
    raise FewshardError(message)
