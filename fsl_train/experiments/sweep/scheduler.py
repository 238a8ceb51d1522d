"""Runs jobs: in this process when there is one device, and otherwise in one worker process a device."""

import multiprocessing
import os
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import torch

from fsl_train.experiments.sweep.jobs import Job
from fsl_train.models.plugins import get_loaded_plugins, load_plugin
from fsl_train.runtime.device import list_usable_gpus, select_device
from fsl_train.runtime.process import configure_process
from pipeline.utils.console import logger
from pipeline.utils.errors import FewshardError, get_error_message

Failures = dict[Path, str]  # error messages, by the output path of the job


def select_devices(device: str) -> list[str]:
    """Return a device name a worker for the option `device`: every GPU for auto, or a list such as cuda:0,cuda:0."""
    if device == "auto":
        return list_usable_gpus() or ["cpu"]
    return [str(select_device(name.strip())) for name in device.split(",")]


def run_jobs(jobs: Sequence[Job], devices: Sequence[str]) -> Failures:
    """Run those `jobs` whose output is missing on `devices`. A failed job also fails the jobs that depend on it."""
    queue = _JobQueue(jobs)
    if len(devices) == 1:
        while job := queue.pop_ready_job(devices[0]):
            queue.finish_job(job, _execute_job(job, devices[0]))
    else:
        _run_in_workers(queue, devices)
    return queue.failures


class _JobQueue:
    """The unfinished jobs, with one job for each output path."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._pending_jobs: dict[Path, Job] = {}
        for job in jobs:
            if not job.output_path.exists():
                self._pending_jobs.setdefault(job.output_path, job)
        self._job_count = len(self._pending_jobs)
        self._unfinished_paths = set(self._pending_jobs)  # pending or running
        self.failures: Failures = {}

    def pop_ready_job(self, device: str) -> Job | None:
        """Remove and return the first job whose dependency has finished, and log that it runs on `device`."""
        job = next((job for job in self._pending_jobs.values() if job.dependency not in self._unfinished_paths), None)
        if job:
            del self._pending_jobs[job.output_path]
            logger.info(f"[{self._job_count - len(self._pending_jobs)}/{self._job_count}] {job.label}, on {device}")
        return job

    def finish_job(self, job: Job, error: str | None) -> None:
        """Record that `job` has ended, with the message `error` if it failed."""
        self._unfinished_paths.remove(job.output_path)
        if error is not None:
            logger.warning(f"Failed: {job.label}. {error}")
            self._propagate_failure(job.output_path, error)

    def _propagate_failure(self, output_path: Path, error: str) -> None:
        self.failures[output_path] = error
        for dependent_path in [path for path, job in self._pending_jobs.items() if job.dependency == output_path]:
            del self._pending_jobs[dependent_path]
            self._unfinished_paths.remove(dependent_path)
            self._propagate_failure(dependent_path, error)


def _execute_job(job: Job, device: str) -> str | None:
    """Run `job` on `device`, and return its error message if it fails."""
    try:
        job.execute(job.output_path, device)
    except (FewshardError, OSError) as error:
        return get_error_message(error)
    except Exception as error:  # such as running out of memory, or a plugin's bug
        traceback.print_exc()
        return f"{type(error).__name__}: {error}"
    return None


def _execute_job_in_worker(job: Job, device: str) -> str | None:
    try:
        return _execute_job(job, device)
    except SystemExit:  # SIGTERM, once the run is saved. The pool would catch it, and outlive a terminated parent.
        os._exit(1)


def _run_in_workers(queue: _JobQueue, devices: Sequence[str]) -> None:
    thread_count = max(1, torch.get_num_threads() // len(devices))
    # One pool a worker, so that a process that dies fails no other job.
    pools = [_create_worker_pool(device, thread_count) for device in devices]

    def submit_job(worker_index: int, job: Job) -> Future[str | None]:
        device = devices[worker_index]
        try:
            return pools[worker_index].submit(_execute_job_in_worker, job, device)
        except BrokenProcessPool:
            pools[worker_index] = _create_worker_pool(device, thread_count)
            return pools[worker_index].submit(_execute_job_in_worker, job, device)

    running_jobs: dict[Future[str | None], tuple[int, Job]] = {}
    try:
        while True:
            busy_indices = {worker_index for worker_index, _ in running_jobs.values()}
            for worker_index in sorted(set(range(len(devices))) - busy_indices):
                if job := queue.pop_ready_job(devices[worker_index]):
                    running_jobs[submit_job(worker_index, job)] = worker_index, job
            if not running_jobs:
                return
            for future in wait(running_jobs, return_when=FIRST_COMPLETED).done:
                _, job = running_jobs.pop(future)
                try:
                    queue.finish_job(job, future.result())
                except BrokenProcessPool:
                    queue.finish_job(job, "Its process died, perhaps for lack of memory.")
    finally:
        for pool in pools:
            pool.shutdown(cancel_futures=True)


def _create_worker_pool(device: str, thread_count: int) -> ProcessPoolExecutor:
    initializer: Callable[..., None] = _initialize_worker
    arguments = (device, thread_count, get_loaded_plugins())
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer, arguments)


def _initialize_worker(device: str, thread_count: int, plugin_paths: list[Path]) -> None:
    configure_process()
    logger.disabled = True
    torch.set_num_threads(thread_count)
    if device.startswith("cuda:"):
        torch.cuda.set_device(device)
    for path in plugin_paths:
        load_plugin(path)
