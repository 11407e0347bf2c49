"""Fused dynamic routing for capsule networks."""

from . import _startup  # noqa: F401
from .layers.capsules import CapsuleLinear, PrimaryCaps
from .layers.decoder import Decoder
from .layers.losses import MarginLoss
from .models import CapsNet
from .ops.linear import capsule_linear
from .ops.routing import dynamic_routing
from .ops.squash import squash

__version__ = "0.1.0"
__all__ = [
    "CapsNet",
    "CapsuleLinear",
    "Decoder",
    "MarginLoss",
    "PrimaryCaps",
    "capsule_linear",
    "dynamic_routing",
    "squash",
]
