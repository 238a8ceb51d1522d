"""The public `compare`: tests checkpoints on the same episodes, and reports their paired differences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fsl_train.evaluation.conditions import Conditions
from fsl_train.evaluation.evaluate import EpisodeEvaluator
from fsl_train.evaluation.lineage import group_seeds
from fsl_train.evaluation.statistics import compute_difference_ci95, compute_mean_ci95
from fsl_train.evaluation.tables import Table, format_csv, format_text
from fsl_train.runs import find_checkpoint
from fsl_train.runtime.process import configure_process
from pipeline.store import Store
from pipeline.utils.errors import FewshardError, format_truncated_list
from pipeline.utils.filesystem import list_paths

MAX_PRINTED_CLASSES = 24  # the text omits the middle of a longer table


@dataclass(frozen=True)
class RunGroup(Conditions):
    """Runs that differ only in their seed, which the output calls a side."""

    name: str
    checkpoints: list[Path]
    seeds: list[int]
    finished: bool
    notes: list[str]
    accuracy: float
    ci95: float
    by_class: dict[str, float]


@dataclass(frozen=True)
class Difference:
    """A side's accuracy minus side A's, in percentage points."""

    side: str
    difference: float
    ci95: float  # over episodes, and over the seeds of each side that has several
    classes_ci95: float  # over classes: how much the difference may change on other, similar classes
    better_classes: int
    verdict: str


@dataclass(frozen=True)
class CompareResult:
    """The accuracy of each side, and its difference from the first."""

    sides: list[RunGroup]
    differences: list[Difference]
    protocol: str
    fingerprint: str
    notes: list[str]

    @property
    def csv(self) -> str:
        """The accuracies of every class, with each side's notes."""
        header, *rows = self._build_class_rows(lambda value: round(value, 3))
        header += [f"{group.name} notes" for group in self.sides]
        notes = [" ".join(group.notes) for group in self.sides]
        return format_csv([header, *([*row, *notes] for row in rows)])

    @property
    def text(self) -> str:
        """The result as the command prints it."""
        header, *class_rows = self._build_class_rows(lambda value: f"{value:6.2f}")
        if len(class_rows) > MAX_PRINTED_CLASSES:
            kept_count = MAX_PRINTED_CLASSES // 2
            class_rows[kept_count:-kept_count] = [["...", *[""] * (len(header) - 1)]]
        group_rows = [
            [
                group.name,
                f"{group.accuracy:.2f} ± {group.ci95:.2f}",
                str(len(group.seeds)),
                format_truncated_list(map(str, group.checkpoints)),
            ]
            for group in self.sides
        ]
        tables = [
            Table("By class", header, class_rows),
            Table("Overall", ["side", "accuracy", "seeds", "checkpoints"], group_rows),
        ]
        lines = [*(difference.verdict for difference in self.differences), *self.notes]
        return format_text(f"{self.protocol}, store {self.fingerprint[:12]}", tables, lines)

    def _build_class_rows(self, format_value: Callable[[float], Any]) -> list[list[Any]]:
        """Return a header and a row a class, sorted by side B's difference from side A."""
        baseline, *others = self.sides
        sort_group = others[0] if others else baseline
        rows = [["class", *(group.name for group in self.sides), *(f"{group.name} less A" for group in others)]]
        for name in sorted(baseline.by_class, key=lambda name: sort_group.by_class[name] - baseline.by_class[name]):
            accuracies = [group.by_class[name] for group in self.sides]
            differences = [group.by_class[name] - baseline.by_class[name] for group in others]
            rows.append([name, *map(format_value, accuracies + differences)])
        return rows


class _Accuracies(NamedTuple):
    """The accuracies of one run or several, in percent."""

    by_episode: np.ndarray  # [runs, episodes]
    by_class: np.ndarray  # [classes], averaged over the runs
    labels: np.ndarray  # [classes]: the store's labels of the classes that have queries


