"""Replays a step's GPU work as one CUDA graph, which saves the host from launching each kernel."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from episodes.batch import Batch
from episodes.cuda_runtime import GPU_LOCK
from pipeline.utils.console import logger

WARMUP_STEPS = 2  # eager steps, in which kernels compile and the optimiser creates its state


class CudaGraphRunner:
    """Calls `function`, which must launch the same kernels for batches of one shape, and never synchronise.

    After a failed capture, every call runs `function` eagerly.
    """

    def __init__(self, function: Callable[[Batch], Tensor], device: torch.device) -> None:
        self._function = function
        self._stream = CaptureStream(device)
        self._shapes: list[torch.Size] = []
        self._replay: Callable[[], Tensor] | None = None
        self._has_failed = False

    @property
    def is_captured(self) -> bool:
        """Whether the last call replayed a graph."""
        return self._replay is not None

    def __call__(self, batch: Batch) -> Tensor:
        tensors = batch.tensors.values()
        shapes = [tensor.shape for tensor in tensors]
        if shapes != self._shapes:
            self._shapes = shapes
            self._call_count = 0
            self._replay = None
            self._static_batch = batch.map_tensors(torch.empty_like)
        for static, tensor in zip(self._static_batch.tensors.values(), tensors, strict=True):
            static.copy_(tensor)
        self._call_count += 1
        if self._call_count == WARMUP_STEPS + 1 and not self._has_failed:
            self._capture_step()
        # A capture executes no kernel, so the step is still to be taken, whether or not the capture succeeded.
        result = self._replay() if self._replay else self._stream.run_eagerly(self._run_step)
        return result.clone()

    def _run_step(self) -> Tensor:
        return self._function(self._static_batch)

    def _capture_step(self) -> None:
        try:
            # Collecting an earlier stage's graph, like freeing DALI's memory, would invalidate the capture.
            with GPU_LOCK, _disable_garbage_collection():
                self._replay = self._stream.capture_graph(self._run_step)
        except RuntimeError as error:
            self._has_failed = True
            # Ending an invalidated capture raises a second error, which does not name the cause.
            cause = str(error.__context__ or error).partition("\n")[0]
            logger.warning(f"Could not capture a CUDA graph, so this stage continues with slower eager steps: {cause}")


class CaptureStream:
    """A side stream of `device`. The warm-up shares it with the capture, since cuBLAS has a workspace per stream."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)

    def run_eagerly(self, function: Callable[[], Tensor]) -> Tensor:
        """Call `function` on this stream, in order with the current stream's work."""
        current_stream = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(current_stream)
        with torch.cuda.stream(self._stream):
            result = function()
        current_stream.wait_stream(self._stream)
        return result

    def capture_graph(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Capture `function`, and return a function that replays it. If that raises, eager execution still works."""
        graph = torch.cuda.CUDAGraph()
        pool = torch.cuda.graph_pool_handle()
        try:
            with self._enter_capture(graph, pool):
                result = function()
        except RuntimeError:
            self._reset_capture_state(pool)
            raise

        def replay_graph() -> Tensor:
            graph.replay()
            return result

        return replay_graph

    @contextmanager
    def _enter_capture(self, graph: torch.cuda.CUDAGraph, pool: Any = None) -> Iterator[None]:
        # The outer context restores the current stream even if ending the capture raises.
        # thread_local, since a loader's threads use the GPU meanwhile.
        with (
            torch.cuda.stream(self._stream),
            torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"),
        ):
            yield

    def _reset_capture_state(self, pool: Any) -> None:
        """Take the allocator, which recorded to `pool`, and the default generator out of capture mode."""
        device = self._stream.device
        with suppress(RuntimeError):  # raised if torch has ended the recording, and the graph then releases `pool`
            torch._C._cuda_endAllocateToPool(device.index, pool)
            torch._C._cuda_releasePool(device.index, pool)
        # Only a capture that completes clears the generator's capturing flag, with which eager dropout would raise.
        with self._enter_capture(torch.cuda.CUDAGraph()):
            torch.zeros(1, device=device)  # an empty graph causes a warning


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
