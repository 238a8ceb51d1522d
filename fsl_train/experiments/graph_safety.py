"""Verifies `supports_cuda_graph` without a GPU, by running a training pass on the meta device."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from episodes.batch import Batch
from fsl_train.models.model import FewShotModel
from fsl_train.recipes.schema import Stage
from fsl_train.training.objectives import OBJECTIVES

aten = torch.ops.aten
CLASS_COUNT = 7
DATA_DEPENDENT_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# These read a status code from the device.
CHECKED_LINALG_OPERATORS = (aten._linalg_check_errors, aten._linalg_svd, aten._linalg_eigh, aten.linalg_eig)
TENSOR_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)


def assert_capturable(model: FewShotModel, stage: Stage) -> None:
    """Raise `AssertionError` if a pass of `model` in `stage` reads from the device, or copies host data to it."""
    model = copy.deepcopy(model).to("meta").train()
    model.batches_episodes = True
    objective = OBJECTIVES[stage.kind](stage, model, CLASS_COUNT).to("meta")
    batch = _create_meta_batch(model, stage)
    with _HostDataDetector(), _TransferDetector(), model.average_running_statistics():
        objective(model, batch)["loss"].backward()


def _create_meta_batch(model: FewShotModel, stage: Stage) -> Batch:
    """Return the episodes that `model` takes in one pass of `stage`."""
    image_count = stage.images_per_step // stage.episodes
    episode_count = model.get_episodes_per_pass(stage.episodes, image_count)
    preprocessing = model.config.images
    image_shape = preprocessing.channels, preprocessing.size, preprocessing.size
    images = torch.empty(episode_count, image_count, *image_shape, device="meta")
    labels = torch.empty(episode_count, image_count, dtype=torch.int64, device="meta")
    way, shot = (stage.way, stage.shot) if stage.is_episodic else (0, 0)
    return Batch(images=images, labels=labels, classes=labels[:, :way], rows=labels, way=way, shot=shot)


class _TransferDetector(TorchDispatchMode):
    """Rejects the operators that would transfer data between a GPU and the host."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        has_device_input = any(tensor.is_meta for tensor in inputs)
        if has_device_input and _reads_device(operator, args, kwargs):
            raise AssertionError(f"{operator} reads from the device")
        is_copy = operator.overloadpacket in (aten._to_copy, aten.copy_)
        # Other operators take a 0-dimensional CPU tensor as a kernel argument.
        has_host_input = any(tensor.is_cpu and (tensor.ndim or is_copy) for tensor in inputs)
        if has_host_input and (has_device_input or (is_copy and kwargs.get("device") == torch.device("meta"))):
            raise AssertionError(f"{operator} copies a CPU tensor to the device")
        return operator(*args, **kwargs)


def _reads_device(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    packet = operator.overloadpacket
    if packet in (aten.index, aten.index_put, aten.index_put_):
        has_mask = any(index is not None and index.dtype == torch.bool for index in args[1])
        is_masked_fill = packet is not aten.index and args[2].numel() == 1
        return has_mask and not is_masked_fill
    if packet is aten._to_copy:
        return kwargs.get("device") == torch.device("cpu")
    if packet is aten.copy_:
        return args[0].is_cpu
    if packet is aten.repeat_interleave:
        return kwargs.get("output_size") is None
    return packet in CHECKED_LINALG_OPERATORS or not DATA_DEPENDENT_TAGS.isdisjoint(operator.tags)


class _HostDataDetector(TorchFunctionMode):
    """Rejects device tensors that are built from Python or NumPy data. On meta, no operator is dispatched for them."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in TENSOR_CONSTRUCTORS and result.is_meta and not (args and isinstance(args[-1], Tensor)):
            raise AssertionError(f"{function.__name__} copies host data to the device")
        if function in (Tensor.__getitem__, Tensor.__setitem__) and args[0].is_meta:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(index, list) for index in indices):
                raise AssertionError("indexing with a list copies host data to the device")
        return result
