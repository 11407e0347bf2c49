"""The layers that route on maps, from [B, in_types, in_dim, *S] to [B, out_types, out_dim, *S'].

An integer `kernel_size` means two sides. The `options` are those of `CapsuleLinear`, but for
`share_weights`.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..ops import maps
from ..ops.conv import capsule_conv
from ..ops.spatial import spatial_routing
from ..ops.tracing import fx_leaf
from ..ops.windows import Side, Sizes, for_each_side, result_sides
from .routing import RoutingLayer

Moves = dict[str, Any]


def _window(
    kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> tuple[tuple[int, ...], Moves]:
    sides = len(kernel_size) if isinstance(kernel_size, (tuple, list)) else 2
    if not 1 <= sides <= 3:
        raise ValueError(f"kernel_size must have 1 to 3 sides, got {kernel_size}")
    return for_each_side("kernel_size", kernel_size, sides), {
        "stride": for_each_side("stride", stride, sides),
        "padding": for_each_side("padding", padding, sides, least=0),
        "dilation": for_each_side("dilation", dilation, sides),
    }


class CapsuleConv(RoutingLayer):
    """The module of `capsule_conv`: every capsule in a window votes, by a matrix of its own."""

    def __init__(
        self,
        in_types: int,
        in_dim: int,
        out_types: int,
        out_dim: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        r: int = 3,
        **options: Any,
    ) -> None:
        kernel, moves = _window(kernel_size, stride, padding, dilation)
        shape = (*kernel, in_types, out_types, out_dim, in_dim)
        super().__init__(shape, math.prod(kernel) * in_types, out_types, out_dim, r, **options)
        self.moves, self.sizes = moves, (in_types, in_dim, len(kernel))

    def forward(self, x: Tensor) -> Tensor:
        x = _checked(x, *self.sizes)
        return capsule_conv(x, self.weight, self.r, bias=self.bias, **self.moves, **self.options)


class SlimCapsuleConv(RoutingLayer):
    """An ordinary convolution of each input type gives its votes, and `spatial_routing` the rest.

    The weight is [in_types, out_types·out_dim, in_dim, *K], or [1, ...] with `share_weights`.
    With `transposed` its second and third axes change places, as in torch's own.
    """

    def __init__(
        self,
        in_types: int,
        in_dim: int,
        out_types: int,
        out_dim: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        r: int = 3,
        *,
        transposed: bool = False,
        share_weights: bool = True,
        **options: Any,
    ) -> None:
        kernel, moves = _window(kernel_size, stride, padding, dilation)
        channels = (in_dim, out_types * out_dim) if transposed else (out_types * out_dim, in_dim)
        shape = (1 if share_weights else in_types, *channels, *kernel)
        terms = math.prod(kernel) / (math.prod(moves["stride"]) if transposed else 1)
        super().__init__(shape, in_types, out_types, out_dim, r, terms, **options)
        self.moves, self.transposed = moves, transposed
        self.inputs, self.outputs = (in_types, in_dim), (out_types, out_dim)

    def forward(self, x: Tensor) -> Tensor:
        votes = _votes(x, self.weight, self.inputs, self.outputs, self.transposed, **self.moves)
        return spatial_routing(votes, self.r, bias=self.bias, **self.options)


@fx_leaf
def _checked(x: Tensor, T: int, E: int, sides: int) -> Tensor:
    maps.check_map("x", x, "B, T, E")
    if x.dim() != sides + 3 or x.shape[1] != T or x.shape[2] != E:
        raise ValueError(f"x must be [B, {T}, {E}, *S] with {sides} sides, got {list(x.shape)}")
    return x


@fx_leaf
def _votes(
    x: Tensor,
    weight: Tensor,
    inputs: tuple[int, int],
    outputs: tuple[int, int],
    transposed: bool,
    **moves: tuple[int, ...],
) -> Tensor:
    """One convolution with a group for each type, so that a position's votes lie together."""
    (T, E), sides = inputs, weight.dim() - 3
    _checked(x, T, E, sides)
    window = list(map(Side, weight.shape[3:], *moves.values()))
    counts = result_sides(window, x.shape[3:], transposed)
    if any(size == 0 for size in x.shape[3:]):
        # Torch's convolutions refuse an empty side. The sums are 0, and join the graph.
        return (x.sum() * weight.sum()).expand(x.shape[0], T, *outputs, *counts)
    channels_last = maps.positions_first(x.flatten(1, 2), sides).contiguous()
    convolve = getattr(torch, f"conv{'_transpose' if transposed else ''}{sides}d")
    grouped = weight.expand(T, *weight.shape[1:]).flatten(0, 1)
    votes = convolve(maps.positions_last(channels_last, sides), grouped, groups=T, **moves)
    return votes.unflatten(1, (T, *outputs))
