"""The fault harness: kills commands, corrupts files and breaks connections at random, and checks the recovery."""

import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import fewshard
from fsl_train.training.loggers import read_metrics
from pipeline.remote import transfer
from pipeline.store.manifest import get_chunk_path
from pipeline.utils.checksums import compute_file_digest
from tests.helpers.servers import start_web_server

# Commands fork from a process that has imported everything, so that a kill interrupts their work and not an import.
FORKSERVER = multiprocessing.get_context("forkserver")
FORKSERVER.set_forkserver_preload(
    ["cli", "fsl_train.training.train", "fsl_train.evaluation.evaluate", "torch._dynamo", "pipeline.prepare"]
)
COMMAND_TIMEOUT_SECONDS = 300
FILE_KINDS = ("chunk", "shard", "index", "manifest", "episode file", "episode shard", "checkpoint")
CORRUPTIONS = ("bit flip", "truncation", "deletion")  # coprime in length with FILE_KINDS, so trials cover every pair
# Repeats are weights, and "" is a correct response.
SERVER_FAULTS = ("", "", "", "drop", "drop", "drop", "no range", "no range", "500", "503", "corrupt")


class CommandResult(NamedTuple):
    exit_code: int | None
    output: str  # standard output and standard error
    seconds: float


class CorruptionTarget(NamedTuple):
    path: str
    eval_options: list[str]  # with which `eval` reads the file
    repair_arguments: list[str] | None  # the command that restores it, if there is one


