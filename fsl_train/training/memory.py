"""Decides how a stage's steps fit in memory: as a CUDA graph, eagerly, with gradient checkpointing, or not at all."""

import copy
import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fsl_train.models.model import FewShotModel, split_into_segments
from fsl_train.recipes.schema import Stage
from fsl_train.runtime.device import DeviceConfig, get_free_bytes
from pipeline.images.preprocessing import Preprocessing
from pipeline.utils.errors import FewshardError

PEAK_OVER_SAVED = 1.7  # gradients of the largest maps, and fragmentation, come on top of the saved activations
PROBE_IMAGE_COUNT = 2
HEADROOM_FRACTION = 1 / 2  # of free memory. A larger step can afford neither cached pixels nor a fragmented heap.
GRAPH_FRACTION = 1 / 3  # of free memory. A graph keeps its memory while validation needs more.


class MemoryPlan(NamedTuple):
    """How one stage runs."""

    stage: Stage  # with `execution` and `recompute` resolved
    has_memory_headroom: bool  # it leaves memory for other uses


def plan_memory(model: FewShotModel, stage: Stage, images: Preprocessing, device_config: DeviceConfig) -> MemoryPlan:
    """Return the fastest way in which `stage` trains `model` on `images` within the memory of `device_config`."""
    estimator = _MemoryEstimator(model, stage, images, device_config)
    free_bytes = get_free_bytes(device_config.device)
    may_capture = (
        stage.execution == "auto"
        and not stage.recompute
        and device_config.device.type == "cuda"
        and declares_cuda_graph(model, stage)
    )
    captured = stage.model_copy(update={"execution": "captured", "recompute": False})
    if may_capture and estimator.estimate_bytes(captured) <= GRAPH_FRACTION * free_bytes:
        return MemoryPlan(captured, has_memory_headroom=True)

    execution = "serial" if stage.execution == "auto" else stage.execution
    may_choose = stage.recompute is None and execution == "serial"
    for recompute in [False, True] if may_choose else [bool(stage.recompute)]:
        candidate = stage.replace(execution=execution, recompute=recompute)
        required_bytes = estimator.estimate_bytes(candidate)
        if required_bytes <= free_bytes:
            return MemoryPlan(candidate, required_bytes <= HEADROOM_FRACTION * free_bytes)
    raise FewshardError(
        f"Stage {stage.name} ({stage.describe()}) needs about {required_bytes / 1e9:.1f} GB "
        f"{'even with' if recompute else 'without'} recomputation, and {free_bytes / 1e9:.1f} GB are free. "
        f"{_suggest_smaller_step(candidate, estimator, free_bytes)}"
    )


def declares_cuda_graph(model: FewShotModel, stage: Stage) -> bool:
    """Return whether `model` declares that a CUDA graph can replay the steps of `stage`."""
    return model.supports_cuda_graph and stage.kind in getattr(model.head, "cuda_graph_stage_kinds", (stage.kind,))


class _MemoryEstimator:
    """Extrapolates from what autograd saves for a few images."""

    def __init__(self, model: FewShotModel, stage: Stage, images: Preprocessing, device_config: DeviceConfig) -> None:
        self._model = model
        self._weight_bytes = 4 * sum(weight.nbytes for weight in model.parameters())  # with gradients and two moments
        self._image_bytes = 4 * images.channels * images.size**2
        probe = copy.deepcopy(model).to(device_config.device).train()
        x = torch.randn(2 * PROBE_IMAGE_COUNT, images.channels, images.size, images.size, device=device_config.device)
        with device_config.autocast():
            self._activation_bytes, self._checkpointed_bytes = _measure_backbone_bytes(probe, x)
            self._pair_bytes = _measure_head_bytes(probe, stage, x) if stage.is_episodic else 0

    def estimate_bytes(self, stage: Stage) -> float:
        image_count = stage.images_per_step // stage.episodes
        permutation_count = math.ceil((stage.shot + stage.query) / stage.shot) if stage.swap_roles else 1
        saved_bytes = image_count * (self._checkpointed_bytes if stage.recompute else self._activation_bytes)
        saved_bytes += permutation_count * stage.way**2 * stage.query * self._pair_bytes
        if stage.execution != "serial":
            saved_bytes *= self._model.get_episodes_per_pass(stage.episodes, image_count)
        return self._weight_bytes + 2 * self._image_bytes * stage.images_per_step + PEAK_OVER_SAVED * saved_bytes


