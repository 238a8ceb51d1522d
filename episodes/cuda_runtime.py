"""What the loaders and the training step must agree on, on a GPU."""

import subprocess
import threading
from functools import cache

import torch

from pipeline.utils.console import logger

# A loader's thread holds it while it uses the GPU, and so does the capture of a CUDA graph. DALI synchronises the whole
# device when it frees memory, which would invalidate a capture on any thread.
GPU_LOCK = threading.RLock()


@cache
def is_triton_available(device: torch.device) -> bool:
    """Return whether the Triton kernels can run on `device`. Warn once if the GPU supports them but Triton fails."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    try:
        import triton

        triton.runtime.driver.active.get_current_target()  # builds a small C module
    except ImportError, RuntimeError, OSError, subprocess.CalledProcessError:
        logger.warning("Training would be faster with Triton, which needs Linux, a C compiler and Python's headers.")
        return False
    return True
