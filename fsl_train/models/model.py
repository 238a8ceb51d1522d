"""A backbone with a method's head."""

import dataclasses
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fsl_train.models.backbones import get_backbone_builder
from fsl_train.models.config import ModelConfig
from fsl_train.models.layers.functional import FeatureShape
from fsl_train.models.methods import METHODS
from fsl_train.models.methods.base import Method
from fsl_train.ops.batch_norm import BatchNorm, find_batch_norms, update_running_statistics_once
from fsl_train.ops.reference_mode import use_reference_ops
from fsl_train.runtime.device import FULL_GPU_PIXELS
from fsl_train.runtime.precision import to_full_precision
from pipeline.utils.errors import FewshardError, get_choice


class FewShotModel(nn.Module):
    """Call it with normalised support [E, way, shot, C, H, W] and queries [E, queries, C, H, W] to get logits."""

    gradient_checkpointing = False  # keep only each segment's input, and run the segment again in the backward pass
    batches_episodes = False  # train on several episodes a pass, if the backbone can

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        method = get_choice(METHODS, config.method, "method")
        options = method.Options.parse(config.options, f"the options of {config.method}")
        variant = dataclasses.replace(
            method.get_backbone_variant(options),
            last_relu=config.last_relu,
            native_embedding=config.native_embedding,
            size=config.images.size,
        )
        self.config = config
        self.backbone: Any = get_backbone_builder(config.backbone)(config.images.channels, variant)  # see `Backbone`
        self.is_backbone_frozen = config.freeze_backbone
        self.flip_average = bool(config.flip_average)
        self.backbone_description = f"{config.backbone} {variant} {self.flip_average}"
        if self.is_backbone_frozen:
            self.backbone.requires_grad_(False)
        self.feature_shape = self.measure_feature_shape(config.images.size)
        self.head: Method = method(options, self.feature_shape, config.test.way, config.test.shot)

    @classmethod
    def create_initialized(cls, config: ModelConfig) -> Self:
        """Return the model of `config` as training starts it: random, or with a pretrained backbone's weights."""
        model = cls(config)
        if hasattr(model.backbone, "load_pretrained_weights"):
            model.backbone.load_pretrained_weights()
        return model

    @property
    def supports_cuda_graph(self) -> bool:
        """Whether the backbone and the method both declare that a CUDA graph can replay their training."""
        return getattr(self.backbone, "supports_cuda_graph", False) and self.head.supports_cuda_graph

    @cached_property
    def batch_norms(self) -> list[BatchNorm]:
        """The batch-norm layers of the backbone and the head."""
        return find_batch_norms(self)

    @cached_property
    def head_has_batch_norm(self) -> bool:
        """Whether the head must see training episodes one at a time."""
        return bool(find_batch_norms(self.head))

    def train(self, mode: bool = True) -> Self:
        """Set the training `mode`. A frozen backbone stays in evaluation mode."""
        super().train(mode)
        self.backbone.train(mode and not self.is_backbone_frozen)
        return self

    def forward(self, support: Tensor, query: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the logits [E, queries, way] of `query` given `support`, whose valid images `mask` marks."""
        way, shot = support.shape[1:3]
        images = torch.cat([support.flatten(1, 2), query], 1)
        if not self.training:
            embeddings = self.embed_images(images.flatten(0, 1)).unflatten(0, images.shape[:2])
            return self.compute_logits(embeddings, way, shot, mask)
        logits = []
        with update_running_statistics_once(find_batch_norms(self)):  # a user may have replaced layers
            for index, episode in enumerate(images.split(1)):
                embeddings = self.embed_features(self.compute_training_features(episode)[0])
                episode_mask = None if mask is None else mask[index, None]
                logits.append(self.compute_logits(embeddings[None], way, shot, episode_mask))
        return torch.cat(logits)

    def average_running_statistics(self) -> AbstractContextManager[None]:
        """Return the context of one step, in which running statistics move once, towards the mean of its passes."""
        return update_running_statistics_once(self.batch_norms)

    def compute_training_features(self, images: Tensor, cached_features: Tensor | None = None) -> Tensor:
        """Return the features of `images` [E, n, C, H, W], or else `cached_features`, after the head observes them.

        This is the training forward pass: each episode has its own batch statistics. E is at most
        `get_episodes_per_pass` if `batches_episodes` is set, and otherwise 1.
        """
        if cached_features is not None:
            features = cached_features
        elif self.batches_episodes and self._can_batch_episodes:
            features = self.backbone.forward_episodes(images)
        else:
            features = self.compute_features(images[0])[None]
        for episode in features:
            self.head.observe(episode)
        return features

    def compute_features(self, images: Tensor) -> Tensor:
        """Return the backbone's output [n, C, H, W] for `images`."""
        x = images.to(memory_format=torch.channels_last)
        if self.flip_average and (self.is_backbone_frozen or not self.training):
            return (self.backbone(x) + self.backbone(x.flip(3)).flip(3)) / 2
        uses_checkpointing = self.gradient_checkpointing and self.training
        if hasattr(self.backbone, "set_grad_checkpointing"):
            with suppress(AssertionError):  # raised by a timm model without checkpointing, which a plugin may return
                self.backbone.set_grad_checkpointing(uses_checkpointing)
        elif uses_checkpointing:
            for segment in split_into_segments(self.backbone):
                x = checkpoint(segment, x, use_reentrant=False)
            return x
        return self.backbone(x)

    def get_episodes_per_pass(self, episode_count: int, image_count: int) -> int:
        """Return the largest divisor of `episode_count` that one pass can take, with `image_count` images each."""
        if not self._can_batch_episodes:
            return 1
        max_count = FULL_GPU_PIXELS // (image_count * self.config.images.size**2)
        return next((count for count in range(max_count, 1, -1) if episode_count % count == 0), 1)

    def embed_images(self, images: Tensor) -> Tensor:
        """Return what the head needs of each of `images`, [n, ...]."""
        return self.embed_features(self.compute_features(images))

    def embed_features(self, features: Tensor) -> Tensor:
        """Return what the head needs of each of the backbone's `features`, [n, ...]."""
        with self._use_head_precision(features):
            return self.head.prepare(features if self.head.mixed_precision else to_full_precision(features))

    def compute_logits(self, embeddings: Tensor, way: int, shot: int, mask: Tensor | None = None) -> Tensor:
        """Return logits [E, queries, way] for `embeddings` [E, n, ...], which start with `way` x `shot` supports.

        `mask` [E, way, shot] marks the valid supports.
        """
        support, query = embeddings.split([way * shot, embeddings.shape[1] - way * shot], 1)
        with self._use_head_precision(embeddings):
            return to_full_precision(self.head(support.unflatten(1, (way, shot)), query, mask))

    def fit_support(self, support: Tensor, mask: Tensor | None) -> Callable[[Tensor], Tensor]:
        """Return the function from embedded queries to logits, for the embedded `support` and its `mask`."""
        with self._use_head_precision(support):
            classify = self.head.bind(support, mask)

        def compute_query_logits(query: Tensor) -> Tensor:
            with self._use_head_precision(query):
                return to_full_precision(classify(query))

        return compute_query_logits

    @torch.no_grad()
    def measure_feature_shape(self, size: int) -> FeatureShape:
        """Return the shape of the backbone's output for an image of `size` pixels."""
        image = torch.zeros(1, self.config.images.channels, size, size)
        try:
            with use_reference_ops():  # one image does not repay loading the kernels
                _, channels, height, width = self.backbone.eval()(image).shape
        except RuntimeError as error:
            raise FewshardError(
                f"{self.config.backbone} cannot take {size} px images; use larger ones. ({error})"
            ) from None
        self.backbone.train(not self.is_backbone_frozen)
        return channels, height, width

    @property
    def _can_batch_episodes(self) -> bool:
        return hasattr(self.backbone, "forward_episodes") and not self.is_backbone_frozen

    def _use_head_precision(self, like: Tensor) -> torch.autocast:
        device_type = "cuda" if like.is_cuda else "cpu"
        is_mixed = self.head.mixed_precision and torch.is_autocast_enabled(device_type)
        return torch.autocast(device_type, torch.bfloat16, enabled=is_mixed)


def split_into_segments(backbone: nn.Module) -> list[nn.Module]:
    """Return `backbone` as a chain of blocks for gradient checkpointing. Adjacent leaf layers form one block."""
    if not isinstance(backbone, nn.Sequential) or type(backbone).forward is not nn.Sequential.forward:
        return [backbone]
    segments: list[nn.Module] = []
    for is_leaf, layers in itertools.groupby(backbone, lambda layer: not list(layer.children())):
        if is_leaf:
            segments.append(nn.Sequential(*layers))
        else:
            segments += [segment for layer in layers for segment in split_into_segments(layer)]
    return segments
