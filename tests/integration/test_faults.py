"""A seeded sample of the fault harness's trials, and the faults that need only one trial."""

import itertools
import math
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import fewshard
from episodes.loaders import webdataset
from pipeline.remote import transfer
from pipeline.utils.errors import FewshardError
from pipeline.utils.filesystem import create_directory_atomically, lock_path
from tests.helpers.faults import CORRUPTIONS, FILE_KINDS, FaultHarness, compute_digests
from tests.helpers.loaders import needs_dali
from tests.helpers.runs import train_until_crash
from tests.helpers.servers import SILENCE_SECONDS
from tests.helpers.stores import generate_encoded_image

CLI_WITH_FILE_SIZE_LIMIT = f"""
import resource, sys

sys.path.insert(0, {str(Path(fewshard.__file__).parent)!r})
import cli

resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
cli.main()
"""


def create_harness(directory, tar_loader):
    rng = np.random.default_rng(0)
    for index in range(15 * 6):
        class_directory = directory / "images" / ("train", "val", "test")[index % 3] / f"kind-{index % 15}"
        class_directory.mkdir(parents=True, exist_ok=True)
        (class_directory / f"{index}.png").write_bytes(generate_encoded_image(rng, (24, 24)))
    return FaultHarness(directory, ["folder", "--source", "images", "--size", "16"], seed=0, tar_loaders=[tar_loader])


def test_commands_recover_from_random_faults(tmp_path):
    harness = create_harness(tmp_path, "webdataset")
    trials = harness.run_trials(kill_count=5, corruption_count=len(FILE_KINDS) * len(CORRUPTIONS), server_fault_count=4)
    assert len(set(trials)) >= 5 + len(FILE_KINDS) + 1


@needs_dali
def test_dali_loader_rejects_corrupt_shards(tmp_path):
    harness = create_harness(tmp_path, "dali")
    for file_kind, corruption in itertools.product(["shard", "index"], CORRUPTIONS):
        harness.run_corruption_trial(file_kind, corruption)


@pytest.mark.parametrize("command", ["freeze", "shards", "pull", "train"])
def test_concurrent_writer_is_rejected(store, command):
    run_second_writer = {
        "freeze": lambda: fewshard.freeze(store, way=2, shot=1, query=1, out="out"),
        "shards": lambda: fewshard.freeze(store, way=2, shot=1, query=1, out="out", with_images=True),
        "pull": lambda: fewshard.pull(store.path, "out"),
        "train": lambda: fewshard.train(store, steps=1, out="out"),
    }[command]
    first_writer = lock_path(Path("out")) if command == "freeze" else create_directory_atomically(Path("out"))
    with first_writer, pytest.raises(FewshardError, match="Another command is writing"):
        run_second_writer()


@pytest.mark.parametrize(
    "arguments",
    [
        ["pull", "STORE", "--out", "new"],
        ["push", "STORE", "new"],
        ["freeze", "--store", "STORE", "--way", 2, "--shot", 1, "--query", 1, "--with-images", "--out", "new"],
        ["train", "--resume", "--out", "earlier"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_write_failure_stops_command_and_preserves_earlier_output(store, arguments):
    train_until_crash(0, store, method="protonet", steps=1, out="earlier")
    expected_digests = compute_digests(Path("earlier/last.pt"))
    arguments = [str(store.path if argument == "STORE" else argument) for argument in arguments]
    command = [sys.executable, "-B", "-c", CLI_WITH_FILE_SIZE_LIMIT, *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 1
    assert "File too large" in process.stderr
    assert "Traceback" not in process.stderr
    assert compute_digests(Path("earlier/last.pt")) == expected_digests
    assert not Path("new/manifest.json").exists()


def test_pull_times_out_on_unresponsive_server(store, web, monkeypatch):
    fewshard.push(store, web.root / "store")
    monkeypatch.setattr(transfer, "TIMEOUT_SECONDS", 0.2)
    web.faults = ["silent"] * 99
    start_time = time.monotonic()
    with pytest.raises(FewshardError, match="timed out"):
        fewshard.pull(f"{web.url}/store")
    assert len(web.requests) == transfer.MAX_ATTEMPTS
    assert time.monotonic() - start_time < SILENCE_SECONDS


@pytest.mark.parametrize("min_reads", [1.5, math.inf], ids=["decoded-once", "streamed"])
def test_loader_thread_failure_stops_run_and_allows_resume(store, monkeypatch, min_reads):
    monkeypatch.setattr("episodes.loaders.tar.MIN_READS_PER_IMAGE", min_reads)
    decode_image = webdataset.decode_pixels
    call_counter = itertools.count(1)

    def decode_with_truncation(data, *arguments):
        return decode_image(data if next(call_counter) < 45 else data[:9], *arguments)

    with monkeypatch.context() as patch, pytest.raises(FewshardError, match="could not read images of"):
        patch.setattr(webdataset, "decode_pixels", decode_with_truncation)
        fewshard.train(store, method="protonet", steps=20, loader="webdataset", out="run")
    assert fewshard.train(out="run", resume=True).steps == 20
