"""Matching networks with full context embeddings: Vinyals et al. (2016), arXiv:1606.04080.

This is the form of Chen et al. (2019), arXiv:1904.04232. The two LSTM modules only store the weights. Their steps are
implemented here, so that the products that are constant across steps are computed once.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor, nn

from fsl_train.models.layers.functional import FeatureShape, normalize_vectors, pool_and_flatten
from fsl_train.models.methods.base import Method
from fsl_train.ops.reference_mode import is_reference_mode, require_first_order
from fsl_train.runtime.precision import disable_autocast, to_full_precision
from pipeline.utils.config import BaseConfig

MIN_PROBABILITY = 1e-6

GradientFactors = list[tuple[Tensor, Tensor]]  # the output gradient and the input state of each recurrent step


class MatchingNet(Method):
    """A head that classifies a query by attention over the supports, after LSTMs add context to both."""

    class Options(BaseConfig):
        """The recipe's [options] table for MatchingNet."""

        scale: PositiveFloat = 100.0  # multiplies the cosines

    needs_episodes = True
    mixed_precision = True
    supports_cuda_graph = True
    cost = 2.0

    def __init__(self, options: Options, features: FeatureShape, way: int, shot: int) -> None:
        super().__init__(options, features, way, shot)
        width = pool_and_flatten(torch.zeros(1, *features)).shape[1]
        self.support_lstm = nn.LSTM(width, width, bidirectional=True)
        self.query_cell = nn.LSTMCell(2 * width, width)

    def prepare(self, features: Tensor) -> Tensor:
        """Return `features` [n, C, H, W] as pooled, flattened vectors [n, D]."""
        return pool_and_flatten(features)

    def forward(self, support: Tensor, query: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the log-probabilities [E, queries, way] of `query` for the classes of `support` under `mask`."""
        way = support.shape[1]
        device_type = "cuda" if query.is_cuda else "cpu"
        # Only the products with the LSTM weights use the autocast dtype, since attention logits reach the hundreds.
        dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else query.dtype
        with disable_autocast(query):
            support = to_full_precision(support).flatten(1, 2)
            query = to_full_precision(query)
            valid_mask = None if mask is None else mask.flatten(1)[..., None]
            context = self._encode_support(support, valid_mask, dtype)
            query = self._encode_query(query, context, valid_mask, dtype)
            cosines = normalize_vectors(query) @ normalize_vectors(context).mT
            attention = _compute_masked_softmax(self.options.scale * cosines.relu(), valid_mask)
            probabilities = attention.unflatten(2, (way, -1)).sum(3)
            return (probabilities + MIN_PROBABILITY).log()

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return each episode's negative log-likelihood [E] of `labels`. The `logits` are log-probabilities."""
        return F.nll_loss(logits.transpose(1, 2), labels, reduction="none").mean(1)

    def _encode_support(self, support: Tensor, valid_mask: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Return the sum of `support` [E, n, D] and the outputs of both directions of the support LSTM."""
        if valid_mask is not None:
            support = support.where(valid_mask, 0)
        context = support + self._run_support_lstm(support, valid_mask, dtype, reverse=False)
        return context + self._run_support_lstm(support, valid_mask, dtype, reverse=True)

    def _run_support_lstm(
        self, support: Tensor, valid_mask: Tensor | None, dtype: torch.dtype, reverse: bool
    ) -> Tensor:
        """Return the outputs [E, n, D] of one direction of the LSTM. Padding leaves its state unchanged."""
        suffix = "_l0_reverse" if reverse else "_l0"
        input_weight, hidden_weight, input_bias, hidden_bias = (
            getattr(self.support_lstm, name + suffix) for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        )
        inputs = F.linear(support.to(dtype), input_weight.to(dtype), (input_bias + hidden_bias).to(dtype)).unbind(1)
        project_hidden = self._create_recurrent_projection(hidden_weight, dtype)
        hidden = cell = torch.zeros_like(support[:, 0])
        outputs = [hidden] * len(inputs)
        steps = range(len(inputs))
        for step in reversed(steps) if reverse else steps:
            next_hidden, next_cell = _apply_lstm_gates(inputs[step] + project_hidden(hidden), cell)
            if valid_mask is not None:
                next_hidden = next_hidden.where(valid_mask[:, step], hidden)
                next_cell = next_cell.where(valid_mask[:, step], cell)
            hidden = next_hidden
            cell = next_cell
            outputs[step] = hidden
        return torch.stack(outputs, 1)

    def _encode_query(self, query: Tensor, context: Tensor, valid_mask: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Return `query` [E, queries, D] after one step of attention over `context` per valid support."""
        lstm = self.query_cell
        query_weight, readout_weight = lstm.weight_ih.to(dtype).chunk(2, 1)
        projected_query = F.linear(query.to(dtype), query_weight, (lstm.bias_ih + lstm.bias_hh).to(dtype))
        # The readout is a linear combination of the supports, so its projection is the same combination of theirs.
        projected_context = F.linear(context.to(dtype), readout_weight)
        project_hidden = self._create_recurrent_projection(lstm.weight_hh, dtype)
        hidden = query
        cell = torch.zeros_like(query)
        for step in range(context.shape[1]):
            attention = _compute_masked_softmax(hidden @ context.mT, valid_mask).to(dtype)
            gates = torch.baddbmm(projected_query, attention, projected_context) + project_hidden(hidden)
            output, cell = _apply_lstm_gates(gates, cell)
            if valid_mask is None:
                hidden = output + query
            else:
                hidden = (output + query).where(step < valid_mask.sum(1, keepdim=True), hidden)
        return hidden

    def _create_recurrent_projection(self, weight: Tensor, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        """Return a function that multiplies a hidden state by `weight`, which all steps share, in `dtype`."""
        if not self.training or is_reference_mode():
            weight = weight.to(dtype)
            return lambda hidden: F.linear(hidden.to(dtype), weight)
        factors: GradientFactors = []
        weight = _SharedWeight.apply(weight, dtype, factors)
        return lambda hidden: _SharedProduct.apply(hidden.to(dtype), weight, factors)


def _apply_lstm_gates(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """Return the next hidden and cell states from the pre-activation `gates` [..., 4 D] and `cell` [..., D]."""
    input_gate, forget_gate, candidate, output_gate = gates.to(cell.dtype).chunk(4, -1)
    cell = torch.addcmul(forget_gate.sigmoid() * cell, input_gate.sigmoid(), candidate.tanh())
    return output_gate.sigmoid() * cell.tanh(), cell


def _compute_masked_softmax(scores: Tensor, valid_mask: Tensor | None) -> Tensor:
    if valid_mask is not None:
        scores = scores.where(valid_mask.mT, -math.inf)
    return scores.softmax(-1)


class _SharedProduct(torch.autograd.Function):
    """The product hidden @ weight.T. Its backward pass appends the factors of the weight's gradient to `factors`."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, factors: GradientFactors) -> Tensor:
        ctx.factors = factors
        ctx.save_for_backward(hidden, weight)
        return F.linear(hidden, weight)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, None, None]:
        require_first_order()
        hidden, weight = ctx.saved_tensors
        ctx.factors.append((grad_output.flatten(0, -2), hidden.flatten(0, -2)))
        grad_hidden = grad_output @ weight if ctx.needs_input_grad[0] else None
        return grad_hidden, None, None


class _SharedWeight(torch.autograd.Function):
    """A cast of the weight, whose backward pass computes the weight's gradient from `factors`.

    Autograd runs it after all steps, so one product replaces a weight-sized gradient from each step.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, dtype: torch.dtype, factors: GradientFactors) -> Tensor:
        ctx.factors = factors
        ctx.set_materialize_grads(False)
        return weight.to(dtype)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor, None, None]:
        grad_outputs, hidden_states = map(torch.cat, zip(*ctx.factors, strict=True))
        ctx.factors.clear()
        return grad_outputs.T @ hidden_states, None, None
