"""Seeded routing cases, the tolerance they are held to, and a run of every kernel path."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .ops import methods
from .ops.backend import BackendName, backend_of
from .ops.conv import capsule_conv
from .ops.linear import capsule_linear, fits_gpu_kernel
from .ops.maps import positions_last
from .ops.options import real_dtype
from .ops.precision import full_precision
from .ops.routing import dynamic_routing
from .ops.spatial import spatial_routing
from .ops.squash import squash_on
from .ops.windows import Side, Sizes, for_each_side

Tensors = dict[str, Tensor]

# The first keep the default rule, and the second change it. "cosine" overrides "unit".
BASE_OPTIONS = ("bias", "logits", "mask", "inputs", "leaky", "detach", "couplings")
RULES = ("unit", "cosine", "scaled", "replace", "unsquashed", "query")
OPTIONS = (*BASE_OPTIONS, *RULES)
_DIFFERENTIABLE = ("u_hat", "votes", "x", "weight", "bias", "logits", "query")


def _stored_as(*order: int) -> Callable[[Tensor], Tensor]:
    back = [order.index(axis) for axis in range(4)]
    return lambda u: u.permute(order).contiguous().permute(back)


def _sliced(u: Tensor) -> Tensor:
    B, I, J, D = u.shape
    return u.new_full((B, 2 * I, J + 1, D + 3), math.nan)[:, ::2, 1:, 1 : D + 1].copy_(u)


def _offset(u: Tensor) -> Tensor:
    return u.new_full((u.numel() + 2,), math.nan)[1:-1].view(u.shape).copy_(u)


# Each takes contiguous votes. Gaps hold NaN, so that reading one shows.
LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "contiguous": lambda u: u,
    "BJID": _stored_as(0, 2, 1, 3),
    "JBID": _stored_as(2, 0, 1, 3),
    "BIDJ": _stored_as(0, 1, 3, 2),
    "IJDB": _stored_as(1, 2, 3, 0),
    "sliced": _sliced,
    "offset": _offset,
    "shared": lambda u: u[:, :, :1].contiguous().expand(u.shape),
    "unexpanded": lambda u: u[:, :, :1].contiguous(),
    "repeated": lambda u: u[:1].clone().expand(u.shape),
}


@dataclass(frozen=True)
class Case:
    """A seeded call. `layout` is a key of LAYOUTS, and `options` are among OPTIONS.

    With an input size `E` it is a call of the layer, where the layout "shared" shares the weight.
    """

    shape: tuple[int, int, int, int]
    r: int = 3
    dtype: torch.dtype = torch.float32
    scale: float = 0.5
    layout: str = "contiguous"
    options: tuple[str, ...] = ()
    seed: int = 0
    E: int = 0

    def __post_init__(self) -> None:
        if not set(self.options) <= set(OPTIONS):
            raise ValueError(f"options must be among {OPTIONS}, got {self.options}")

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        words = [f"r={self.r}", dtype, f"scale={self.scale:g}", self.layout, *self.options]
        sizes = "x".join(map(str, self.shape)) + (f" E={self.E}" if self.E else "")
        return " ".join([sizes, *words, f"seed={self.seed}"])

    def keywords(self) -> dict[str, Any]:
        """The arguments of `dynamic_routing` that are not tensors."""
        return {
            "r": self.r,
            "softmax_over": "inputs" if "inputs" in self.options else "outputs",
            "leaky": "leaky" in self.options,
            "detach": "detach" in self.options,
            "agreement": next((a for a in ("cosine", "unit") if a in self.options), "squash"),
            "scale": 1.7 if "scaled" in self.options else 1,
            "accumulate": "replace" not in self.options,
            "squash": "unsquashed" not in self.options,
            "return_couplings": "couplings" in self.options,
            **({"outputs": self.shape[2]} if self.layout == "unexpanded" else {}),
        }

    def tensors(self, device: torch.device | str = "cpu") -> Tensors:
        """The tensor arguments, and the upstream `grad_v` and `grad_c`; the same on any device.

        Masked inputs are NaN where the layout lets them be, and some logits are -inf.
        """
        B, I, J, D = self.shape
        generator = torch.Generator().manual_seed(self.seed)
        real = real_dtype(self.dtype)
        normal = functools.partial(torch.randn, generator=generator, dtype=real)
        uniform = functools.partial(torch.rand, generator=generator)
        if self.E:
            weight = normal(1 if self.layout == "shared" else I, J, D, self.E) * self.E**-0.5
            made = {"x": normal(B, I, self.E) * self.scale, "weight": weight}
        else:
            made = {"u_hat": normal(self.shape) * self.scale}
        made["grad_v"] = normal(B, J, D)
        made = {name: x.to(self.dtype) for name, x in made.items()}
        if "bias" in self.options:
            made["bias"] = normal(J, D) * self.scale
        if "logits" in self.options:
            made["logits"] = normal(B, I, J).masked_fill(uniform(B, I, J) < 0.15, -math.inf)
        if "mask" in self.options:
            made["mask"] = uniform(B, I) < 0.75
            if self.layout != "repeated":
                made["x" if self.E else "u_hat"][~made["mask"]] = math.nan
        if "couplings" in self.options:
            made["grad_c"] = normal(B, I, J).to(self.dtype)
        if "query" in self.options:
            made["query"] = normal(B, J, D) / math.sqrt(max(D, 1))
        made = {name: x.to(device) for name, x in made.items()}
        return made if self.E else {**made, "u_hat": LAYOUTS[self.layout](made["u_hat"])}


@dataclass(frozen=True)
class MapCase:
    """A seeded call on maps: `at` each position, whose batch and inputs are the map's B and T.

    It is `spatial_routing`, or where `at` has an E, `capsule_conv` with this window.
    """

    at: Case
    sides: tuple[int, ...]
    channels_last: bool = False
    kernel: tuple[int, ...] = ()
    stride: Sizes = 1
    padding: Sizes = 0
    dilation: Sizes = 1

    def __str__(self) -> str:
        window = f" window {self.kernel} {self._moves()}" if self.at.E else ""
        return f"{self.at} on {self.sides}{' channels last' * self.channels_last}{window}"

    def _moves(self) -> dict[str, Sizes]:
        return {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}

    def result_sides(self) -> list[int]:
        if not self.at.E:
            return list(self.sides)
        moves = (for_each_side(name, n, len(self.sides), 0) for name, n in self._moves().items())
        windows = zip(map(Side, self.kernel, *moves), self.sides, strict=True)
        return [side.windows(size) for side, size in windows]

    def keywords(self) -> dict[str, Any]:
        keywords = {k: x for k, x in self.at.keywords().items() if k != "return_couplings"}
        return keywords | (self._moves() if self.at.E else {})

    def tensors(self, device: torch.device | str = "cpu") -> Tensors:
        at, count = self.at, len(self.sides)
        B, T, J, D = at.shape
        generator = torch.Generator().manual_seed(at.seed)

        def normal(scale: float, *shape: int) -> Tensor:
            x = torch.randn(shape, generator=generator, dtype=real_dtype(at.dtype))
            return (x * scale).to(device, at.dtype)

        def on_map(scale: float, sides: Sequence[int], *axes: int) -> Tensor:
            x = positions_last(normal(scale, B, *sides, *axes), count)
            return x if self.channels_last else x.contiguous()

        if at.E:
            weight = normal(at.E**-0.5, *self.kernel, T, J, D, at.E)
            made = {"x": on_map(at.scale, self.sides, T, at.E), "weight": weight}
        else:
            made = {"votes": on_map(at.scale, self.sides, T, J, D)}
        bias = {"bias": normal(at.scale, J, D)} if "bias" in at.options else {}
        return made | bias | {"grad_v": on_map(1, self.result_sides(), J, D)}


def public_call(tensors: Tensors) -> Callable[..., Any]:
    """The one that takes these tensors."""
    if "x" in tensors:
        return capsule_linear if tensors["x"].dim() == 3 else capsule_conv
    return dynamic_routing if "u_hat" in tensors else spatial_routing


def run(tensors: Tensors, **keywords: Any) -> Tensors:
    """Route forward and backward. Gives `v`, `c` if asked for, and `grad_<name>` per input."""
    leaves = {n: x.detach().requires_grad_() for n, x in tensors.items() if n in _DIFFERENTIABLE}
    mask = {"mask": tensors["mask"]} if "mask" in tensors else {}
    routed = public_call(tensors)(**keywords | leaves | mask)
    results = dict(zip("vc", routed, strict=True)) if isinstance(routed, tuple) else {"v": routed}
    used = [name for name in results if f"grad_{name}" in tensors]
    grads = torch.autograd.grad(
        [results[name] for name in used],
        list(leaves.values()),
        [tensors[f"grad_{name}"] for name in used],
        materialize_grads=True,
    )
    results.update(zip((f"grad_{name}" for name in leaves), grads, strict=True))
    return {name: y.detach() for name, y in results.items()}


def _row_lengths(x: Tensor) -> Tensor:
    """The L2 norm along the last axis: of each capsule, or of each input's couplings."""
    return torch.linalg.vector_norm(torch.atleast_1d(x), dim=-1).flatten()


