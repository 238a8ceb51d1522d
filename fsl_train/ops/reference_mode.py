"""The switch from the fast kernels, which have only a first derivative, to PyTorch's own operations."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from pipeline.utils.errors import FewshardError

_REFERENCE_MODE = ContextVar("reference_ops", default=False)


@contextmanager
def use_reference_ops() -> Iterator[None]:
    """Run this thread's forward passes on PyTorch's own operations, which are slower but twice differentiable."""
    token = _REFERENCE_MODE.set(True)
    try:
        yield
    finally:
        _REFERENCE_MODE.reset(token)


def is_reference_mode() -> bool:
    """Return whether the fast kernels are disabled, as they are in tracing and export, which cannot record them."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or _REFERENCE_MODE.get()


def require_first_order() -> None:
    """Raise `FewshardError` in a backward pass that records a graph.

    `once_differentiable` is not enough: `torch.autograd.grad` skips its error node, and returns a wrong value.
    """
    if torch.is_grad_enabled():
        raise FewshardError(
            "create_graph=True needs second derivatives, which the fast training kernels do not have. Run the forward "
            "pass inside `with fewshard.use_reference_ops():`."
        )
