"""Preset ``cpu``'s stack of convolutions, as a model that timm can build.

timm's ``mobilenetv5_base`` takes its layers as plain arguments. It also has a 1 x 1 convolution
after the pooling, which lowers accuracy here. That head is initialized to the identity (a *neutral*
head) and training skips it, so plain timm gives the features that were trained.
"""

from typing import Any

import torch
from timm.models.mobilenetv5 import MobileNetV5
from torch import Tensor, nn


def initialize_neutral_head(model: Any) -> None:
    """Set the head to the identity. Its norm and ReLU preserve the nonnegative pooled features."""
    if _is_convolution_stack(model):
        nn.init.dirac_(model.conv_head.weight)


def has_neutral_head(model: Any) -> bool:
    """Return whether ``model`` is a convolution stack whose head is the identity."""
    return _is_convolution_stack(model) and torch.equal(
        model.conv_head.weight.flatten(1).cpu(), torch.eye(model.num_features)
    )


def compute_convnet_features(model: Any, images: Tensor) -> Tensor:
    """Map ``(n, 3, H, W)`` images to pooled features ``(n, width)``, skipping the head."""
    # On a CPU, timm's pooling copies bf16 features, which takes as long as the network, and its
    # gradient's memory layout selects slow kernels in the last layers.
    x = model.forward_features(images).permute(0, 2, 3, 1).flatten(1, 2)
    return x.sum(1) / x.shape[1]


def _is_convolution_stack(model: Any) -> bool:
    return (
        type(model) is MobileNetV5
        and model.msfa is None
        and model.num_features == model.head_hidden_size
        and type(getattr(model.norm_head, "act", None)) is nn.ReLU
    )