def _largest(x: Tensor) -> float:
    return float(x.max()) if x.numel() else 0.0


class Expected:
    """The float64 reference's results for one call, and how far from them a result may lie.

    Routing can be ill-conditioned, so the allowance follows the noise: the most that the float32
    reference loses on these inputs and on two copies of them jittered in the last bit. There is an
    allowance for the whole tensor, and one for each row, so that a few wrong rows cannot hide.
    """

    def __init__(self, tensors: Tensors, **keywords: Any) -> None:
        def cast(dtype: torch.dtype) -> Tensors:
            return {n: x if n == "mask" else x.detach().to(dtype) for n, x in tensors.items()}

        generator = torch.Generator().manual_seed(0)

        def jitter(x: Tensor) -> Tensor:
            wobble = torch.randn(x.shape, generator=generator).to(x.device)
            return x * (1 + 2**-23 * wobble)

        self.exact = run(cast(torch.float64), backend="reference", **keywords)
        self.noise = dict.fromkeys(self.exact, 0.0)
        self.row_noise = dict.fromkeys(self.exact, 0.0)
        single = cast(torch.float32)
        for jittered in ((), _DIFFERENTIABLE, _DIFFERENTIABLE):
            inputs = {n: jitter(x) if n in jittered else x for n, x in single.items()}
            with full_precision():
                results = run(inputs, backend="reference", **keywords)
            for name, y in results.items():
                lost = self._row_errors(name, y)
                self.noise[name] = max(self.noise[name], float(lost.norm()))
                self.row_noise[name] = max(self.row_noise[name], _largest(lost))

    def _row_errors(self, name: str, y: Tensor) -> Tensor:
        return _row_lengths(y.to(self.exact[name]) - self.exact[name])

    def _share(self, name: str, y: Tensor, each_row: bool) -> float:
        exact = self.exact[name]
        if y.shape != exact.shape:
            return math.inf
        errors, lengths = self._row_errors(name, y), _row_lengths(exact)
        rounding = torch.finfo(y.dtype).eps if y.dtype.itemsize == 2 else 0
        tiny = 6e-8 if y.dtype == torch.float16 else torch.finfo(torch.float32).tiny
        whole = 30 * self.noise[name] + (1e-5 + rounding) * float(lengths.norm())
        whole += tiny * math.sqrt(max(exact.numel(), 1))
        rows = 30 * self.row_noise[name] + 1e-5 * _largest(lengths) + rounding * lengths
        rows += tiny * math.sqrt(max((1, *exact.shape[-1:])))
        share = max(float(errors.norm()) / whole, _largest(errors / rows) if each_row else 0)
        return share * 1e6 if y.dtype == torch.float64 else share

    def shares(self, results: Tensors, each_row: bool = True) -> dict[str, float]:
        """Each result's error as a share of its allowance: at most 1 passes, and NaN gives inf."""
        shares = {name: self._share(name, y, each_row) for name, y in results.items()}
        return {name: math.inf if math.isnan(share) else share for name, share in shares.items()}


