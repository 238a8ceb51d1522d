"""The public `report`: one self-contained HTML page about some runs."""

import base64
import io
import shlex
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import tomli_w
import torch

from episodes.draws import Augment
from episodes.loaders import open_loader
from episodes.sampler import EpisodeIndices, EpisodeSampler
from episodes.visualization import denormalize_images
from fsl_train.checkpoint import Checkpoint
from fsl_train.evaluation.evaluate import EpisodeEvaluator
from fsl_train.evaluation.scoring import Scores
from fsl_train.experiments.plots import plot_curves
from fsl_train.runs import LAST_CHECKPOINT, METRICS_FILE, RECIPE_FILE, find_checkpoint
from fsl_train.runtime.process import configure_process
from fsl_train.training.loggers import read_metrics
from pipeline.images.codec import to_pil_image
from pipeline.store import Store
from pipeline.utils.errors import FewshardError
from pipeline.utils.filesystem import create_file_exclusively, get_unique_path, list_paths, require_unused_path

SHOTS = (1, 2, 5, 10)
MAX_CONFUSIONS = 10
MAX_WEIGHTED_CLASSES = 10  # whose support weights are shown
THUMBNAIL_SIZE = (84, 84)
TEMPLATE_PATH = Path(__file__).with_name("report.html")


def report(
    runs: str | Path | Sequence[str | Path],
    out: str | Path | None = None,
    *,
    store: str | Path | Store | None = None,
    split: str | None = None,
    episodes: int | None = None,
    allow_shared_names: bool = False,
    device: str = "auto",
) -> Path:
    """Test the best.pt of each of `runs` at several shots, write the page to `out`, and return its path.

    The keyword parameters are the options of the `report` command, and default as for `evaluate`.
    """
    configure_process()
    output_path = get_unique_path(Path("report.html")) if out is None else Path(out)
    require_unused_path(output_path)
    paths = _find_run_checkpoints(runs)
    evaluators = [
        EpisodeEvaluator(path, store, split=split, episodes=episodes, allow_shared_names=allow_shared_names)
        for path in paths
    ]
    names = _get_run_names(paths)
    sections = [_build_section(name, evaluator, device) for name, evaluator in zip(names, evaluators, strict=True)]
    page = jinja2.Template(TEMPLATE_PATH.read_text("utf-8"), autoescape=True).render(
        runs=sections,
        curves=_render_curves(names, paths),
        shots=sorted({shot for section in sections for shot in section["scores"]}),
    )
    with create_file_exclusively(output_path) as file:
        file.write(page.encode(errors="backslashreplace"))
    return output_path


def _find_run_checkpoints(runs: str | Path | Sequence[str | Path]) -> list[Path]:
    paths = list(dict.fromkeys(map(find_checkpoint, list_paths(runs))))
    if not paths:
        raise FewshardError("report takes at least one run directory.")
    for path in paths:
        if not path.with_name(METRICS_FILE).is_file():
            raise FewshardError(f"report takes run directories, and there is no {METRICS_FILE} beside {path}.")
    return paths


def _get_run_names(paths: list[Path]) -> list[str]:
    """Return the names of the directories of `paths`, or the full paths if those names are not unique."""
    names = [path.resolve().parent.name for path in paths]
    return names if len(set(names)) == len(names) else list(map(str, paths))


def _render_curves(names: list[str], paths: list[Path]) -> str:
    curves = {name: [read_metrics(path.with_name(METRICS_FILE))] for name, path in zip(names, paths, strict=True)}
    with tempfile.TemporaryDirectory() as directory:
        plot_path = Path(directory, "curves.png")
        plot_curves(plot_path, curves, "")
        return _encode_data_url(plot_path.read_bytes())


def _build_section(name: str, evaluator: EpisodeEvaluator, device: str) -> dict[str, Any]:
    """Test one run, and return the values that the template shows for it."""
    extra_episodes = _sample_other_shots(evaluator)
    scores, *extra_scores = evaluator.evaluate_episode_sets(list(extra_episodes.values()), device=device)
    return {
        "name": name,
        "evaluator": evaluator,
        "checkpoint": evaluator.checkpoint,
        "scores": dict(zip(extra_episodes, extra_scores, strict=True)) | {evaluator.config.shot: scores},
        "confusions": _list_confusions(evaluator, scores),
        "support_weights": _list_support_weights(evaluator),
        "commands": _format_commands(evaluator),
        "recipe": tomli_w.dumps(evaluator.checkpoint.recipe.to_dict()),
    }


