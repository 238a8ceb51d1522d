"""What a stage minimises. A stage's `kind` selects its objective."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from episodes.batch import Batch
from episodes.sampler import ClassBatchSampler, EpisodeSampler, Sampler
from fsl_train.models.layers.classifiers import CosineClassifier, WeightNormClassifier
from fsl_train.models.layers.functional import pool_and_flatten
from fsl_train.models.model import FewShotModel
from fsl_train.recipes.schema import Stage
from fsl_train.runtime.precision import disable_autocast, to_full_precision
from pipeline.store import Store
from pipeline.utils.console import logger
from pipeline.utils.errors import format_truncated_list

CLASSIFIERS: dict[str, Callable[[int, int], nn.Module]] = {
    "cosine": CosineClassifier,
    "linear": nn.Linear,
    "baseline++": WeightNormClassifier,
}


class Objective(nn.Module):
    """The sampler and the loss of `stage`. Its own parameters train beside `model`, and are dropped afterwards."""

    def __init__(self, stage: Stage, model: FewShotModel, class_count: int) -> None:
        super().__init__()
        self.stage = stage

    def build_sampler(self, store: Store, seed: int, stream: str) -> Sampler:
        """Return the sampler of the stage's batches from `store`, for the random `seed` and `stream`."""
        raise NotImplementedError

    def forward(self, model: FewShotModel, batch: Batch) -> dict[str, Tensor]:
        """Run `model` on `batch`, and return named values.

        "loss", which is minimised, and "accuracy", a fraction, are means over the episodes. Any other scalar is logged
        beside them. "logits" [..., classes], if present, are checked for a collapse.
        """
        raise NotImplementedError


class HeadOutput(NamedTuple):
    """The mean loss of some episodes, and the logits and labels that it came from."""

    loss: Tensor
    logits: Tensor
    targets: Tensor


class FeatureObjective(Objective):
    """An objective that needs only the backbone's features."""

    def forward(self, model: FewShotModel, batch: Batch) -> dict[str, Tensor]:
        """Return the loss, accuracy and logits of `model` on `batch`."""
        features = model.compute_training_features(batch.images, batch.features)
        if len(features) == 1 or not model.head_has_batch_norm:
            loss, logits, targets = self.classify_features(model, features, batch.labels)
        else:
            episodes = zip(features.split(1), batch.labels.split(1), strict=True)
            outputs = [self.classify_features(model, *episode) for episode in episodes]
            losses, logits, targets = map(torch.stack, zip(*outputs, strict=True))
            loss = losses.mean()
        return {"loss": loss, "accuracy": (logits.argmax(-1) == targets).float().mean(), "logits": logits}

    def classify_features(self, model: FewShotModel, features: Tensor, labels: Tensor) -> HeadOutput:
        """Return the mean loss, logits and targets for `features` [E, n, C, H, W] of `model` and `labels` [E, n]."""
        raise NotImplementedError


class EpisodeObjective(FeatureObjective):
    """The method's own loss on episodes."""

    def build_sampler(self, store: Store, seed: int, stream: str) -> Sampler:
        """Return the episode sampler of `store` for `seed` and `stream`, and log any classes that it omits."""
        sampler = EpisodeSampler(store, self.stage.splits, self.stage.shape, seed, stream)
        if sampler.left_out:
            names = format_truncated_list(sampler.left_out)
            logger.info(f"Too small for {self.stage.shape} episodes, and left out: {names}.")
        return sampler

    def classify_features(self, model: FewShotModel, features: Tensor, labels: Tensor) -> HeadOutput:
        """Apply the head of `model` to `features`, and compare its logits with the queries' `labels`."""
        embeddings = model.embed_features(features.flatten(0, 1))
        if self.stage.swap_roles:
            permutations = self._get_role_permutations(labels)
            # One permutation at a time: a GPU accumulates the gradients of repeated indices in no fixed order.
            embeddings = torch.cat([embeddings.index_select(0, order.flatten()) for order in permutations])
            labels = labels.flatten()[permutations.flatten(0, 1)]
        logits = model.compute_logits(embeddings.unflatten(0, labels.shape), self.stage.way, self.stage.shot)
        targets = labels[:, self.stage.way * self.stage.shot :]
        return HeadOutput(model.head.loss(logits, targets).mean(), logits, targets)

    def _get_role_permutations(self, labels: Tensor) -> Tensor:
        """Return orders of the images, [permutations, E, n], each with the next `shot` of every class as support."""
        shot = self.stage.shot
        offsets = labels.shape[1] * torch.arange(len(labels), device=labels.device)
        by_class = (labels.argsort(stable=True) + offsets[:, None]).view(len(labels), self.stage.way, -1)
        rolled = torch.stack([by_class.roll(-start, 2) for start in range(0, by_class.shape[2], shot)])
        return torch.cat([rolled[..., :shot].flatten(2), rolled[..., shot:].flatten(2)], 2)


class ClassObjective(FeatureObjective):
    """Ordinary classification of all `class_count` training classes."""

    def __init__(self, stage: Stage, model: FewShotModel, class_count: int) -> None:
        super().__init__(stage, model, class_count)
        # One classifier serves two image sizes only if it ignores positions.
        self._pooled_size = 1 if stage.half_size else 5
        feature_dim = pool_and_flatten(torch.zeros(1, *model.feature_shape), self._pooled_size).shape[1]
        build_classifier = CLASSIFIERS[stage.classifier]
        self.classifier = build_classifier(feature_dim, class_count)
        self.others = nn.ModuleList(build_classifier(dim, class_count) for dim in model.head.classified_widths)

    def build_sampler(self, store: Store, seed: int, stream: str) -> Sampler:
        """Return the sampler of whole-class batches of `store`, for `seed` and `stream`."""
        return ClassBatchSampler(store, self.stage.splits, self.stage.batch, seed, stream)

    def classify_features(self, model: FewShotModel, features: Tensor, labels: Tensor) -> HeadOutput:
        """Classify `features`, and any auxiliary features of the head of `model`, against `labels`."""
        features = to_full_precision(features.flatten(0, 1))
        targets = labels.flatten()
        compute_loss = partial(F.cross_entropy, target=targets, label_smoothing=self.stage.label_smoothing)
        with disable_autocast(features):
            logits = self.classifier(pool_and_flatten(features, self._pooled_size))
            auxiliary_features = model.head.also_classified(features)
            loss = compute_loss(logits)
            for classifier, vectors in zip(self.others, auxiliary_features, strict=True):
                loss = loss + compute_loss(classifier(vectors))
        return HeadOutput(loss, logits, targets)


OBJECTIVES: dict[str, type[Objective]] = {"episodes": EpisodeObjective, "classes": ClassObjective}


def build_objective(stage: Stage, model: FewShotModel, store: Store) -> Objective:
    """Return the objective with which `stage` trains `model` on `store`."""
    class_count = sum(len(store.get_labels(split)) for split in stage.splits)
    return OBJECTIVES[stage.kind](stage, model, max(1, class_count))  # the sampler rejects an empty split
