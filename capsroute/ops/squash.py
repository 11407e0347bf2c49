"""Squash: the public call, and a fused form for the layers."""

from torch import Tensor

from . import reference
from .backend import CPU, BackendName, allows_kernels
from .routing import dynamic_routing
from .tracing import fx_leaf


@fx_leaf
def squash(s: Tensor, dim: int = -1) -> Tensor:
    """Return `s * |s| / (1 + |s|²)` along `dim`: the same direction, at a length below 1.

    It is exact, with no epsilon. At `s = 0` the value and the gradient are 0.
    """
    if not isinstance(s, Tensor) or not s.is_floating_point():
        got = s.dtype if isinstance(s, Tensor) else type(s).__name__
        raise TypeError(f"s must be a floating-point tensor, got {got}")
    return reference.squash(s, dim)


def squash_capsules(s: Tensor, backend: BackendName) -> Tensor:
    """Squash contiguous capsules [B, types, positions, D], in one pass where the CPU kernel can."""
    if not allows_kernels(backend) or CPU.missing or not s.is_cpu:
        return reference.squash(s)
    # A lone input's coupling is 1, so routing it is a squash.
    return dynamic_routing(s.flatten(0, 1)[:, None], r=1, softmax_over="inputs").view(s.shape)
