"""One optimiser step: accumulate the episodes' gradients, all-reduce them, and update."""

import itertools
from functools import reduce
from typing import Any, cast

import torch
from torch import Tensor, nn

from episodes.batch import Batch
from fsl_train.models.model import FewShotModel
from fsl_train.recipes.schema import Stage
from fsl_train.runtime.cuda_graph import CudaGraphRunner
from fsl_train.runtime.determinism import seed_torch, use_deterministic_cudnn
from fsl_train.runtime.device import DeviceConfig
from fsl_train.runtime.distributed import SINGLE_PROCESS, DistributedContext
from fsl_train.training.collapse import CollapseDetector
from fsl_train.training.objectives import Objective
from fsl_train.training.optimizers import build_optimizers, load_optimizer_state


class TrainStep:
    """Trains `model` on `objective`, one step a call. It owns the optimisers of the objective's stage."""

    def __init__(
        self,
        model: FewShotModel,
        objective: Objective,
        device_config: DeviceConfig,
        distributed: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        self.model = model
        self.objective = objective
        self.device_config = device_config
        self.distributed = distributed
        self.stage: Stage = objective.stage
        self.rank_slice = distributed.get_rank_slice(self.stage.episodes)
        self.collapse_detector = CollapseDetector(next(model.parameters()).device)
        self._modules = nn.ModuleList([model, objective])
        self.optimizers = build_optimizers(self._modules, self.stage)
        self._metric_names: list[str] = []
        self._reduced_parameters: list[nn.Parameter] = []
        self._graph_runner = None
        if self.stage.execution == "captured":
            self._graph_runner = CudaGraphRunner(self._run_local_step, device_config.device)
        # A graph would keep a Python number as a constant.
        self._lr = torch.zeros((), device=device_config.device) if device_config.device.type == "cuda" else None
        model.gradient_checkpointing = bool(self.stage.recompute)
        model.batches_episodes = self.stage.execution in ("batched", "captured")
        self.enter_training_mode()

    @property
    def is_captured(self) -> bool:
        """Whether the last step replayed a CUDA graph."""
        return self._graph_runner is not None and self._graph_runner.is_captured

    def enter_training_mode(self) -> None:
        """Put the model in training mode, except for batch norm if the stage freezes it."""
        self.model.train()
        for norm in self.model.batch_norms:
            norm.train(norm.training and not self.stage.freeze_norm)

    def __call__(self, batch: Batch | None, lr: float) -> dict[str, Tensor]:
        """Take a step at rate `lr` on `batch`, this rank's episodes if it has any.

        Return the means of the objective's scalars over the whole step, on the device, "loss" and "accuracy" first.
        """
        self._set_learning_rate(lr)
        metrics = None
        if batch:
            if self._graph_runner:  # a capture cannot seed, and the ranks must not share their dropout masks
                seed_torch(torch.initial_seed(), "episode", self.rank_slice.start)
            with use_deterministic_cudnn():
                metrics = (self._graph_runner or self._run_local_step)(batch)
        else:
            self._modules.zero_grad()
        if self.distributed.world_size > 1:
            metrics = self._all_reduce_step(metrics)
            self._update_parameters()
        return dict(zip(self._metric_names, cast(Tensor, metrics).unbind(), strict=True))

    def state_dict(self) -> dict[str, Any]:
        """Return the states of the objective and the optimisers."""
        optimizer_states = {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()}
        return {"objective": self.objective.state_dict(), **optimizer_states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore a `state` from `state_dict`, which may come from another kind of device."""
        self.objective.load_state_dict(state["objective"])
        for name, optimizer in self.optimizers.items():
            load_optimizer_state(optimizer, state[name], self._modules, self.stage)

    def _set_learning_rate(self, lr: float) -> None:
        for optimizer in self.optimizers.values():
            for group in optimizer.param_groups:
                group["lr"] = lr if self._lr is None else self._lr
        if self._lr is not None:
            self._lr.fill_(lr)

    def _run_local_step(self, batch: Batch) -> Tensor:
        """Do all of the step that needs no other rank."""
        self._modules.zero_grad()
        metrics = self._accumulate_gradients(batch)
        if self.distributed.world_size == 1:
            self._update_parameters()
        return metrics

    def _update_parameters(self) -> None:
        for optimizer in self.optimizers.values():
            optimizer.step()

    def _accumulate_gradients(self, batch: Batch) -> Tensor:
        # Taken one at a time, episodes need the memory of one, and batch norm sees each alone.
        chunk_size = self.model.get_episodes_per_pass(*batch.labels.shape) if self.model.batches_episodes else 1
        weight = chunk_size / self.stage.episodes
        step_seed = torch.initial_seed()
        metrics = []
        with self.model.average_running_statistics():
            for index, chunk in enumerate(batch.split(chunk_size), self.rank_slice.start):
                if not self._graph_runner:  # an episode's dropout is the same on whichever rank it runs
                    seed_torch(step_seed, "episode", index)
                with self.device_config.autocast():
                    outputs = self.objective(self.model, chunk)
                (outputs["loss"] * weight).backward()
                metrics.append(self._collect_metrics(outputs) * weight)
        return reduce(torch.add, metrics)

    def _collect_metrics(self, outputs: dict[str, Tensor]) -> Tensor:
        if "logits" in outputs:
            self.collapse_detector.observe_logits(outputs["logits"])
        scalar_names = (name for name, value in outputs.items() if value.ndim == 0)
        self._metric_names = list(dict.fromkeys(["loss", "accuracy", *scalar_names]))
        return torch.stack([outputs[name].detach().to(outputs["loss"].dtype) for name in self._metric_names])

    @torch.no_grad()
    def _all_reduce_step(self, metrics: Tensor | None) -> Tensor:
        """Sum the ranks' gradients and `metrics`, and average their running statistics."""
        if not self._reduced_parameters:  # rank 0 always has an episode, so it knows what this stage computes
            parameters = list(self._modules.parameters())
            has_gradient, self._metric_names = self.distributed.run_and_broadcast(
                lambda: ([parameter.grad is not None for parameter in parameters], self._metric_names)
            )
            self._reduced_parameters = list(itertools.compress(parameters, has_gradient))
        if metrics is None:
            metrics = torch.zeros(len(self._metric_names), device=self.device_config.device)
        gradients = []
        for parameter in self._reduced_parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        # Each rank has moved the running statistics towards its own episodes' mean, so these average by episodes.
        buffers = [buffer for norm in self.model.batch_norms if norm.training for buffer in norm.buffers()]
        weight = (self.rank_slice.stop - self.rank_slice.start) / self.stage.episodes
        means = [buffer * weight for buffer in buffers]
        self.distributed.all_reduce_sum([metrics, *means, *gradients])
        for buffer, mean in zip(buffers, means, strict=True):
            buffer.copy_(mean if buffer.is_floating_point() else mean.round())
        return metrics
