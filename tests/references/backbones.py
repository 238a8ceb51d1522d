"""Reference versions of blocks and backbones, built from PyTorch's own layers."""

import copy

from torch import nn

from fsl_train.models.backbones.convnet import ConvNet
from fsl_train.models.layers.conv_block import ConvBlock


def copy_with_torch_convolutions(module):
    """Return a deep copy of `module` in which every convolution is an `nn.Conv2d`."""
    reference = copy.deepcopy(module)
    for layer in reference.modules():
        if isinstance(layer, nn.Conv2d):
            layer.__class__ = nn.Conv2d
    return reference


def build_reference_block(block):
    """Return convolution, batch norm, activation and pool as separate layers, with copies of the weights of `block`."""
    if block.negative_slope is None:
        activation = nn.Identity()
    elif block.negative_slope == 0:
        activation = nn.ReLU()
    else:
        activation = nn.LeakyReLU(block.negative_slope)
    pool = nn.MaxPool2d(2) if block.pool else nn.Identity()
    return nn.Sequential(copy_with_torch_convolutions(block.conv), copy.deepcopy(block.norm), activation, pool)


def build_reference_backbone(backbone):
    """Return a reference network with copies of the weights of `backbone`, in the same training mode."""
    if isinstance(backbone, ConvNet):
        layers = [build_reference_block(layer) if isinstance(layer, ConvBlock) else layer for layer in backbone]
        reference = nn.Sequential(*layers)
    else:
        reference = copy_with_torch_convolutions(backbone)
    return reference.train(backbone.training)
