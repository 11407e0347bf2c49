"""Fused dynamic routing for capsule networks."""

from . import _startup  # noqa: F401
from .layers.capsules import CapsuleLinear, PrimaryCaps
from .layers.decoder import Decoder
from .layers.losses import MarginLoss
from .layers.maps import CapsuleConv, SlimCapsuleConv
from .models import CapsNet, ConvCapsNet
from .ops.conv import capsule_conv
from .ops.linear import capsule_linear
from .ops.routing import dynamic_routing
from .ops.spatial import spatial_routing
from .ops.squash import squash

__version__ = "0.1.0"
__all__ = [
    "CapsNet",
    "CapsuleConv",
    "CapsuleLinear",
    "ConvCapsNet",
    "Decoder",
    "MarginLoss",
    "PrimaryCaps",
    "SlimCapsuleConv",
    "capsule_conv",
    "capsule_linear",
    "dynamic_routing",
    "spatial_routing",
    "squash",
]