@functools.lru_cache(maxsize=1)
def _expected(case: Case | MapCase) -> Expected:
    return Expected(case.tensors(), **case.keywords())


def errors(
    case: Case | MapCase, device: torch.device | str = "cpu", backend: BackendName = "native"
) -> dict[str, float]:
    """Run `case` forward and backward; give each tensor's error as a share of its allowance."""
    with full_precision():
        results = run(case.tensors(device), backend=backend, **case.keywords())
    return _expected(case).shares(results)


_ALL_BUT_INPUTS = ("bias", "logits", "mask", "leaky", "couplings")
# Rows of J·D narrower than a warp, wider than a warp and wider than a block; D over 512; odd D.
_SHAPES = ((3, 150, 10, 16), (2, 37, 100, 16), (2, 19, 700, 8), (2, 21, 3, 520), (5, 67, 5, 7))
_VARIANTS: tuple[dict[str, Any], ...] = (
    {},
    {"scale": 1e-3, "r": 1, "layout": "offset"},
    {"options": _ALL_BUT_INPUTS, "layout": "BJID"},
    {"options": ("inputs", *_ALL_BUT_INPUTS), "layout": "sliced", "r": 4},
    {"options": ("logits", "mask", "detach"), "layout": "shared", "dtype": torch.bfloat16},
    {"options": ("logits", "mask"), "layout": "unexpanded"},
    {"options": ("inputs", "detach"), "layout": "JBID", "dtype": torch.float16},
    {"options": _ALL_BUT_INPUTS, "dtype": torch.float64, "r": 2},
    {"options": ("unit", "replace", "scaled", "logits"), "dtype": torch.bfloat16},
    {"options": ("cosine", "query", "bias", "mask"), "layout": "BJID"},
    {"options": ("query", "unsquashed", "scaled"), "r": 1},
    {"options": OPTIONS, "layout": "unexpanded"},
)
CASES = (
    *(Case(shape, **variant) for shape in _SHAPES for variant in _VARIANTS),
    Case((150, 5, 3, 8), options=_ALL_BUT_INPUTS),
    Case((37, 9, 4, 6), options=OPTIONS, layout="IJDB", dtype=torch.bfloat16),
    Case((37, 150, 10, 16), E=8),
    Case((19, 67, 5, 7), E=11, options=_ALL_BUT_INPUTS),
    Case((5, 37, 4, 32), E=20, options=BASE_OPTIONS, layout="shared", dtype=torch.float64),
    Case((19, 67, 5, 7), E=11, options=(*RULES, "logits", "mask")),
    Case((5, 37, 4, 8), E=20, options=_ALL_BUT_INPUTS, layout="shared"),
    Case((3, 150, 3, 16), E=8, options=("unit", "scaled", "query", "mask"), layout="shared"),
    Case((3, 37, 4, 8), E=3, options=("mask",), layout="shared"),
)
MAP_CASES = (
    MapCase(Case((2, 4, 3, 8)), (7, 9)),
    MapCase(Case((2, 3, 5, 6), options=("bias", "cosine"), dtype=torch.bfloat16), (3, 4, 5), True),
    MapCase(Case((2, 3, 4, 8), E=4), (7, 6), kernel=(3, 3), stride=2, padding=1),
    MapCase(Case((3, 2, 3, 5), E=7, options=("bias", "inputs")), (19,), True, (3,), dilation=2),
)


