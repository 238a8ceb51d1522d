"""Selects the device and the precision. It changes no setting."""

import re
import warnings
from dataclasses import dataclass

import psutil
import torch

from fsl_train.runtime.allocator import get_private_rss_bytes
from pipeline.images.preprocessing import Preprocessing
from pipeline.utils.cgroups import get_memory_headroom
from pipeline.utils.console import logger
from pipeline.utils.errors import FewshardError, get_choice

FULL_GPU_PIXELS = 2**22  # a larger batch is no faster
# A CPU is fastest when a batch's first feature map stays in its cache.
EMBEDDING_BATCH_PIXELS = {"cpu": 2**17, "cuda": FULL_GPU_PIXELS}


@dataclass(frozen=True)
class DeviceConfig:
    """A device, and the precision to compute in: "bf16" or "fp32"."""

    device: torch.device
    precision: str

    def autocast(self) -> torch.autocast:
        """Return the context in which a model runs at this precision."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bf16")

    def get_embedding_batch_size(self, preprocessing: Preprocessing) -> int:
        """Return how many images of the size in `preprocessing` to embed in one pass."""
        return max(4, EMBEDDING_BATCH_PIXELS[self.device.type] // preprocessing.size**2)

    def __str__(self) -> str:
        if self.device.type == "cuda":
            return f"{torch.cuda.get_device_name(self.device)}, {self.precision}"
        return f"cpu, {torch.get_num_threads()} threads, {self.precision}"


def create_device_config(device: str = "auto", precision: str = "auto") -> DeviceConfig:
    """Resolve the options `device` and `precision`, where "auto" selects the fastest."""
    selected = select_device(device)
    precisions = {"auto": "bf16" if has_native_bf16(selected) else "fp32", "bf16": "bf16", "fp32": "fp32"}
    return DeviceConfig(selected, get_choice(precisions, precision, "precision"))


def select_device(name: str) -> torch.device:
    """Return the device for `name`, which is auto, cpu, cuda or cuda:N. Raise if torch cannot use it."""
    if name == "cpu":
        return torch.device(name)
    if name == "auto":
        usable = list_usable_gpus()
        if not usable:
            return torch.device("cpu")
        name = "cuda" if len(usable) == torch.cuda.device_count() else usable[0]
    problems = _find_gpu_problems()
    names = ["cpu", "cuda", *problems] if problems else ["cpu"]
    if name not in names:
        raise FewshardError(f"There is no device {name!r} here. Choose from: auto, {', '.join(names)}.")
    current_index = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    if problem := problems[f"cuda:{current_index}" if name == "cuda" else name]:
        raise FewshardError(f"Cannot use device {name}: {problem}. Install a torch that supports it, or use the CPU.")
    return torch.device(name)


def list_usable_gpus() -> list[str]:
    """Return the names of the GPUs that the installed torch supports, and log why it does not support any other."""
    problems = _find_gpu_problems()
    for name, problem in problems.items():
        if problem:
            logger.warning(f"Not using {name}: {problem}.")
    return [name for name, problem in problems.items() if not problem]


def has_native_bf16(device: torch.device) -> bool:
    """Return whether `device` has bf16 instructions. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def get_free_bytes(device: torch.device) -> int:
    """Return the memory of `device` that this process can use, including what its allocator already holds."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return int(min(psutil.virtual_memory().available, get_memory_headroom())) + get_private_rss_bytes()


def _find_gpu_problems() -> dict[str, str | None]:
    # `device_count` asks the driver's management library, which also lists GPUs that this torch cannot run on.
    names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if not names:
        return {}
    with warnings.catch_warnings(record=True, action="always") as caught:
        if not torch.cuda.is_available():
            cause = str(caught[0].message).split(". ")[0] if caught else "CUDA does not start"
            return dict.fromkeys(names, f"torch {torch.__version__} cannot use the driver ({cause})")
        return {name: _find_architecture_problem(name) for name in names}


def _find_architecture_problem(name: str) -> str | None:
    major, minor = torch.cuda.get_device_capability(name)
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not builds:  # ROCm names its architectures differently
        return None
    for kind, built_major, built_minor in builds:
        # Machine code runs on later minor versions, and PTX on every later version.
        if (int(built_major), int(built_minor)) <= (major, minor) and (kind == "compute" or int(built_major) == major):
            return None
    return f"torch {torch.__version__} has no kernels for compute capability {major}.{minor}"
