"""The windows of a convolution over capsules [B, *S, T, E], and the way back for their gradient."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from .maps import Part
from .options import check_count

Sizes = int | Sequence[int]


def for_each_side(name: str, sizes: Sizes, sides: int, least: int = 1) -> tuple[int, ...]:
    """One size for each side, checked."""
    given = tuple(sizes) if isinstance(sizes, (tuple, list)) else (sizes,) * sides
    if len(given) != sides:
        raise ValueError(f"{name} must be one integer, or one for each of {sides} sides: {sizes}")
    return tuple(check_count(name, size, least) for size in given)


class Side(NamedTuple):
    """How a window moves along one side."""

    kernel: int
    stride: int
    padding: int
    dilation: int

    def reach(self, windows: int) -> int:
        """The positions that so many windows in a row span."""
        return (windows - 1) * self.stride + (self.kernel - 1) * self.dilation + 1

    def windows(self, size: int) -> int:
        """Their number on a side of this size; below 1 where there is no room for one."""
        return (size + 2 * self.padding - self.reach(1)) // self.stride + 1


def result_sides(
    sides: Sequence[Side], sizes: Sequence[int], transposed: bool = False
) -> list[int]:
    """Those of a convolution of a map `x` with these sizes. Only an empty side may have no room."""
    counts = []
    for side, size in zip(sides, sizes, strict=True):
        count = side.reach(size) - 2 * side.padding if transposed else side.windows(size)
        if size > 0 and count < 1:
            raise ValueError(
                f"x has a side of {size}, which leaves no position for a window of {side.reach(1)}"
                f" with a padding of {side.padding}"
            )
        counts.append(max(count, 0))
    return counts


def taps(padded: Tensor, sides: Sequence[Side], counts: Sequence[int]) -> Iterator[Tensor]:
    """For each place in the kernel, a view [B, *counts, T, E] of what the windows see there."""
    for place in itertools.product(*(range(side.kernel) for side in sides)):
        seen = padded
        for axis, (side, k, count) in enumerate(zip(sides, place, counts, strict=True), 1):
            first = k * side.dilation
            along = slice(first, first + count * side.stride, side.stride)
            seen = seen[(*[slice(None)] * axis, along)]
        yield seen


def pad(x: Tensor, margins: Sequence[tuple[int, int]]) -> Tensor:
    """Adds so many zero capsules before and after each side."""
    return F.pad(x, [0, 0, 0, 0, *(n for pair in reversed(margins) for n in pair)])


class Patch:
    """What the windows of one part of the output see of a map: some of it, and some padding."""

    def __init__(self, part: Part, sides: Sequence[Side], sizes: Sequence[int]) -> None:
        self.sides, self.counts = sides, [along.stop - along.start for along in part[1:]]
        in_map, in_patch, self.sizes = [part[0]], [slice(None)], [part[0].stop - part[0].start]
        for along, side, size, count in zip(part[1:], sides, sizes, self.counts, strict=True):
            first, reach = along.start * side.stride - side.padding, side.reach(count)
            start = max(first, 0)
            stop = max(min(first + reach, size), start)
            in_map.append(slice(start, stop))
            in_patch.append(slice(start - first, stop - first))
            self.sizes.append(reach)
        self.in_map, self.in_patch = tuple(in_map), tuple(in_patch)

    def gather(self, x: Tensor, like: Tensor) -> Tensor:
        """The windows [positions, K·T, E], contiguous and in the dtype of `like`."""
        padded = like.new_zeros((*self.sizes, *x.shape[-2:]))
        padded[self.in_patch] = x[self.in_map]
        for axis, side in enumerate(self.sides, 1):
            padded = padded.unfold(axis, side.reach(1), side.stride)[..., :: side.dilation]
        count = len(self.sides)
        windows = padded.movedim((count + 1, count + 2), (-2, -1)).contiguous()
        return windows.flatten(0, count).flatten(1, -2)

    def scatter(self, grad_windows: Tensor, grad_x: Tensor) -> None:
        """Adds the windows' gradient to the map's, in a fixed order."""
        padded = grad_x.new_zeros((*self.sizes, *grad_x.shape[-2:]))
        by_tap = grad_windows.view(len(padded), *self.counts, -1, *grad_x.shape[-2:]).unbind(-3)
        for seen, grad in zip(taps(padded, self.sides, self.counts), by_tap, strict=True):
            seen += grad
        grad_x[self.in_map] += padded[self.in_patch]
