"""The published workloads: routing under each option, dtype and layout, the layer, and squash."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from capsroute import capsule_linear, dynamic_routing, squash
from capsroute.bench import baselines
from capsroute.bench.workloads import SHAPES, Router, Shape, Workload
from capsroute.check import LAYOUTS, OPTIONS, Case, Tensors
from capsroute.ops.options import real_dtype
from capsroute.ops.votes import form

from . import maps

# Far above rounding in bfloat16, and far below what a wrong formula gives.
LARGEST_DIFFERENCE = 0.02
# Their D is not a multiple of the widest vector, or they have at most a sample for each thread.
ODD_SHAPES: list[Shape] = [(64, 1000, 7, 10), (2, 1152, 13, 12), (32, 600, 11, 24), (1, 900, 9, 48)]
# Many samples, each of a few hundred numbers.
SMALL_SHAPES: list[Shape] = [(32768, 4, 2, 16), (8192, 8, 8, 8)]
# Outputs that share their votes differ only through their initial logits.
_OPTIONS: dict[str, dict[str, Any]] = {
    **{option: {"options": (option,)} for option in OPTIONS},
    "mask+logits": {"options": ("mask", "logits")},
    "outputs": {"layout": "unexpanded", "options": ("logits",)},
}
_LAYOUTS: dict[str, dict[str, Any]] = {
    **{name: {"dtype": getattr(torch, name)} for name in ("float64", "bfloat16", "float16")},
    **{layout: {"layout": layout} for layout in ("BJID", "JBID", "sliced")},
    "shared": {"layout": "shared", "options": ("logits",)},
    "expand": {"layout": "unexpanded", "options": ("logits",)},
}
VARIANTS = _OPTIONS | _LAYOUTS


@dataclass(frozen=True)
class Variant(Workload):
    variant: str  # a key of VARIANTS

    @property
    def case(self) -> Case:
        return Case(self.shape, **VARIANTS[self.variant])

    def tensors(self, device: torch.device) -> Tensors:
        """Padding is finite and no route is closed, so a baseline need not guard against either."""
        B, I, J, D = self.shape
        case = self.case
        seeded: dict[str, Any] = {
            "generator": torch.Generator(device).manual_seed(case.seed),
            "device": device,
        }
        normal = functools.partial(torch.randn, dtype=real_dtype(case.dtype), **seeded)
        votes = normal(B, I, J, D).mul_(case.scale).to(case.dtype)
        made = {
            "u_hat": LAYOUTS[case.layout](votes),
            "grad_v": normal(B, J, D).to(case.dtype),
        }
        if "bias" in case.options:
            made["bias"] = normal(J, D)
        if "logits" in case.options:
            made["logits"] = normal(B, I, J)
        if "mask" in case.options:
            lengths = torch.randint(I // 2 + 1, I + 1, (B, 1), **seeded)
            made["mask"] = torch.arange(I, device=device) < lengths
        if "couplings" in case.options:
            made["grad_c"] = normal(B, I, J).to(case.dtype)
        return made

    def ours(self) -> Router:
        keywords = {**self.case.keywords(), "backend": "native"}
        if self.variant != "expand":
            return functools.partial(dynamic_routing, **keywords)
        del keywords["outputs"]
        return lambda u_hat, **rest: dynamic_routing(u_hat.expand(self.shape), **rest, **keywords)

    def baselines(self) -> dict[str, Router]:
        # They broadcast votes that the outputs share.
        keywords = {name: x for name, x in self.case.keywords().items() if name != "outputs"}
        return {n: functools.partial(f, **keywords) for n, f in super().baselines().items()}


def _on_votes(route: Router, x: Tensor, weight: Tensor) -> baselines.Routed:
    return route(form(x, weight))


def without_votes(x: Tensor, weight: Tensor, r: int = 3) -> Tensor:
    """The layer for a shared weight: route `x` itself, and apply the weight to J vectors."""
    matrices = weight[0]
    mixed = (x.sum(1, keepdim=True) / len(matrices)).expand(-1, len(matrices), -1)
    query = v = baselines.squash(torch.einsum("bje,jde->bjd", mixed, matrices))
    for _ in range(r - 1):
        c = (torch.einsum("bjd,jde->bje", query, matrices) @ x.mT).softmax(1)
        v = baselines.squash(torch.einsum("bje,jde->bjd", c @ x, matrices))
        query = query + v
    return v


@dataclass(frozen=True)
class Layer(Workload):
    E: int
    shared: bool = False

    @property
    def case(self) -> Case:
        return Case(self.shape, E=self.E, layout="shared" if self.shared else "contiguous")

    def tensors(self, device: torch.device) -> Tensors:
        return self.case.tensors(device)

    def ours(self) -> Router:
        return functools.partial(capsule_linear, backend="native")

    def baselines(self) -> dict[str, Router]:
        routers = {n: functools.partial(_on_votes, f) for n, f in super().baselines().items()}
        return routers | ({"without-votes": without_votes} if self.shared else {})


def _squash_by_norm(s: Tensor, dim: int) -> Tensor:
    length = torch.linalg.vector_norm(s, dim=dim, keepdim=True)
    return s * (length / (1 + length * length))


def _squash_by_squares(s: Tensor, dim: int) -> Tensor:
    squares = (s * s).sum(dim, keepdim=True)
    return s * (squares.sqrt() / (1 + squares))


@dataclass(frozen=True)
class Squash(Workload):
    dim: int

    def tensors(self, device: torch.device) -> Tensors:
        generator = torch.Generator(device).manual_seed(0)
        s, grad_v = torch.randn(2, *self.shape, generator=generator, device=device)
        return {"s": s, "grad_v": grad_v}

    def ours(self) -> Router:
        return functools.partial(squash, dim=self.dim)

    def baselines(self) -> dict[str, Router]:
        forms = {"tutorial": _squash_by_squares, "squares": _squash_by_squares}
        forms["norm"] = _squash_by_norm
        return {name: functools.partial(f, dim=self.dim) for name, f in forms.items()}


def _by_sizes(shapes: list[Shape]) -> dict[str, Workload]:
    return {"x".join(map(str, shape)) + ":plain": Workload(shape) for shape in shapes}


def _on_two_shapes(variants: dict[str, Any]) -> dict[str, Workload]:
    shapes = ("mnist", "recommender")
    return {f"{name}:{each}": Variant(SHAPES[name], each) for name in shapes for each in variants}


SUITES: dict[str, dict[str, Workload]] = {
    "shapes": {f"{name}:plain": Workload(shape) for name, shape in SHAPES.items()},
    "odd": _by_sizes(ODD_SHAPES),
    "small": _by_sizes(SMALL_SHAPES),
    "options": _on_two_shapes(_OPTIONS),
    "layouts": _on_two_shapes(_LAYOUTS),
    "layers": {
        "mnist:layer": Layer(SHAPES["mnist"], E=8),
        "one-image:layer": Layer(SHAPES["one-image"], E=8),
        "recommender:shared-layer": Layer(SHAPES["recommender"], E=64, shared=True),
        "text:shared-layer": Layer((128, 200, 10, 16), E=256, shared=True),
        "transformer:shared-layer": Layer((32, 128, 10, 16), E=768, shared=True),
    },
    "more-layers": {
        "mnist-shared:shared-layer": Layer(SHAPES["mnist"], E=8, shared=True),
        "wide-inputs:layer": Layer(SHAPES["recommender"], E=64),
        "windows:layer": Layer((576, 144, 16, 16), E=16),
        "point-clouds:layer": Layer(SHAPES["point-clouds"], E=16),
    },
    "maps": {name: maps.OnMap.of(case) for name, case in maps.CASES.items()},
    "squash": {
        "primary:squash": Squash((128, 1152, 8), dim=2),
        "maps:squash": Squash((32, 32, 4, 14, 14), dim=2),
    },
}
WORKLOADS = {name: workload for suite in SUITES.values() for name, workload in suite.items()}
