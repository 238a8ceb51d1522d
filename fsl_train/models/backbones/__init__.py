"""The backbone registry. A builder takes (input channels, variant); its module maps images to [n, C, H, W] features."""

from collections.abc import Callable
from functools import partial

from torch import nn

from fsl_train.models.backbones.base import Variant
from fsl_train.models.backbones.timm import TimmBackbone, is_pretrained
from fsl_train.models.registry import Registry
from pipeline.utils.errors import get_choice

BACKBONES: Registry[Callable[[int, Variant], nn.Module]] = Registry(
    {
        "conv4": "fsl_train.models.backbones.convnet:build_conv4",
        "conv6": "fsl_train.models.backbones.convnet:build_conv6",
        "pyramid": "fsl_train.models.backbones.convnet:build_pyramid",
        "resnet10": "fsl_train.models.backbones.resnet:build_resnet10",
        "resnet18": "fsl_train.models.backbones.resnet:build_resnet18",
        "resnet34": "fsl_train.models.backbones.resnet:build_resnet34",
        "resnet12": "fsl_train.models.backbones.resnet:build_resnet12",
    }
)


def get_backbone_builder(name: str) -> Callable[[int, Variant], nn.Module]:
    """Return the builder of the backbone `name`, which is either registered or of the form `timm/<model>`."""
    if is_pretrained(name):
        return partial(TimmBackbone, name)
    return get_choice(BACKBONES, name, "backbone")
