"""A stage's parameter groups, optimisers and learning-rate schedule."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from fsl_train.recipes.schema import Stage

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # a quintic that takes singular values near 1 in five steps
ADAM_UPDATE_RMS = 0.2  # of a typical Adam update, which lets Muon and Adam share a learning rate
ADAM_SECOND_BETA = 0.999
ADAM_EPSILON = 1e-8
MAX_INPUT_CHANNELS = 3

type ParameterGroup = dict[str, Any]


def compute_learning_rate(stage: Stage, step: int, step_count: int, decay_count: int) -> float:
    """Return the rate at `step` of the `step_count` in `stage`, after `decay_count` plateaus."""
    match stage.schedule:
        case "linear":
            scale = min(1.0, (1 - step / step_count) / (1 - stage.hold))
        case "step":
            scale = stage.factor ** (step // stage.period)
        case "plateau":
            scale = stage.factor**decay_count
        case "constant":
            scale = 1.0
    warmup_scale = min(1.0, (step + 1) / math.ceil(stage.warmup * step_count)) if stage.warmup else 1.0
    return max(stage.lr * scale, stage.min_lr) * warmup_scale


def build_parameter_groups(model: nn.Module, stage: Stage) -> list[ParameterGroup]:
    """Return the trainable parameters of `model` in groups for `stage`, named "decay", "no_decay" and "muon"."""
    return _group_parameters((parameter for parameter in model.parameters() if parameter.requires_grad), stage)


def build_optimizers(model: nn.Module, stage: Stage) -> dict[str, Optimizer]:
    """Return the optimisers that train `model` in `stage`, under their keys in last.pt."""
    *groups, muon_group = build_parameter_groups(model, stage)
    if stage.optimizer == "sgd":
        return {"optimizer": SGD(groups, stage.lr, stage.momentum)}
    optimizer = (Adam if stage.optimizer == "adam" else AdamW)(groups, stage.lr, stage.momentum)
    if not muon_group["params"]:
        return {"optimizer": optimizer}
    return {"optimizer": optimizer, "muon": Muon([muon_group], stage.lr, stage.momentum)}


def load_optimizer_state(optimizer: Optimizer, saved: dict[str, Any], model: nn.Module, stage: Stage) -> None:
    """Load the `saved` state of an `optimizer` that trains `model` in `stage`.

    Its settings are kept, since they suit this device, which may not be the one that saved the state.
    """
    state = saved["state"]
    groups = optimizer.state_dict()["param_groups"]
    if [group["params"] for group in saved["param_groups"]] != [group["params"] for group in groups]:
        # A version 1 checkpoint numbers the frozen parameters too.
        names = {group["name"] for group in groups}
        all_groups = [group for group in _group_parameters(model.parameters(), stage) if group["name"] in names]
        parameters = [parameter for group in all_groups for parameter in group["params"]]
        saved_indices = [index for index, parameter in enumerate(parameters) if parameter.requires_grad]
        state = {index: state[saved_index] for index, saved_index in enumerate(saved_indices) if saved_index in state}
    optimizer.load_state(state)


def _group_parameters(parameters: Iterable[nn.Parameter], stage: Stage) -> list[ParameterGroup]:
    weight_decays = {"decay": stage.weight_decay, "no_decay": 0.0, "muon": stage.weight_decay}
    members: dict[str, list[nn.Parameter]] = {name: [] for name in weight_decays}
    for parameter in parameters:
        # Muon suits hidden kernels, but neither the input layer's nor a classifier.
        if stage.optimizer == "muon" and parameter.ndim == 4 and parameter.shape[1] > MAX_INPUT_CHANNELS:
            members["muon"].append(parameter)
        else:  # gains, biases and logit scales must be free to grow, so only matrices and kernels decay
            members["decay" if parameter.ndim > 1 else "no_decay"].append(parameter)
    return [{"name": name, "params": members[name], "weight_decay": decay} for name, decay in weight_decays.items()]


class Optimizer:
    """Updates the parameters of `groups` at the rate `lr`, with `momentum` and each group's "weight_decay".

    Its `param_groups` and `state_dict` have the layout of `torch.optim.Optimizer`. It is no subclass of that, whose
    methods import `torch._dynamo`, which takes about as long as importing torch.
    """

    def __init__(self, groups: Iterable[ParameterGroup], lr: float, momentum: float) -> None:
        self.param_groups = [{**group, "lr": lr, "momentum": momentum} for group in groups]
        self.state: dict[Tensor, dict[str, Tensor]] = {}  # by parameter, from its first gradient on
        self._parameters = [parameter for group in self.param_groups for parameter in group["params"]]

    @torch.no_grad()
    def step(self) -> None:
        """Update every parameter that has a gradient."""
        for group in self.param_groups:
            if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
                for parameter in parameters:
                    if parameter not in self.state:
                        self.state[parameter] = self._create_state(parameter, group)
                self._update_group(group, parameters, [parameter.grad for parameter in parameters])

    def state_dict(self) -> dict[str, Any]:
        """Return the state and the groups, with each parameter replaced by its index."""
        indices = {parameter: index for index, parameter in enumerate(self._parameters)}
        return {
            "state": {indices[parameter]: state for parameter, state in self.state.items() if state},
            "param_groups": [
                {**group, "params": list(map(indices.get, group["params"]))} for group in self.param_groups
            ],
        }

    def load_state(self, state: dict[int, dict[str, Tensor]]) -> None:
        """Copy the "state" of a `state_dict` to the parameters' device."""
        self.state = {}
        for index, tensors in state.items():
            parameter = self._parameters[index]
            self.state[parameter] = {name: tensor.to(parameter.device, copy=True) for name, tensor in tensors.items()}

    def _create_state(self, parameter: Tensor, group: ParameterGroup) -> dict[str, Tensor]:
        raise NotImplementedError

    def _update_group(self, group: ParameterGroup, parameters: list[Tensor], gradients: list[Tensor]) -> None:
        raise NotImplementedError

    def _list_state(self, parameters: list[Tensor], name: str) -> list[Any]:
        return [self.state[parameter].get(name) for parameter in parameters]


