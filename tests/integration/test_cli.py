"""End-to-end tests of the commands."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import fewshard
from fsl_train.models.backbones import BACKBONES
from fsl_train.models.methods import METHODS
from tests.helpers.loaders import TAR_LOADERS
from tests.helpers.stores import make_store

ROOT = Path(fewshard.__file__).parent


def test_help_imports_neither_torch_nor_numpy():
    script = "import sys, cli; cli.app(['--help'], standalone_mode=False); print({'torch', 'numpy'} & {*sys.modules})"
    stdout = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert "prepare" in stdout
    assert stdout.splitlines()[-1] == "set()"


@pytest.mark.parametrize("loader", TAR_LOADERS)
def test_commands_default_to_only_store_and_newest_run(cli, tmp_path, loader):
    store = make_store(tmp_path / "stores" / "only")
    cli("train", "--steps", 1)
    exit_code, stdout, _ = cli("train", "--episodes", 5, "--loader", loader, "--steps", 3, "--json")
    train_result = json.loads(stdout)
    assert exit_code == 0
    assert train_result["steps"] == 3
    assert train_result["seconds"] > 0

    exit_code, stdout, stderr = cli("eval", "--ckpt", "best.pt")
    assert exit_code == 0
    assert train_result["checkpoint"] in stderr
    for expected in ("Accuracy", "95% interval", "4-way 3-shot", store.fingerprint):
        assert expected in stdout
    assert {"accuracy", "ci95"} <= json.loads(cli("eval", "--ckpt", "best.pt", "--json")[1]).keys()

    train_split = json.loads(cli("info", "--json")[1])["splits"]["train"]
    assert (train_split["classes"], train_split["images"]) == (6, 48)
    assert "is valid" in cli("verify")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train"], "Choose one with --store: stores/a, stores/b"),
        (["eval", "--ckpt", "best.pt"], "no run under runs/"),
        (["train", "--store", "a", "--recipe", "missing"], "protonet-paper"),
        (["train", "--store", "a", "--recipe", "missing.toml"], "Cannot read the recipe"),
        (["train", "--store", "a", "--method", "missing"], "Unknown method"),
        (["train", "--store", "a", "--out", "stores/a/manifest.json/run"], "manifest.json"),
        (["train", "--resume"], "no run under runs/"),
        (["train", "--plugin", "missing.py"], "not a Python file"),
        (["prepare", "imagenet"], "Unknown dataset"),
        (["prepare", "omniglot", "--crop", "box"], "no effect"),
        (["info", "missing"], "not a store"),
    ],
)
def test_invalid_arguments_exit_with_error_message(cli, tmp_path, arguments, message):
    for name in "ab":
        make_store(tmp_path / "stores" / name, {"train": [4] * 2, "val": [4] * 2})
    exit_code, stdout, stderr = cli(*arguments)
    assert exit_code != 0
    assert not stdout
    assert message in stderr


def test_prepare_rejects_deeply_nested_directories(cli):
    Path("source", *["d"] * 150).mkdir(parents=True)
    assert "nested over 100 deep" in cli("prepare", "folder", "--source", "source")[2]


def test_printed_recipe_can_be_edited_and_trained(cli, store):
    assert "protonet-paper" in cli("recipes")[1]
    Path("edited.toml").write_text(cli("recipes", "default")[1].replace('"pyramid"', '"conv6"'), "utf-8-sig")
    assert "on conv6" in cli("train", "--store", store.path, "--recipe", "edited.toml", "--steps", 2)[2]


def test_documented_plugin_trains_and_checkpoint_does_not_import_it(cli, store, monkeypatch):
    for registry in (METHODS, BACKBONES):
        monkeypatch.setattr(registry, "added", {})
    source = (ROOT / "docs" / "plugins.md").read_text().split("```python\n")[1].split("```")[0]
    Path("plugin.py").write_text(source + "\nopen('imported', 'w').close()\n")
    exit_code, stdout, _ = cli("check", "--plugin", "plugin.py", "--size", 32)
    assert exit_code == 0
    assert "nearest on conv4" in stdout
    assert "protonet on tiny" in stdout
    model_options = ["--method", "nearest", "--backbone", "tiny", "--set", "options.scale=5"]
    assert cli("train", "--plugin", "plugin.py", "--store", store.path, *model_options, "--steps", 2)[0] == 0

    Path("imported").unlink()
    command = [sys.executable, str(ROOT / "cli.py"), "eval", "--ckpt", "best.pt"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 1
    assert "plugin.py" in process.stderr
    assert "Traceback" not in process.stderr
    assert not Path("imported").exists()
    assert "Accuracy" in subprocess.check_output([*command, "--plugin", "plugin.py"], text=True)


def test_demo_learns_and_draws_episode(cli, monkeypatch):
    monkeypatch.setattr("fsl_train.experiments.demo.STEPS", 60)
    exit_code, stdout, _ = cli("demo", "--json")
    result = json.loads(stdout)
    assert exit_code == 0
    assert result["way"] == 20
    assert result["accuracy"] > 60
    assert Image.open(result["picture"]).width > 500
    assert not Path("stores").exists()
    assert not Path("runs").exists()