def compare(
    checkpoints: str | Path | Sequence[str | Path],
    store: str | Path | Store | None = None,
    *,
    split: str | None = None,
    way: int | None = None,
    shot: int | None = None,
    query: int | None = None,
    episodes: int | None = None,
    seed: int | None = None,
    frozen: str | Path | None = None,
    allow_shared_names: bool = False,
    loader: str = "auto",
    device: str = "auto",
) -> CompareResult:
    """Test `checkpoints` on the same episodes of `store`, and return their differences from the first one's side.

    Runs of one recipe that differ only in their seed form one side. The keyword parameters are as for `evaluate`, with
    the first checkpoint's defaults.
    """
    configure_process()
    paths = list(map(find_checkpoint, list_paths(checkpoints)))
    if len({path.resolve() for path in paths}) < max(2, len(paths)):
        raise FewshardError("compare takes two checkpoints or more, each named once.")
    create_evaluator = partial(
        EpisodeEvaluator, split=split, seed=seed, frozen=frozen, allow_shared_names=allow_shared_names
    )
    first = create_evaluator(paths[0], store, way=way, shot=shot, query=query, episodes=episodes)
    shared_store = store if first.store.is_episode_shards else first.store
    evaluators = [first, *(create_evaluator(path, shared_store, **dict(first.config)) for path in paths[1:])]
    indices_by_group = group_seeds([evaluator.checkpoint for evaluator in evaluators], paths)

    run_accuracies = [_measure_accuracies(evaluator, loader, device) for evaluator in evaluators]
    groups = []
    group_accuracies = []
    for group_index, run_indices in enumerate(indices_by_group):
        accuracies = _merge_accuracies([run_accuracies[index] for index in run_indices])
        group_paths = [paths[index] for index in run_indices]
        group_evaluators = [evaluators[index] for index in run_indices]
        groups.append(_create_run_group(_get_group_name(group_index), group_paths, group_evaluators, accuracies))
        group_accuracies.append(accuracies)
    differences = [
        _compute_difference(group.name, group_accuracies[0], accuracies)
        for group, accuracies in zip(groups[1:], group_accuracies[1:], strict=True)
    ]
    protocol = f"{first.config.episodes:,} {first.split} episodes, {first.config.shape}, seed {first.seed}"
    return CompareResult(groups, differences, protocol, first.store.fingerprint, _collect_notes(groups))


def _measure_accuracies(evaluator: EpisodeEvaluator, loader: str, device: str) -> _Accuracies:
    scores = evaluator.evaluate_episodes(loader, device)
    true_classes, predicted_classes = scores.get_true_and_predicted_classes(evaluator.episodes)
    query_counts = np.bincount(true_classes)
    correct_counts = np.bincount(true_classes, true_classes == predicted_classes)
    labels = np.flatnonzero(query_counts)
    return _Accuracies(np.array([scores.accuracies]), 100 * correct_counts[labels] / query_counts[labels], labels)


def _merge_accuracies(runs: Sequence[_Accuracies]) -> _Accuracies:
    by_episode = np.concatenate([run.by_episode for run in runs])
    by_class = np.array([run.by_class for run in runs]).mean(0)
    return _Accuracies(by_episode, by_class, runs[0].labels)


def _get_group_name(index: int) -> str:
    """Return A to Z for the first 26 values of `index`, then AA, BB and so on."""
    return chr(ord("A") + index % 26) * (1 + index // 26)


def _create_run_group(
    name: str, paths: list[Path], evaluators: Sequence[EpisodeEvaluator], accuracies: _Accuracies
) -> RunGroup:
    first = evaluators[0]
    class_names = [first.store.classes[label].name for label in accuracies.labels]
    return RunGroup(
        name=name,
        checkpoints=paths,
        seeds=[evaluator.checkpoint.seed for evaluator in evaluators],
        finished=first.is_finished,
        notes=list(dict.fromkeys(note for evaluator in evaluators for note in evaluator.notes)),
        **first.conditions,
        accuracy=float(accuracies.by_episode.mean()),
        ci95=compute_difference_ci95(np.zeros_like(accuracies.by_episode[:1]), accuracies.by_episode),
        by_class=dict(zip(class_names, accuracies.by_class.tolist(), strict=True)),
    )


def _compute_difference(name: str, baseline: _Accuracies, accuracies: _Accuracies) -> Difference:
    difference = float(accuracies.by_episode.mean() - baseline.by_episode.mean())
    ci95 = compute_difference_ci95(baseline.by_episode, accuracies.by_episode)
    class_differences = accuracies.by_class - baseline.by_class
    classes_ci95 = compute_mean_ci95(class_differences)
    better_class_count = int((class_differences > 0).sum())

    if abs(difference) <= ci95:
        conclusion = f"No clear difference between {name} and A"
    else:
        conclusion = f"{name} is {'better' if difference > 0 else 'worse'} than A"
    caveat = ", so on other classes it could go either way" if abs(difference) <= classes_ci95 else ""
    verdict = (
        f"{conclusion}: {difference:+.2f} ± {ci95:.2f} points. "
        f"It is ahead on {better_class_count:,} of {len(class_differences):,} classes. "
        f"Over classes the interval is ± {classes_ci95:.2f}{caveat}."
    )
    return Difference(name, difference, ci95, classes_ci95, better_class_count, verdict)


def _collect_notes(groups: Sequence[RunGroup]) -> list[str]:
    notes = []
    for note in dict.fromkeys(note for group in groups for note in group.notes):
        affected_names = [group.name for group in groups if note in group.notes]
        notes.append(note if len(affected_names) == len(groups) else f"{', '.join(affected_names)}: {note}")
    if len(groups) == 1:
        notes.append("These runs differ only in their seed, so they form one side, with nothing to compare it with.")
    if single_seed_names := [group.name for group in groups if len(group.seeds) == 1]:
        notes.append(
            f"With one seed for {' and '.join(single_seed_names)}, the variation between seeds is missing: this "
            "compares these checkpoints, not their recipes. Train each with several --seed values, and name them all."
        )
    if len(groups) > 2:
        notes.append("Each interval stands alone. Among several, one may exclude zero by chance.")
    return notes