class SquashCase(NamedTuple):
    """A seeded call of `squash`, whose vectors have lengths from 1e-30 to 1e30, and 0."""

    shape: tuple[int, ...]
    dim: int
    dtype: torch.dtype = torch.float32

    def errors(self, device: torch.device | str = "cpu") -> dict[str, float]:
        """The worst vector's error, as a share of a few roundings of its own length."""
        generator = torch.Generator().manual_seed(0)
        s, upstream = torch.randn(2, *self.shape, generator=generator, dtype=torch.float64)
        largest = 3 if self.dtype == torch.float16 else 30
        powers = torch.randint(
            -largest, largest + 2, s.narrow(self.dim, 0, 1).shape, generator=generator
        )
        s = torch.where(powers > largest, 0, s * 10.0**powers)
        s, upstream = s.to(self.dtype), upstream.to(self.dtype)

        def both_ways(backend: BackendName, like: Tensor) -> tuple[Tensor, Tensor]:
            v = squash_on(backend, leaf := s.to(like).detach().requires_grad_(), self.dim)
            return v.detach(), torch.autograd.grad(v, leaf, upstream.to(like))[0]

        ours, exact = both_ways("native", s.to(device)), both_ways("reference", s.double())
        limits, shares = torch.finfo(self.dtype), {}
        rounding = limits.eps if self.dtype.itemsize == 2 else 30 * limits.eps
        for name, y, wanted in zip(("v", "grad_s"), ours, exact, strict=True):
            error, length = (x.norm(dim=self.dim) for x in (y.to(wanted) - wanted, wanted))
            allowed = rounding * length + limits.tiny * math.sqrt(self.shape[self.dim])
            shares[name] = float((error / allowed).nan_to_num(math.inf).max())
        return shares


