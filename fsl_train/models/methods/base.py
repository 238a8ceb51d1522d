"""The base class of few-shot methods."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from fsl_train.models.backbones.base import Variant
from fsl_train.models.layers.functional import FeatureShape
from pipeline.utils.config import BaseConfig
from pipeline.utils.errors import FewshardError


class Method(nn.Module):
    """A head over backbone features. It is batched over E episodes and stores no support state.

    It is built from its `options`, the (channels, height, width) of the backbone's `features`, and the `way` and
    `shot` of the test episodes.
    """

    class Options(BaseConfig):
        """The schema of the recipe's [options] table."""

    variant: ClassVar[Variant] = Variant()
    fixed_way: ClassVar[bool] = False  # the head works only at the way that it was built for
    fixed_shot: ClassVar[bool] = False
    transductive: ClassVar[bool] = False  # a query's logits may depend on the other queries
    exports_embedding: ClassVar[bool] = False  # `export` writes the output of `prepare`, not the flattened features
    needs_episodes: ClassVar[bool] = False  # the head is unusable without episodic training
    mixed_precision: ClassVar[bool] = False  # the head may run in bf16; otherwise it receives fp32 features
    scores_class_means: ClassVar[bool] = False  # a logit depends only on the query and its class's mean embedding
    cost: ClassVar[float] = 0.01  # the head's run time relative to the backbone's, which sizes validation
    test_batch_values: ClassVar[int] = 2**21  # the number of feature values to score in one call

    # An instance may override these, depending on its options.
    supports_cuda_graph: bool = False  # training neither branches on a tensor nor synchronises with the device
    classified_widths: tuple[int, ...] = ()  # the widths of the vectors from `also_classified`

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Not inherited: a subclass may branch in Python, and a graph would silently replay one branch.
        cls.supports_cuda_graph = cls.__dict__.get("supports_cuda_graph", False)
        # Not inherited: a subclass may use the individual supports, and leave-one-out would silently average them.
        cls.scores_class_means = cls.__dict__.get("scores_class_means", False)

    def __init__(self, options: Any, features: FeatureShape, way: int, shot: int) -> None:
        super().__init__()
        self.options = options

    @classmethod
    def get_backbone_variant(cls, options: Any) -> Variant:
        """Return the backbone variant that the method requires with `options`."""
        return cls.variant

    @classmethod
    def get_fixed_keys(cls) -> list[str]:
        """Return those of the keys "way" and "shot" whose values are fixed when the head is built."""
        return [key for key in ("way", "shot") if getattr(cls, f"fixed_{key}")]

    @classmethod
    def require_shape(cls, method_name: str, built_shape: object, requested_shape: object, requester: str) -> None:
        """Raise a FewshardError if `requested_shape` differs from `built_shape` in a fixed way or shot.

        The message names `method_name` and `requester`, which is the command or stage that requests the shape.
        """
        for key in cls.get_fixed_keys():
            built_value = getattr(built_shape, key)
            requested_value = getattr(requested_shape, key)
            if built_value != requested_value:
                raise FewshardError(
                    f"{method_name} works only at the {key} that it is built for, here {built_value}, "
                    f"and {requester} requests {requested_value}. Train a separate model for each {key}."
                )

    def observe(self, features: Tensor) -> None:
        """Update running statistics from the `features` [n, C, H, W] of one training episode or whole-class batch."""

    def also_classified(self, features: Tensor) -> list[Tensor]:
        """Return auxiliary vectors [n, width] of `features`. A whole-class stage trains one classifier for each."""
        return []

    def prepare(self, features: Tensor) -> Tensor:
        """Return the embeddings [n, ...] of `features` [n, C, H, W]. Evaluation computes them once per image."""
        return features.flatten(1)

    def forward(self, support: Tensor, query: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the logits [E, queries, way] of `query` [E, queries, ...] for `support` [E, way, shot, ...].

        For classes of unequal size, `mask` [E, way, shot] is true for valid supports and false for padding.
        """
        raise NotImplementedError

    def bind(self, support: Tensor, mask: Tensor | None) -> Callable[[Tensor], Tensor]:
        """Return `forward` with `support` and `mask` fixed.

        Override it to process the support set once, outside an exported graph.
        """
        return lambda query: self(support, query, mask)

    def compute_support_weights(self, support: Tensor, mask: Tensor | None) -> Tensor | None:
        """Return the learned weights [E, way, shot] of `support` under `mask`, or None if the method has none."""
        return None

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return each episode's loss [E] from `logits` [E, queries, way] and `labels` [E, queries]."""
        return F.cross_entropy(logits.transpose(1, 2), labels, reduction="none").mean(1)