def _suggest_smaller_step(stage: Stage, estimator: _MemoryEstimator, free_bytes: int) -> str:
    if stage.is_episodic:
        advice = "--way {way} --query {query} fits."
        candidates = [{"way": stage.way, "query": query} for query in range(stage.query, 0, -1)]
        candidates += [{"way": way, "query": 1} for way in range(stage.way, 1, -1)]
    else:
        advice = "--set batch={batch} fits."
        candidates = [{"batch": batch} for batch in range(stage.batch, 1, -1)]
    for changes in candidates:
        if estimator.estimate_bytes(stage.model_copy(update=changes)) <= free_bytes:
            return advice.format(**changes)
    return "Use a smaller backbone, smaller images or fewer episodes a step."


def _measure_backbone_bytes(model: FewShotModel, images: Tensor) -> tuple[float, float]:
    """Return the bytes an image with every activation, and with only each segment's input and one segment's."""
    x = images.to(memory_format=torch.channels_last)
    backbone = model.backbone
    if hasattr(backbone, "set_grad_checkpointing"):
        boundaries = backbone.get_checkpoint_boundaries() if hasattr(backbone, "get_checkpoint_boundaries") else []
        backbone.set_grad_checkpointing(False)
        segment_bytes = _measure_saved_bytes(backbone, x[:PROBE_IMAGE_COUNT].clone(), x, boundaries)
        with suppress(AssertionError):  # see `FewShotModel.compute_features`
            backbone.set_grad_checkpointing(True)
        (input_bytes,) = _measure_saved_bytes(backbone, x[:PROBE_IMAGE_COUNT].clone(), x)
    else:
        input_bytes = 0
        segment_bytes = []
        for segment in split_into_segments(backbone):
            input_bytes += x[:PROBE_IMAGE_COUNT].nbytes
            segment_bytes += _measure_saved_bytes(segment, x[:PROBE_IMAGE_COUNT].clone(), x)
            x = segment(x)
    return sum(segment_bytes) / PROBE_IMAGE_COUNT, (input_bytes + max(segment_bytes)) / PROBE_IMAGE_COUNT


def _measure_head_bytes(model: FewShotModel, stage: Stage, images: Tensor) -> float:
    """Return the bytes for each pair of a query and a class."""
    embedding = model.embed_images(images[:PROBE_IMAGE_COUNT])[0]
    way = stage.way if model.head.fixed_way else 2
    small, large = (embedding.expand(1, way * stage.shot + count, *embedding.shape).clone() for count in (2, 4))
    (saved_bytes,) = _measure_saved_bytes(lambda episode: model.compute_logits(episode, way, stage.shot), small, large)
    return saved_bytes / (2 * way)


def _measure_saved_bytes(
    function: Callable[[Tensor], Tensor], small: Tensor, large: Tensor, boundaries: Sequence[nn.Module] = ()
) -> list[int]:
    """Return how much more autograd keeps for `large` than for `small`, which excludes copies of the weights.

    There is one figure up to the output of each of `boundaries`, and one for the rest.
    """

    def measure_segments(inputs: Tensor) -> list[int]:
        storages: dict[int, torch.UntypedStorage] = {}
        totals = [0]

        def pack_tensor(tensor: Tensor) -> Tensor:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()  # a head may run a backward pass of its own

        def record_total(*_: object) -> None:
            totals.append(sum(storage.nbytes() for storage in storages.values()))

        hooks = [module.register_forward_hook(record_total) for module in boundaries]
        with torch.autograd.graph.saved_tensors_hooks(pack_tensor, lambda tensor: tensor):
            function(inputs)
        record_total()
        for hook in hooks:
            hook.remove()
        return [after - before for before, after in itertools.pairwise(totals)]

    return [max(0, more - less) for more, less in zip(measure_segments(large), measure_segments(small), strict=True)]
