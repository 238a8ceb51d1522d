"""Builds the model, stage and batch of a single training step."""

import torch
import torch.nn.functional as F

import fewshard
from fsl_train.models.model import FewShotModel
from fsl_train.recipes.overrides import RecipeOverrides
from fsl_train.recipes.resolve import resolve_recipe
from fsl_train.runtime.device import DeviceConfig
from fsl_train.training.objectives import build_objective
from fsl_train.training.step import TrainStep

CPU = DeviceConfig(torch.device("cpu"), "fp32")
SGD_WITHOUT_MOMENTUM = {"optimizer": "sgd", "momentum": 0}


def build_step_components(store, per_step=3, device="cpu", method="protonet", **settings):
    """Return a model of `method`, its stage with `settings`, and `per_step` 3-way 2-shot episodes on `device`."""
    torch.manual_seed(0)
    settings = SGD_WITHOUT_MOMENTUM | settings
    if method == "protonet":
        settings["options.scale"] = 1
    shape = {"way": 3, "shot": 2, "query": 4}
    overrides = RecipeOverrides(recipe="protonet", method=method, episodes=per_step, settings=settings, **shape)
    recipe = resolve_recipe(overrides, store)
    (batch,) = fewshard.episodes(store, steps=1, per_step=per_step, device=device, **shape)
    return FewShotModel(recipe), recipe.stages[0], batch


def build_train_step(model, stage, store, device_config=CPU):
    """Return the step that trains `model` in `stage` on `store`, with `device_config`."""
    return TrainStep(model, build_objective(stage, model, store), device_config)


def compute_reference_loss(features, labels, way, shot):
    """Return ProtoNet's loss on one episode's `features` and `labels`, whose first `way` x `shot` are the supports."""
    support_count = way * shot
    support = features[:support_count]
    prototypes = torch.stack([support[labels[:support_count] == label].mean(0) for label in range(way)])
    distances = ((features[support_count:, None] - prototypes) ** 2).sum(-1)
    return F.cross_entropy(-distances, labels[support_count:])