class SGD(Optimizer):
    """`torch.optim.SGD` with Nesterov momentum, fused on a GPU."""

    def _create_state(self, parameter: Tensor, group: ParameterGroup) -> dict[str, Tensor]:
        # With no dampening, the first step turns a zero buffer into the gradient, as torch initialises it.
        return {"momentum_buffer": torch.zeros_like(parameter)} if group["momentum"] else {}

    def _update_group(self, group: ParameterGroup, parameters: list[Tensor], gradients: list[Tensor]) -> None:
        sgd(
            parameters,
            gradients,
            self._list_state(parameters, "momentum_buffer") if group["momentum"] else [],
            has_sparse_grad=any(gradient.is_sparse for gradient in gradients),
            fused=parameters[0].is_cuda,
            weight_decay=group["weight_decay"],
            momentum=group["momentum"],
            lr=group["lr"],
            dampening=0,
            nesterov=group["momentum"] > 0,
            maximize=False,
        )


class Adam(Optimizer):
    """Fused `torch.optim.Adam`, whose first beta is the momentum."""

    decouples_weight_decay = False

    def _create_state(self, parameter: Tensor, group: ParameterGroup) -> dict[str, Tensor]:
        return {
            "step": parameter.new_zeros((), dtype=torch.float32),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }

    def _update_group(self, group: ParameterGroup, parameters: list[Tensor], gradients: list[Tensor]) -> None:
        adam(
            parameters,
            gradients,
            exp_avgs=self._list_state(parameters, "exp_avg"),
            exp_avg_sqs=self._list_state(parameters, "exp_avg_sq"),
            max_exp_avg_sqs=[],
            state_steps=self._list_state(parameters, "step"),
            fused=True,
            decoupled_weight_decay=self.decouples_weight_decay,
            amsgrad=False,
            beta1=group["momentum"],
            beta2=ADAM_SECOND_BETA,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=ADAM_EPSILON,
            maximize=False,
        )


class AdamW(Adam):
    """Fused `torch.optim.AdamW`."""

    decouples_weight_decay = True


class Muon(Optimizer):
    """Jordan et al. (2024): Nesterov momentum, with each update made nearly orthogonal.

    PyTorch's own takes no convolution kernels, and always multiplies in bf16, which is slow on a CPU that lacks it.
    """

    def _create_state(self, parameter: Tensor, group: ParameterGroup) -> dict[str, Tensor]:
        return {"velocity": torch.zeros_like(parameter)}

    def _update_group(self, group: ParameterGroup, parameters: list[Tensor], gradients: list[Tensor]) -> None:
        lr = torch.as_tensor(group["lr"])
        decay_factor = 1 - group["lr"] * group["weight_decay"]
        for kernel, gradient in zip(parameters, gradients, strict=True):
            velocity = self.state[kernel]["velocity"].mul_(group["momentum"]).add_(gradient)
            update = _orthogonalize_matrix(gradient.add(velocity, alpha=group["momentum"]).flatten(1))
            scale = ADAM_UPDATE_RMS * max(update.shape) ** 0.5
            kernel.mul_(decay_factor).addcmul_(update.reshape_as(kernel), lr, value=-scale)


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalize_matrix(matrix.T).T
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / matrix.norm().clamp_min(1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix
