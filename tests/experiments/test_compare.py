"""`compare`: paired differences, and the grouping of runs into sides."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

import fewshard
from fsl_train.evaluation.statistics import compute_difference_ci95
from fsl_train.training.objectives import EpisodeObjective
from tests.helpers.examples import write_photos
from tests.helpers.runs import downgrade_run


def compute_class_accuracies(run, store, episode_count):
    """Return the test accuracy of `run` on each class of `store`, from a loop over the public API."""
    model = fewshard.load_model(run)
    scores_by_class = {}
    for batch in fewshard.episodes(split="test", way=4, shot=1, query=7, steps=episode_count):
        predictions = model(batch.support, batch.query)[0].argmax(1)
        for label, predicted in zip(batch.query_labels[0], predictions, strict=True):
            name = store.classes[batch.classes[0, label]].name
            scores_by_class.setdefault(name, []).append(100.0 * (label == predicted))
    return {name: np.mean(scores) for name, scores in scores_by_class.items()}


def get_group_indices(*runs):
    """Return the indices in `runs` of the runs of each side."""
    groups = fewshard.compare(runs, episodes=2).sides
    return [[runs.index(path.parent) for path in group.checkpoints] for group in groups]


def test_compare_pairs_episodes_and_groups_seeds(injection_store, injection_names, cli):
    runs = [
        fewshard.train(method="protonet", steps=steps, seed=seed, shot=1).run for seed in (0, 1) for steps in (1, 30)
    ]
    accuracies = np.array([fewshard.evaluate(run, episodes=80).accuracies for run in runs])
    output = json.loads(cli("compare", *runs[:2], "--episodes", 80, "--json", "--out", "classes.csv")[1])
    (actual,) = output["differences"]
    differences = accuracies[1] - accuracies[0]
    assert actual["difference"] == pytest.approx(differences.mean(), 1e-3)
    assert actual["ci95"] == pytest.approx(1.9905 * differences.std(ddof=1) / 80**0.5, 1e-3)
    assert "between seeds is missing" in output["notes"][-1]
    assert ("No clear difference" in actual["verdict"]) == (abs(actual["difference"]) <= actual["ci95"])

    expected_by_class = compute_class_accuracies(runs[0], injection_store, 80)
    assert set(expected_by_class) == set(injection_names)
    assert output["sides"][0]["by_class"] == pytest.approx(expected_by_class, abs=3)
    with open("classes.csv", encoding="utf-8-sig") as file:
        assert {row["class"] for row in csv.DictReader(file)} == {"'=1+1", *injection_names} - {"=1+1"}

    result = fewshard.compare(runs, episodes=80)
    assert [group.seeds for group in result.sides] == [[0, 1], [0, 1]]
    assert "missing" not in result.text
    assert result.differences[0].ci95 == pytest.approx(compute_difference_ci95(accuracies[::2], accuracies[1::2]))
    assert [group.seeds for group in fewshard.compare(runs[::2], episodes=5).sides] == [[0, 1]]
    assert "nothing to compare" in cli("compare", *runs[::2], "--episodes", 5, "--out", "one.csv")[1]
    assert "each named once" in cli("compare", runs[0], runs[0] / "best.pt")[2]


@pytest.mark.parametrize("is_version_1", [False, True])
def test_compare_groups_runs_by_lineage(store, is_version_1):
    def train_run(seed, steps=1, init=None):
        run = fewshard.train(store, method="protonet", steps=steps, seed=seed, init=init).run
        if is_version_1:
            downgrade_run(run)
        return run

    short_run = train_run(0)
    reseeded_run = train_run(1)
    long_run = train_run(0, steps=2)
    short_children = [train_run(seed, init=short_run) for seed in (0, 1)]
    long_children = [train_run(seed, init=long_run) for seed in (2, 3)]
    reseeded_children = [train_run(seed, init=reseeded_run) for seed in (1, 4)]
    assert get_group_indices(*short_children, *long_children, short_run) == [[0, 1], [2, 3], [4]]
    assert get_group_indices(*short_children, *reseeded_children) == [[0, 1], [2, 3]]
    assert get_group_indices(short_children[0], reseeded_children[0], long_children[0]) == [[0, 1], [2]]


@pytest.mark.parametrize("is_version_1", [False, True])
def test_unfinished_run_is_reported_and_forms_its_own_group(store, monkeypatch, is_version_1):
    finished_runs = [fewshard.train(store, steps=4, seed=seed).run for seed in (0, 1)]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(EpisodeObjective, "forward", lambda *_: 1 / 0)
        fewshard.train(store, steps=4, seed=2, out="killed")
    if is_version_1:
        for run in [*finished_runs, "killed"]:
            downgrade_run(run)
    for checkpoint in ("killed/best.pt", "killed/last.pt"):
        result = fewshard.evaluate(checkpoint, episodes=2)
        assert not result.finished
        assert "Unfinished" in result.notes[-1]
    assert "Unfinished" in fewshard.Classifier("killed").get_notes()[-1]
    assert fewshard.evaluate(finished_runs[0], episodes=2).finished
    assert get_group_indices(*finished_runs, Path("killed")) == [[0, 1], [2]]
    fewshard.train(out="killed", resume=True)
    assert get_group_indices(*finished_runs, Path("killed")) == [[0, 1, 2]]


def test_path_list_parameters_accept_a_single_string(store):
    fewshard.train(store, method="protonet", steps=1, out="run")
    assert fewshard.report("run", episodes=2).is_file()
    assert len(fewshard.hessian("run", episodes=1, top=1).spectra) == 1
    with pytest.raises(fewshard.FewshardError, match="two checkpoints or more"):
        fewshard.compare("run")
    path = str(write_photos("support", {"a": 2, "b": 2})[0])
    assert [prediction.image for prediction in fewshard.predict(path, "support", "run").predictions] == [path]
