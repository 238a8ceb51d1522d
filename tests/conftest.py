"""Fixtures and hooks for all tests."""

import os
from pathlib import Path

import pytest
import torch

MAX_HUB_TIMEOUT_SECONDS = 300


def pytest_configure():
    # The hub's client reads these on import, and passes them to epoll, which overflows above about 2,000,000 s.
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        if name in os.environ:
            os.environ[name] = str(min(int(os.environ[name]), MAX_HUB_TIMEOUT_SECONDS))
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    """Run each test in an empty directory, with its own cache, and with no download mirror or AWS configuration."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEWSHARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("FEWSHARD_MIRROR", (tmp_path / "no-mirror").as_uri())
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws-config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "aws-credentials"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def web(tmp_path, monkeypatch):
    """Yield a loopback `WebServer` for the directory `served`. Set its `faults` to inject errors."""
    from tests.helpers.servers import start_web_server

    monkeypatch.setattr("pipeline.remote.transfer.RETRY_SECONDS", 0)
    (tmp_path / "served").mkdir()
    with start_web_server(tmp_path / "served") as server:
        yield server


@pytest.fixture(scope="session")
def real_data():
    """Return the directory of the real datasets, or skip the test."""
    directory = os.environ.get("FEWSHARD_TEST_DATA")
    if not directory:
        pytest.skip("FEWSHARD_TEST_DATA is not set")
    return Path(directory)


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """Return a tiny store to train on: 6 train classes of 8 images, and 4 val and 4 test classes of 6."""
    from tests.helpers.stores import make_store

    return make_store(tmp_path_factory.mktemp("shared") / "store")


@pytest.fixture
def cli(monkeypatch, capsys):
    """Return a function that runs the command line in this process, and returns its exit code, stdout and stderr."""
    from cli import main

    def run_command(*arguments):
        monkeypatch.setattr("sys.argv", ["fewshard", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        exit_code = exit_info.value.code
        stdout, stderr = capsys.readouterr()
        if isinstance(exit_code, str):  # the interpreter would print it, and exit with 1
            return 1, stdout, stderr + exit_code
        return int(exit_code or 0), stdout, stderr

    return run_command
