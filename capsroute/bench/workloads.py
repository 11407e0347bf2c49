"""The shapes that are benchmarked, their inputs, and the ways to route them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..ops.routing import dynamic_routing
from .baselines import FORMULATIONS, Routed, route, tutorial

Router = Callable[..., Routed]
Shape = tuple[int, int, int, int]

SHAPES: dict[str, Shape] = {
    "mnist": (128, 1152, 10, 16),
    "one-image": (1, 1152, 10, 16),
    "100-classes": (16, 2048, 100, 16),
    "point-clouds": (8, 1024, 64, 64),
    "recommender": (1024, 50, 4, 64),
    "convolutional": (16384, 32, 8, 16),
    "tiny": (4, 20, 4, 16),
}


@dataclass(frozen=True)
class Workload:
    """Routing of float32 votes with no options. benchmarks/workloads.py has other kinds."""

    shape: Shape

    def tensors(self, device: torch.device) -> dict[str, Tensor]:
        """The tensor arguments, and each result's upstream gradient, as `grad_<result>`."""
        B, _, J, D = self.shape
        generator = torch.Generator(device).manual_seed(0)
        normal = functools.partial(torch.randn, generator=generator, device=device)
        return {"u_hat": normal(self.shape).mul_(0.5), "grad_v": normal(B, J, D)}

    def ours(self) -> Router:
        return functools.partial(dynamic_routing, backend="native")

    def baselines(self) -> dict[str, Router]:
        """The tutorial loop, and each faster formulation in plain PyTorch."""
        routers = {n: functools.partial(route, sweeps) for n, sweeps in FORMULATIONS.items()}
        return {"tutorial": tutorial, **routers}
