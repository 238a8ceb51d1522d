"""Seeds and settings that make a resumed run equal an uninterrupted one."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def seed_torch(seed: int, purpose: str, index: int) -> None:
    """Seed torch's generators with a hash of `seed`, `purpose` and `index`."""
    value = int.from_bytes(hashlib.sha256(f"{seed}/{purpose}/{index}".encode()).digest()[:7])
    torch.default_generator.manual_seed(value)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(value)


@contextmanager
def use_deterministic_cudnn() -> Iterator[None]:
    """Exclude the cuDNN algorithms that accumulate in no fixed order, inside the block."""
    was_deterministic = torch.backends.cudnn.deterministic
    torch.backends.cudnn.deterministic = True
    try:
        yield
    finally:
        torch.backends.cudnn.deterministic = was_deterministic