class FaultHarness:
    """Runs trials in `directory`, on the store that `prepare_arguments` describe. A failure raises AssertionError.

    `seed` selects the faults, and corrupt shards are read with one of `tar_loaders`.
    """

    def __init__(self, directory: Path, prepare_arguments: list[str], seed: int, tar_loaders: Sequence[str]) -> None:
        self._directory = directory
        self._rng = random.Random(seed)
        self._tar_loaders = tar_loaders
        freeze = ["freeze", "--store", "prepare", "--shot", "1", "--query", "2"]
        model = ["--method", "protonet", "--way", "3", "--shot", "1", "--query", "2"]
        # Each takes its output path as one more argument. That of its reference output is the command's name.
        self._commands = {
            "prepare": ["prepare", *prepare_arguments, "--out"],
            "push": ["push", "prepare"],
            "pull": ["pull", "push", "--out"],
            "freeze": [*freeze, "--with-images", "--out"],
            "train": ["train", "--store", "prepare", *model, "--steps", "40", "--resume", "--out"],
        }
        self._durations = {
            name: self._check_command(*command, name).seconds for name, command in self._commands.items()
        }
        # The first run compiled kernels.
        self._durations["train"] = self._check_command(*self._commands["train"], "warm").seconds
        self._check_command(*freeze, "--out", "episodes.npz")
        for name in ("episodes.npz", "freeze"):
            self._check_command("push", name, f"published/{name}")
        self._expected_digests = {name: compute_digests(directory / name) for name in [*self._commands, "episodes.npz"]}

    def run_trials(self, kill_count: int, corruption_count: int, server_fault_count: int) -> Iterator[str]:
        """Run `kill_count`, `corruption_count` and `server_fault_count` trials. Yield each one's kind as it passes."""
        command_names = list(self._commands)
        for index in range(kill_count):
            yield self.run_kill_trial(command_names[index % len(command_names)])
        for index in range(corruption_count):
            yield self.run_corruption_trial(FILE_KINDS[index % len(FILE_KINDS)], CORRUPTIONS[index % len(CORRUPTIONS)])
        for index in range(server_fault_count):
            yield self.run_server_trial("pull" if index % 2 else "verify")

    def run_kill_trial(self, name: str) -> str:
        """Kill the command `name` at a random time, and check that running it again gives the reference output."""
        output_directory = self._directory / "again"
        command = [*self._commands[name], output_directory.name]
        expected_digests = self._expected_digests[name]
        max_delay = self._durations[name]
        while self._run_command(*command, timeout=self._rng.uniform(0, max_delay)).exit_code == 0:
            shutil.rmtree(output_directory)  # it finished before the kill
            max_delay *= 0.9
        if name != "train" and (output_directory / "manifest.json").exists():
            is_complete = compute_digests(output_directory).items() >= expected_digests.items()
            _require(is_complete, f"Partial output of {name} is visible.")
        if name not in ("prepare", "freeze") or not output_directory.exists():
            self._check_command(*command)
        if name == "train":
            is_same_run = _read_run_results(output_directory) == _read_run_results(self._directory / name)
            _require(is_same_run, "The resumed run differs from the uninterrupted one.")
        else:
            _require(compute_digests(output_directory) == expected_digests, f"The second {name} wrote different bytes.")
        for path, digests in self._expected_digests.items():
            _require(compute_digests(self._directory / path) == digests, f"The earlier output {path} changed.")
        shutil.rmtree(output_directory)
        return f"SIGKILL during {name}"

    def run_corruption_trial(self, file_kind: str, corruption: str) -> str:
        """Apply `corruption` to a file of `file_kind`. Check that `eval` names the file, and that `pull` repairs it."""
        target = self._select_corruption_targets()[file_kind]
        path = self._directory / target.path
        original = path.read_bytes()
        offset = self._corrupt_file(path, corruption)
        description = f"{corruption} at byte {offset} of {target.path}"
        result = self._run_command("eval", "--ckpt", "train/best.pt", "--out", "result.json", *target.eval_options)
        is_named = target.path.removeprefix("pull/").removeprefix("freeze/") in result.output
        _require(result.exit_code == 1 and is_named, f"No error names the {description}.", result)
        if target.repair_arguments:
            self._check_command(*target.repair_arguments)
            _require(path.read_bytes() == original, f"pull did not repair the {description}.")
        else:
            path.write_bytes(original)
        return f"corrupt {file_kind}"

    def run_server_trial(self, name: str) -> str:
        """Run the command `name`, pull or verify, on a faulty server. Check that it keeps no corrupt file."""
        command = ["pull", "--out", "fetched"] if name == "pull" else ["verify"]
        expected_digests = self._expected_digests["push"]
        with start_web_server(self._directory) as server:
            server.faults = self._rng.choices(SERVER_FAULTS, k=self._rng.randrange(4, 30))
            result = self._run_command(*command, f"{server.url}/push")
            _require(result.exit_code == 0 or "Error: " in result.output, f"{name} failed with no message.", result)
            for directory_name in ("cache", "fetched", ".fetched.partial"):
                digests = compute_digests(self._directory / directory_name)
                digests.pop("lock", None)
                _require({*digests.values()} <= {*expected_digests.values()}, f"{directory_name} has a corrupt file.")
            server.faults = []
            self._check_command(*command, f"{server.url}/push")
        if name == "pull":
            _require(compute_digests(self._directory / "fetched") == expected_digests, "The pulled copy differs.")
        shutil.rmtree(self._directory / ("fetched" if name == "pull" else "cache"))
        return f"a faulty server, {'failed and then resumed' if result.exit_code else 'retried'}"

    def _select_corruption_targets(self) -> dict[str, CorruptionTarget]:
        """Return one file of each of `FILE_KINDS`. The chunk, the shard and its loader are random."""
        store = fewshard.open_store(self._directory / "pull")
        shard = self._rng.choice(store.manifest.splits["test"].shards)
        chunk_path = get_chunk_path(self._rng.choice(store.get_rows("test")) // store.manifest.chunk_rows)
        store_options = ["--store", "pull"]
        tar_options = [*store_options, "--loader", self._rng.choice(self._tar_loaders)]
        pull_store = ["pull", "push", "--out", "pull"]
        pull_episode_file = ["pull", "published/episodes.npz", "--out", "episodes.npz"]
        pull_shards = ["pull", "published/freeze", "--out", "freeze"]
        return {
            "chunk": CorruptionTarget(f"pull/{chunk_path}", store_options, pull_store),
            "shard": CorruptionTarget(f"pull/{shard.path}", tar_options, pull_store),
            "index": CorruptionTarget(f"pull/{shard.index}", tar_options, pull_store),
            "manifest": CorruptionTarget("pull/manifest.json", store_options, pull_store),
            "episode file": CorruptionTarget("episodes.npz", ["--frozen", "episodes.npz"], pull_episode_file),
            "episode shard": CorruptionTarget("freeze/shards/episodes-000000.tar", ["--frozen", "freeze"], pull_shards),
            "checkpoint": CorruptionTarget("train/best.pt", [], None),
        }

    def _corrupt_file(self, path: Path, corruption: str) -> int:
        """Apply `corruption` to `path` at a random offset, and return the offset."""
        content = bytearray(path.read_bytes())
        offset = self._rng.randrange(len(content.rstrip(b"\n")))
        content[offset] ^= 1 << self._rng.randrange(8)
        if corruption == "deletion":
            path.unlink()
        else:
            path.write_bytes(content[:offset] if corruption == "truncation" else content)
        return offset

    def _run_command(self, *arguments: str, timeout: float = COMMAND_TIMEOUT_SECONDS) -> CommandResult:
        """Run the command line with `arguments` in a child process, which gets SIGKILL after `timeout` seconds."""
        environment = {**os.environ, "FEWSHARD_CACHE": str(self._directory / "cache"), "no_proxy": "127.0.0.1"}
        with tempfile.NamedTemporaryFile("r") as log:
            process = FORKSERVER.Process(target=_run_cli, args=(arguments, self._directory, environment, log.name))
            process.start()
            start_time = time.perf_counter()
            process.join(timeout)
            process.kill()
            process.join()
            result = CommandResult(process.exitcode, log.read(), time.perf_counter() - start_time)
        _require("Traceback" not in result.output, f"{arguments} printed a traceback.", result)
        return result

    def _check_command(self, *arguments: str) -> CommandResult:
        """Run the command line with `arguments`, which must succeed."""
        result = self._run_command(*arguments)
        _require(result.exit_code == 0, f"{arguments} failed.", result)
        return result


def compute_digests(path: Path) -> dict[str, str]:
    """Return the digest of the file at `path`, or of each file under it. Like a reader, it ignores hidden files."""
    files = [path] if path.is_file() else [child for child in path.rglob("[!.]*") if child.is_file()]
    return {str(file.relative_to(path)): compute_file_digest(file) for file in files}


def _run_cli(arguments: Sequence[str], directory: Path, environment: dict[str, str], log_path: str) -> None:
    import cli
    from fsl_train.training import trainer

    os.chdir(directory)
    os.environ.update(environment)
    for descriptor in (1, 2):
        os.dup2(os.open(log_path, os.O_WRONLY | os.O_APPEND), descriptor)
    trainer.SAVE_SECONDS = 0.1  # so that kills interrupt saves
    transfer.RETRY_SECONDS = 0.01
    sys.argv = ["fewshard", *arguments]
    cli.main()


def _read_run_results(run_directory: Path) -> list[object]:
    """Return the weights and the metrics in `run_directory`, without the times."""
    results: list[object] = []
    for name in ("best.pt", "last.pt"):
        weights = fewshard.load_model(run_directory / name).state_dict()
        results += [tensor.numpy().tobytes() for tensor in weights.values()]
    return results + [{**record, "seconds": 0} for record in read_metrics(run_directory / "metrics.jsonl")]


def _require(condition: object, message: str, result: CommandResult | None = None) -> None:
    if not condition:
        raise AssertionError(f"{message}\n{result.output if result else ''}")