SQUASH_CASES = (
    SquashCase((5, 67, 8), -1),
    SquashCase((3, 4, 5, 37), 1, torch.bfloat16),
    SquashCase((9, 131), 1, torch.float16),
    SquashCase((21, 3, 2), 0, torch.float64),
)


class Outcome(NamedTuple):
    """One case on one kernel path: its worst tensor, and that tensor's share of its allowance."""

    path: str
    case: Case | MapCase | SquashCase
    tensor: str
    share: float

    @classmethod
    def of(
        cls, path: str, case: Case | MapCase | SquashCase, shares: dict[str, float]
    ) -> "Outcome":
        worst = max(shares, key=shares.__getitem__)
        return cls(path, case, worst, shares[worst])

    @property
    def passed(self) -> bool:
        return self.share <= 1


def check(device: torch.device | str = "cpu") -> Iterator[Outcome]:
    """Run the cases on each kernel path that can take them. Raises RuntimeError with no kernel."""
    device = torch.empty(0, device=device).device
    backend = backend_of(device)
    if reason := backend.why_missing(device):
        raise RuntimeError(f"no kernel to check on {device}: {reason}")
    for case in CASES:
        for path, forced in backend.paths().items():
            try:
                with forced(), methods.forced():
                    shares = errors(case, device)
            except RuntimeError as error:
                if "not eligible" in str(error):
                    continue
                raise
            yield Outcome.of(path, case, shares)
        plain_layer = case.E and set(case.options).isdisjoint(RULES)
        if plain_layer and backend.is_gpu and fits_gpu_kernel(case.dtype, *case.shape[2:], case.E):
            with methods.forced("kernel"):
                shares = errors(case, device)
            yield Outcome.of("layer kernel", case, shares)
    for map_case in MAP_CASES:
        yield Outcome.of("maps", map_case, errors(map_case, device))
    for squash_case in SQUASH_CASES:
        yield Outcome.of("squash", squash_case, squash_case.errors(device))