def _sample_other_shots(evaluator: EpisodeEvaluator) -> dict[int, EpisodeIndices]:
    """Return episodes for each of `SHOTS` that the method and the classes support, except the shot of `evaluator`."""
    if evaluator.model.head.fixed_shot:
        return {}
    config = evaluator.config
    episodes_by_shot = {}
    for shot in sorted(set(SHOTS) - {config.shot}):
        with suppress(FewshardError):  # the classes are too small for this shot
            shape = config.replace(shot=shot).shape
            sampler = EpisodeSampler(evaluator.store, [evaluator.split], shape, evaluator.seed)
            episodes_by_shot[shot] = sampler.sample_episodes(0, config.episodes)
    return episodes_by_shot


def _list_confusions(evaluator: EpisodeEvaluator, scores: Scores) -> list[dict[str, Any]]:
    """Return the most frequent (true, predicted) errors, each with its rate in the episodes that hold both classes."""
    episodes = evaluator.episodes
    true_classes, predicted_classes = scores.get_true_and_predicted_classes(episodes)
    is_error = true_classes != predicted_classes
    counts = Counter(zip(true_classes[is_error].tolist(), predicted_classes[is_error].tolist(), strict=True))
    confusions = []
    for pair, count in counts.most_common(MAX_CONFUSIONS):
        query_count = (np.isin(episodes.classes, pair).sum(1) == 2).sum() * evaluator.config.query
        names = [evaluator.store.classes[label].name for label in pair]
        thumbnails = _render_thumbnails(evaluator, evaluator.store.class_starts[list(pair)])
        confusions.append({"classes": zip(names, thumbnails, strict=True), "count": count, "rate": count / query_count})
    return confusions


@torch.no_grad()
def _list_support_weights(evaluator: EpisodeEvaluator) -> list[dict[str, Any]]:
    """Return the first episode's support images with their learned weights, by class, if the method has any."""
    episodes = evaluator.episodes
    if episodes.shot == 1:
        return []
    model = evaluator.model
    rows = episodes.rows[0, : min(episodes.way, MAX_WEIGHTED_CLASSES) * episodes.shot]
    # In fp32 at any test precision, so not through `embed_batches`.
    embeddings = model.embed_images(_load_images(evaluator, rows).to(evaluator.device_config.device))
    weights = model.head.compute_support_weights(embeddings.unflatten(0, (1, -1, episodes.shot)), None)
    if weights is None:
        return []
    classes = zip(episodes.classes[0], rows.reshape(-1, episodes.shot), weights[0].tolist(), strict=False)
    return [
        {
            "name": evaluator.store.classes[label].name,
            "examples": zip(_render_thumbnails(evaluator, class_rows), class_weights, strict=True),
        }
        for label, class_rows, class_weights in classes
    ]


def _load_images(evaluator: EpisodeEvaluator, rows: np.ndarray) -> torch.Tensor:
    preprocessing = evaluator.checkpoint.recipe.images
    loader = open_loader("auto", evaluator.store, [evaluator.split], preprocessing, Augment(), torch.device("cpu"))
    return torch.cat(list(loader.images(rows, len(rows))))


def _render_thumbnails(evaluator: EpisodeEvaluator, rows: np.ndarray) -> list[str]:
    urls = []
    for pixels in denormalize_images(_load_images(evaluator, rows), evaluator.checkpoint.recipe.images):
        buffer = io.BytesIO()
        to_pil_image(pixels).resize(THUMBNAIL_SIZE).save(buffer, "PNG")
        urls.append(_encode_data_url(buffer.getvalue()))
    return urls


def _encode_data_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def _format_commands(evaluator: EpisodeEvaluator) -> str:
    """Return the shell commands that train and test the run of `evaluator` again."""
    checkpoint = evaluator.checkpoint
    last_path = evaluator.checkpoint_directory / LAST_CHECKPOINT
    run_options = (Checkpoint.load(last_path).training if last_path.is_file() else None) or {}
    plugin_arguments = [argument for path in checkpoint.plugins for argument in ("--plugin", path)]

    train_command: list[object] = ["fewshard", "train"]
    if not run_options.get("shards_alone"):
        train_command += ["--store", checkpoint.store.path]
    train_command += ["--recipe", RECIPE_FILE, "--seed", checkpoint.seed, *plugin_arguments]
    train_command += ["--loader", run_options.get("loader", "auto")]
    if checkpoint.init:
        train_command += ["--init", checkpoint.init]
    for location in run_options.get("frozen", ()):
        train_command += ["--frozen", location]
    if run_options.get("repeat"):
        train_command.append("--repeat")

    eval_command: list[object] = ["fewshard", "eval", "--ckpt", "best.pt", "--store", evaluator.store.location]
    eval_command += ["--split", evaluator.split, *plugin_arguments]
    eval_command += ["--episodes", evaluator.config.episodes, "--precision", evaluator.device_config.precision]
    return "\n".join(shlex.join(map(str, command)) for command in (train_command, eval_command))
