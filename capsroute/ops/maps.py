"""What the calls on maps share: each position is a sample, and they are routed a part at a time.

Inside those calls a map's positions come first, as in [B, *S, J, D].
"""

import itertools
import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from .options import check_dense, check_dtype

Part = tuple[slice, ...]  # of the batch, and of each side


def check_map(name: str, x: Tensor, axes: str) -> None:
    """`axes` names those before the sides, as in "B, T, E"."""
    check_dense(name, x)
    if not 1 <= x.dim() - len(axes.split()) <= 3:
        raise ValueError(f"{name} must be [{axes}, *S] with 1 to 3 sides, got {list(x.shape)}")
    check_dtype(name, x)


def positions_first(x: Tensor, sides: int) -> Tensor:
    """[B, *others, *S] as [B, *S, *others]."""
    first = x.dim() - sides
    return x.permute(0, *range(first, x.dim()), *range(1, first))


def positions_last(x: Tensor, sides: int) -> Tensor:
    """[B, *S, *others] as [B, *others, *S]."""
    return x.permute(0, *range(sides + 1, x.dim()), *range(1, sides + 1))


def parts(positions: Sequence[int], most: int) -> Iterator[Part]:
    """Cuts [B, *S] into runs of about equal length: at most `most` positions, and at least one."""
    ranges = []
    for axis, size in enumerate(positions):
        at_once = max(most // math.prod(positions[axis + 1 :]), 1)
        count = math.ceil(size / at_once)
        ranges.append([slice(k * size // count, (k + 1) * size // count) for k in range(count)])
    return itertools.product(*ranges)


def rows(x: Tensor, part: Part) -> Tensor:
    """A part of [B, *S, *others] as [positions, *others]. Of a contiguous `x` it is a view."""
    return x[part].flatten(0, len(part) - 1)
