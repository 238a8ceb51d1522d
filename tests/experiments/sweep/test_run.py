"""`sweep` from end to end: its runs, reports, resumption and validation."""

import csv
import json
from dataclasses import asdict
from pathlib import Path

import pytest
from PIL import Image

from fsl_train.checkpoint import Checkpoint
from fsl_train.training.step import TrainStep
from fsl_train.training.train import train
from pipeline.utils.errors import FewshardError
from tests.helpers.runs import read_run_metrics
from tests.helpers.stores import make_store
from tests.helpers.sweeps import have_equal_weights


def find_test_result(run):
    return next(Path(run).glob("test-*.json"))


def test_cell_matches_train_and_is_reported_in_every_format(run_sweep, store):
    result = run_sweep('[axes]\nlr = [0.01, 0.02]\n[published]\n"" = ["76.70 ± 0.64", ""]', seeds=2, plots=True)
    cell = result.cells[1]
    settings = {"lr": 0.02, "steps": 4, "test.query": 2}
    expected_run = train(
        store, recipe="protonet-paper", way=3, test_way=3, shot=1, query=1, settings=settings, seed=1, device="cpu"
    ).run
    assert have_equal_weights(expected_run, cell.runs[1])
    tests = [json.loads(find_test_result(run).read_text()) for run in cell.runs]
    assert [(test["split"], test["accuracy"]) for test in tests] == [("test", accuracy) for accuracy in cell.accuracies]

    output_directory = Path("sweeps/grid")
    accuracy_text = f"{cell.accuracy:.2f} ± {cell.ci95:.2f}"
    assert accuracy_text in result.text
    assert f"| 0.02 | {accuracy_text} |  |" in (output_directory / "results.md").read_text("utf-8")
    assert r"76.70 $\pm$ 0.64 \\" in (output_directory / "results.tex").read_text("utf-8")
    rows = list(csv.DictReader((output_directory / "results.csv").read_text("utf-8").splitlines()))
    assert rows[0]["published"] == "76.70"
    assert float(rows[1]["accuracy"]) == cell.accuracy
    assert Image.open(output_directory / "curves-1.png").format == "PNG"
    record = json.loads((output_directory / "sweep.json").read_text())
    del record["format_version"]
    assert record == json.loads(json.dumps(asdict(result), default=str))


def test_shared_and_finished_runs_are_trained_once(run_sweep, learning_rates):
    body = """
        [axes.training]
        base = {}
        slow = { finetune = { way = 2, lr = 1e-4, steps = 2 } }
        fast = { finetune = { way = 2, lr = 1e-2, steps = 2 } }
        [axes.test]
        two = { eval.way = 2 }
        three = {}
    """
    result = run_sweep(body)
    assert learning_rates == [1e-3] * 4 + [1e-4] * 2 + [1e-2] * 2
    base_cell, *_, finetuned_cell = result.cells
    assert Path(Checkpoint.load(Path(finetuned_cell.runs[0], "best.pt")).init).parent.samefile(base_cell.runs[0])
    assert finetuned_cell.cost["step"] == 6

    learning_rates.clear()
    assert run_sweep(body).text == result.text
    equivalent_result = run_sweep("[axes]\nlr = [1e-3]\n'options.metric' = ['euclidean']", name="other")
    assert equivalent_result.cells[0].runs == base_cell.runs
    filtered_result = run_sweep(body, only=["training=fast", "test=two"])
    assert [cell.name for cell in filtered_result.cells] == ["training=fast test=two"]
    assert not learning_rates

    other_store = make_store(Path("new"), seed=1)
    assert run_sweep(body, stores=[other_store.path], only=["training=base"]).cells[0].runs != base_cell.runs


