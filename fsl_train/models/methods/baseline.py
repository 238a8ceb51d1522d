"""Baseline++: Chen et al. (2019), arXiv:1904.04232.

The backbone is trained with a classifier of all training classes. Each episode fits a new classifier to its supports.
"""

from collections.abc import Callable

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from episodes.rng import CounterRng
from fsl_train.models.layers.classifiers import compute_class_vectors, get_logit_scale
from fsl_train.models.layers.functional import normalize_vectors, pool_and_flatten
from fsl_train.models.methods.base import Method
from pipeline.utils.config import BaseConfig

MOMENTUM = 0.9  # also the dampening, which makes the velocity a moving average of the gradients
WEIGHT_DECAY = 1e-3
RNG = CounterRng(0, (), "baseline++")  # every episode uses the same initial weights and the same support orders


class BaselinePlusPlus(Method):
    """A head that fits a weight-normalised cosine classifier to each episode's supports by SGD."""

    class Options(BaseConfig):
        """The recipe's [options] table for Baseline++."""

        passes: PositiveInt = 100  # epochs over the supports
        batch: PositiveInt = 4
        lr: PositiveFloat = 0.01

    supports_cuda_graph = True
    cuda_graph_stage_kinds = ("classes",)  # an episode's fit copies NumPy arrays to the device
    cost = 0.02
    test_batch_values = 2**24  # an SGD step costs little more for many episodes than for one

    def prepare(self, features: Tensor) -> Tensor:
        """Return `features` [n, C, H, W] as pooled unit vectors [n, D]."""
        return normalize_vectors(pool_and_flatten(features))

    def forward(self, support: Tensor, query: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the logits of `query` from the classifiers that are fitted to `support` under `mask`."""
        return self.bind(support, mask)(query)

    def bind(self, support: Tensor, mask: Tensor | None) -> Callable[[Tensor], Tensor]:
        """Fit the classifiers to `support` under `mask`, and return a function from queries to logits."""
        classifiers = self._fit_classifiers(support, mask).mT
        return lambda query: query @ classifiers

    def _fit_classifiers(self, support: Tensor, mask: Tensor | None) -> Tensor:
        """Return each episode's class vectors [E, way, D]. No gradient flows through the fit."""
        episode_count, way, shot, width = support.shape
        if mask is None:
            mask = torch.ones_like(support[..., 0], dtype=torch.bool)
        valid_mask = mask.flatten(1)
        support = support.detach().flatten(1, 2).where(valid_mask[..., None], 0)
        initial_weights = generate_initial_weights(way, width).to(support).expand(episode_count, -1, -1)
        # SGD only forms linear combinations of the supports and the initial weights, so it can run in their span.
        basis, coordinates = torch.linalg.qr(torch.cat([support, initial_weights], 1).mT)
        support, initial_weights = coordinates.mT.split([way * shot, way], 1)
        targets = torch.eye(way).to(support).repeat_interleave(shot, 0)
        weights, gains = self._run_sgd(initial_weights, support, targets, valid_mask)
        return compute_class_vectors(weights, gains) @ basis.mT

    def _run_sgd(
        self, initial_weights: Tensor, support: Tensor, targets: Tensor, valid_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Run SGD on all episodes together, and return the weights [E, way, d] and the gains [E, way, 1]."""
        scale = get_logit_scale(initial_weights.shape[1])
        batch_size = self.options.batch
        support_count = valid_mask.shape[1]
        # Each pass visits an episode's valid supports first. The episode skips the steps that have only padding.
        support_indices = (~valid_mask).int().argsort(dim=1, stable=True)
        valid_counts = valid_mask.sum(1)[:, None, None]
        sorted_mask = torch.arange(support_count, device=valid_mask.device) < valid_counts
        batch_masks = sorted_mask.to(support.dtype).split(batch_size, 2)
        loss_weights = [scale * mask / mask.sum(2, keepdim=True).clamp_min(1) for mask in batch_masks]
        update_masks = [mask[..., :1] for mask in batch_masks]

        parameters = torch.cat([initial_weights, initial_weights.norm(dim=2, keepdim=True)], 2)
        weights = parameters[..., :-1]
        gains = parameters[..., -1:]
        velocity = None
        for permutation in generate_support_orders(self.options.passes, support_count).to(valid_mask.device):
            is_padding = permutation >= valid_counts[:, 0]
            order = support_indices.gather(1, permutation[is_padding.int().argsort(dim=1, stable=True)])
            input_batches = support.take_along_dim(order[..., None], 1).split(batch_size, 1)
            target_batches = targets[order].mT.split(batch_size, 2)
            batches = zip(input_batches, target_batches, loss_weights, update_masks, strict=True)
            for inputs, batch_targets, loss_weight, update_mask in batches:
                gradient = _compute_gradient(weights, gains, scale, inputs, batch_targets, loss_weight)
                gradient.add_(parameters, alpha=WEIGHT_DECAY)
                velocity = gradient if velocity is None else velocity.lerp_(gradient, (1 - MOMENTUM) * update_mask)
                parameters.addcmul_(velocity, update_mask, value=-self.options.lr)
        return weights, gains


def _compute_gradient(
    weights: Tensor, gains: Tensor, scale: int, inputs: Tensor, targets: Tensor, loss_weight: Tensor
) -> Tensor:
    """Return the cross-entropy's gradient [E, way, d + 1] with respect to `weights` and `gains`, concatenated.

    `inputs` is [E, batch, d] and `targets` is one-hot, [E, way, batch]. `loss_weight` [E, 1, batch] is `scale` divided
    by the number of valid inputs, and 0 for padding.
    """
    norms = weights.norm(dim=2, keepdim=True)
    cosines = weights @ inputs.mT / norms
    errors = ((scale * gains * cosines).softmax(1) - targets) * loss_weight
    grad_gains = (errors * cosines).sum(2, keepdim=True)
    grad_weights = (errors @ inputs).addcmul_(weights, grad_gains / norms, value=-1).mul_(gains / norms)
    return torch.cat([grad_weights, grad_gains], 2)


def generate_initial_weights(way: int, width: int) -> Tensor:
    """Return weights [`way`, `width`] that are uniform in the initialisation range of a linear layer."""
    bits = RNG.generate_bits("weights", np.arange(way)[:, None], np.arange(width))
    return torch.from_numpy((bits * 2.0**-63 - 1) / width**0.5)


def generate_support_orders(pass_count: int, support_count: int) -> Tensor:
    """Return one permutation of the supports per pass, [`pass_count`, `support_count`].

    Removing the highest indices gives the permutations for a smaller `support_count`.
    """
    return torch.from_numpy(RNG.generate_permutation("order", np.arange(pass_count), support_count))
