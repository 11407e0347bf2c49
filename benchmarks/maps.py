"""The workloads on maps. Their baselines put the positions in the batch, or keep them innermost."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from capsroute import capsule_conv, spatial_routing
from capsroute.bench.workloads import Router, Workload
from capsroute.check import Case, MapCase, Tensors
from capsroute.ops import maps, windows
from capsroute.ops.votes import form


def route_innermost(votes: Tensor, r: int = 3) -> Tensor:
    """Votes [B, I, J, D, *S] as they lie, so that torch.compile vectorizes over the positions."""

    def squash(s: Tensor) -> Tensor:
        squares = (s * s).sum(2, keepdim=True)
        return s * (squares.sqrt() / (1 + squares))

    query = v = squash(votes.sum(1) / votes.shape[2])
    for _ in range(r - 1):
        c = (votes * query[:, None]).sum(3, keepdim=True).softmax(2)
        v = squash((c * votes).sum(1))
        query = query + v
    return v


def _on_map(v: Any, like: Tensor) -> Tensor:
    """[positions, J, D] as a map with the positions of `like`, which has two axes after them."""
    return maps.positions_last(v.unflatten(0, like.shape[:-2]), like.dim() - 3)


def _spatial_by_rows(route: Router, votes: Tensor) -> Tensor:
    u = maps.positions_first(votes, votes.dim() - 4)
    return _on_map(route(u.flatten(0, -4)), u[..., 0])


def _windows(x: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
    """[B, *S', K·T, E]."""
    sides = [windows.Side(size, stride, padding, 1) for size in weight.shape[:-4]]
    counts = [side.windows(size) for side, size in zip(sides, x.shape[3:], strict=True)]
    padded = windows.pad(maps.positions_first(x, len(sides)), [(padding, padding)] * len(sides))
    return torch.cat(list(windows.taps(padded, sides, counts)), -2)


def conv_by_rows(route: Router, x: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
    seen = _windows(x, weight, stride, padding)
    return _on_map(route(form(seen.flatten(0, -3), weight.flatten(0, -4))), seen)


def conv_innermost(x: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
    seen, (J, D) = _windows(x, weight, stride, padding), weight.shape[-3:-1]
    votes = weight.flatten(0, -4).flatten(1, 2) @ seen.flatten(0, -3).permute(1, 2, 0)
    return _on_map(route_innermost(votes.unflatten(1, (J, D))[None])[0].permute(2, 0, 1), seen)


@dataclass(frozen=True)
class OnMap(Workload):
    """`shape` is that of the votes, with the positions as their batch."""

    case: MapCase

    @classmethod
    def of(cls, case: MapCase) -> "OnMap":
        B, T, J, D = case.at.shape
        return cls((B * math.prod(case.result_sides()), math.prod(case.kernel) * T, J, D), case)

    def tensors(self, device: torch.device) -> Tensors:
        return self.case.tensors(device)

    def ours(self) -> Router:
        call = capsule_conv if self.case.at.E else spatial_routing
        return functools.partial(call, backend="native", **self.case.keywords())

    def baselines(self) -> dict[str, Router]:
        if not self.case.at.E:
            by_rows = {
                n: functools.partial(_spatial_by_rows, f) for n, f in super().baselines().items()
            }
            return {**by_rows, "innermost": route_innermost}
        moves: dict[str, Any] = {"stride": self.case.stride, "padding": self.case.padding}
        by_rows = {
            n: functools.partial(conv_by_rows, f, **moves) for n, f in super().baselines().items()
        }
        return {**by_rows, "innermost": functools.partial(conv_innermost, **moves)}


CASES = {
    "segmentation:spatial": MapCase(Case((2, 4, 2, 16)), (128, 128)),
    "segmentation-deep:spatial": MapCase(Case((2, 8, 4, 16)), (64, 64)),
    "volume:spatial": MapCase(Case((1, 16, 16, 8)), (16, 16, 16)),
    "windows:conv": MapCase(Case((16, 16, 16, 16), E=16), (12, 12), False, (3, 3), 2, 1),
    "sequence:conv": MapCase(Case((32, 32, 16, 16), E=16), (100,), False, (3,)),
}
