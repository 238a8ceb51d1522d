"""Tests of the command and of `import fewshard` in new processes, including beside a user's own modules."""

import os
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest

import fewshard

ROOT = Path(fewshard.__file__).parent
MODULE_COMMAND = [sys.executable, "-m", "fewshard"]
USER_MODULE = "raise SystemExit(f'{__file__} was imported')\n"


@pytest.fixture(autouse=True)
def python_path(monkeypatch):
    """Put the working directory ahead of fewshard, as PYTHONPATH=. does for an installed copy."""
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([".", str(ROOT)]))


@pytest.fixture(params=["script", "module"])
def command(request, tmp_path_factory):
    """Return `python -m fewshard`, or a script such as pip writes for the entry point in pyproject.toml."""
    if request.param == "module":
        return MODULE_COMMAND
    entry_point = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]["fewshard"]
    module, function = entry_point.split(":")
    script_path = tmp_path_factory.mktemp("bin") / "fewshard"
    script_path.write_text(f"import sys\nfrom {module} import {function}\nsys.exit({function}())\n")
    return [sys.executable, script_path]


def run_process(*arguments):
    return subprocess.run(list(map(str, arguments)), capture_output=True, text=True)


def test_version_option_prints_version(command):
    assert run_process(*command, "--version").stdout.split() == ["fewshard", version("fewshard")]


def test_closed_stdout_exits_with_error_message():
    process = run_process("sh", "-c", '"$@" >&-', "-", *MODULE_COMMAND, "recipes")
    assert process.returncode == 1
    assert process.stderr.startswith("Error: standard output is closed")


def test_broken_pipe_prints_no_traceback():
    with subprocess.Popen([*MODULE_COMMAND, "recipes"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout and process.stderr
        process.stdout.close()
        assert process.stderr.read() == b""


def test_command_ignores_user_modules_with_same_names(command, store):
    for name in ("cli.py", "pipeline.py", "episodes.py"):
        Path(name).write_text(USER_MODULE)
    shape = ["--way", 2, "--shot", 1, "--query", 1]
    process = run_process(*command, "freeze", "--store", store.path, *shape, "--out", "frozen.npz")
    assert process.returncode == 0, process.stderr
    assert Path("frozen.npz").is_file()


@pytest.mark.parametrize("path", ["pipeline.py", "episodes.py", "episodes/__init__.py"])
def test_import_error_names_shadowing_module(path):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(USER_MODULE)
    process = run_process(sys.executable, "-c", "import fewshard")
    assert process.returncode == 1
    assert process.stderr.splitlines()[-1].startswith(f"ImportError: {Path(path).resolve()} shadows")


def test_import_rejects_shadowing_module_that_is_already_imported():
    Path("pipeline.py").touch()
    process = run_process(sys.executable, "-c", "import pipeline, fewshard")
    assert process.stderr.splitlines()[-1].startswith(f"ImportError: {Path('pipeline.py').resolve()} shadows")


def test_import_ignores_user_cli_and_data_directory_named_episodes(store):
    Path("cli.py").write_text(USER_MODULE)
    Path("episodes").mkdir()
    script = "import fewshard, sys; fewshard.freeze(sys.argv[1], way=2, shot=1, query=1, out='episodes/frozen.npz')"
    process = run_process(sys.executable, "-c", script, store.path)
    assert process.returncode == 0, process.stderr
    assert Path("episodes/frozen.npz").is_file()
