"""The process group that torchrun starts for one run, and its collectives."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fsl_train.runtime.device import list_usable_gpus, select_device
from pipeline.utils.console import suppress_output
from pipeline.utils.errors import FewshardError, get_error_message

TIMEOUT_MINUTES = 30  # for a rank that is alive but does not respond. Rank 0 may be fetching a store or validating.


class RankLostError(FewshardError):
    """A collective failed, because another rank died or timed out."""


@dataclass(frozen=True)
class DistributedContext:
    """This process's position in the group. The default is a single process."""

    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def get_rank_slice(self, episode_count: int) -> slice:
        """Return this rank's slice of a step's `episode_count` episodes. Rank 0's is never empty."""
        start, stop = (-(-episode_count * rank // self.world_size) for rank in (self.rank, self.rank + 1))
        return slice(start, stop)

    def run_and_broadcast[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0. Return its result, or raise its error, on every rank."""
        if self.world_size == 1:
            return function()
        payload: list[Any] = [None, None]
        if self.is_main_process:
            try:
                payload[0] = function()
            except (FewshardError, OSError) as error:
                payload[1] = get_error_message(error)
        with _report_lost_rank():
            dist.broadcast_object_list(payload, 0)
        result, error_message = payload
        if error_message is not None:
            raise FewshardError(error_message if self.is_main_process else "Rank 0 has stopped, and says why.")
        return result

    def all_reduce_sum(self, tensors: list[Tensor]) -> None:
        """Replace each of `tensors` by its sum over the ranks, in one collective."""
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        with _report_lost_rank():
            dist.all_reduce(flat)
        for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(total.view_as(tensor))


SINGLE_PROCESS = DistributedContext()


@contextmanager
def init_distributed(device: str) -> Iterator[tuple[DistributedContext, str]]:
    """Join torchrun's group, if any. Yield the context, and this rank's form of `device`. Only rank 0 logs."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield SINGLE_PROCESS, device
        return
    if device == "cuda" or (device == "auto" and list_usable_gpus()):
        device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    is_gpu = select_device(device).type == "cuda"
    if is_gpu:
        torch.cuda.set_device(device)
    owns_group = not dist.is_initialized()
    if owns_group:
        dist.init_process_group("nccl" if is_gpu else "gloo", timeout=timedelta(minutes=TIMEOUT_MINUTES))
    try:
        with suppress_output(dist.get_rank() > 0):
            yield DistributedContext(dist.get_rank(), dist.get_world_size()), device
    finally:
        if owns_group:
            dist.destroy_process_group()


@contextmanager
def _report_lost_rank() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankLostError(
            f"Another rank has died, or has not responded for {TIMEOUT_MINUTES} minutes. The run's checkpoints are "
            "valid: continue it with --resume, on any number of ranks."
        ) from error
