"""Squash along any axis: its operators, their fake kernels, and the public call."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from . import reference
from .autograd import Operation
from .backend import BackendName, allows_kernels, check_same_device, suit_kernels
from .options import DTYPES
from .tracing import fx_leaf

# A kernel gives a vector to one thread or warp, so torch's reductions suit longer ones better.
_LONGEST = 4096
_MOST_AXES = 5  # as in csrc/common/squashing.h


class Options(NamedTuple):
    dim: int  # not negative
    contiguous: bool  # the result; otherwise it has the layout of `s`


SQUASH = Operation(
    "squash",
    Options,
    operands=("s",),
    results=("v",),
    kept=(),
    differentiable=("s",),
    plain=lambda options, s: (reference.squash(s, options.dim),),
)


def _fake_forward(options: Options, s: Tensor, keep: bool) -> Tensor:
    return s.new_empty(s.shape) if options.contiguous else torch.empty_like(s)


def _fake_backward(options: Options, s: Tensor, grad_v: Tensor, want_s: bool) -> Tensor:
    check_same_device(s, grad_v)
    return torch.empty_like(s)


SQUASH.implement("fake", _fake_forward, _fake_backward)


def squash_on(backend: BackendName, s: Tensor, dim: int, contiguous: bool = False) -> Tensor:
    """Squash on a kernel where one can run. A kernel reads `s` in place, whatever its strides."""
    if not (
        allows_kernels(backend)
        and suit_kernels(s)
        and s.dtype in DTYPES
        and type(dim) is int
        and -s.dim() <= dim < s.dim()
        and s.shape[dim] <= _LONGEST
    ):
        return reference.squash(s, dim)
    dim %= s.dim()
    if s.dim() > _MOST_AXES:
        merged = s.reshape(math.prod(s.shape[:dim]), s.shape[dim], -1)
        return SQUASH.fused(Options(1, True), merged)[0].view(s.shape)
    return SQUASH.fused(Options(dim, contiguous), s)[0]


@fx_leaf
def squash(s: Tensor, dim: int = -1) -> Tensor:
    """Return `s * |s| / (1 + |s|²)` along `dim`: the same direction, at a length below 1.

    It is exact, with no epsilon. At `s = 0` the value and the gradient are 0.
    """
    if not isinstance(s, Tensor) or not s.is_floating_point():
        got = s.dtype if isinstance(s, Tensor) else type(s).__name__
        raise TypeError(f"s must be a floating-point tensor, got {got}")
    return squash_on("auto", s, dim)