def test_interrupted_sweep_resumes_within_run(run_sweep, learning_rates, monkeypatch):
    uninterrupted = run_sweep("[axes]\nlr = [0.01]", out="uninterrupted")
    monkeypatch.setattr("fsl_train.training.trainer.SAVE_SECONDS", 0)
    take_step = TrainStep.__call__

    def take_step_or_interrupt(self, batch, lr):
        if len(learning_rates) == 6:
            raise KeyboardInterrupt
        return take_step(self, batch, lr)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainStep, "__call__", take_step_or_interrupt)
        run_sweep("[axes]\nlr = [0.01]")
    resumed = run_sweep("[axes]\nlr = [0.01]")
    assert len(learning_rates) == 8
    assert have_equal_weights(uninterrupted.cells[0].runs[0], resumed.cells[0].runs[0])


def test_failed_cells_are_reported_and_do_not_stop_others(run_sweep):
    result = run_sweep("""
        [axes.kind]
        typo = { lrr = 1 }
        diverges = { optimizer = "sgd", lr = 1e30, finetune.lr = 1e-3 }
        missing_store = { store.dataset = "cub", store.crop = "box" }
        valid = {}
    """)
    assert result.failed == ["kind=typo", "kind=diverges", "kind=missing_store"]
    for cell, cause in zip(result.cells, ["lrr", "finite", "prepare cub --crop box"], strict=False):
        assert cause in cell.error
        assert cause in result.text
    assert "In Python" not in result.text
    assert result.cells[3].accuracy > 0


def test_best_of_selects_by_validation_and_limits_hessians_to_selected_cells(run_sweep):
    body = "hessian = { episodes = 1, query = 1, top = 1 }\n[axes]\nquery = [1]\nlr = [1e-5, 1e-2, 1e-3]"
    runs = [cell.runs[0] for cell in run_sweep(body, 'best_of = "lr"').cells]
    losses = [min(line["loss"] for line in read_run_metrics(run, "val")) for run in runs]
    expected = [loss == min(losses) for loss in losses]
    for run, is_best in zip(runs, expected, strict=True):  # make the test accuracies favour the other cells
        path = find_test_result(run)
        path.write_text(json.dumps(json.loads(path.read_text()) | {"accuracy": 1 if is_best else 99}))

    result = run_sweep(body, 'best_of = "lr"', plots=True)
    assert [cell.chosen for cell in result.cells] == expected
    assert [bool(cell.spectra) for cell in result.cells] == expected
    assert " 1.00 ± " in result.text
    assert "99.00" not in result.text
    assert Path("sweeps/grid/hessian-1.png").exists()


@pytest.mark.parametrize(
    ("header", "body", "options", "message"),
    [
        ("", "", {}, "axes"),
        ("colums = []", "[axes]\nlr = [1]", {}, "colums: unknown key"),
        ('rows = ["rl"]', "[axes]\nlr = [1]", {}, "Unknown axis 'rl'"),
        ('extends = "grid.toml"', "", {}, "extends itself"),
        ("", "[axes]\nlr = []", {}, "needs a value"),
        ("", "[axes]\nlr = [1]\n[[rules]]\nskip = true", {}, "every rule needs"),
        ("", "[axes]\nlr = [1]\n[[rules]]\nwhen.lr = 2", {}, "Unknown lr '2'"),
        ("", "[axes]\nlr = [1, 2]\n[published]\n'' = ['50']", {}, "for each of 1, 2"),
        ("", "[axes]\nlrr = [1]", {}, "lrr: unknown key"),
        ("", "[axes]\n'settings.lr' = [1]", {}, "settings: unknown key"),
        ("", "[axes]\n'eval.way' = [9]", {}, "No cell can run"),
        ("", "[axes]\nlr = [1]", {"only": ["lr"]}, "AXIS=LABEL"),
        ("", "[axes]\nlr = [1]", {"budget": float("nan")}, "--budget"),
        ("", "[axes]\nlr = [1]", {"device": "cpu,tpu"}, "no device 'tpu'"),
        ("", "[axes]\nlr = [1]", {"out": "."}, "not a sweep's directory"),
    ],
)
def test_sweep_rejects_invalid_input_before_writing(run_sweep, header, body, options, message):
    with pytest.raises(FewshardError, match=message):
        run_sweep(body, header, **options)
    assert not Path("sweeps").exists()
