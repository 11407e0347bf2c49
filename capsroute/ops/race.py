"""A race between methods of one computation, on made-up tensors like those of a call."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .autograd import Tensors

Call = Callable[[], Tensors]

# A challenger must take less than this share of the established method's time, so noise cannot win.
_MARGIN = 0.95
# Relative L2 distances: several times what TF32, or a half type, makes two right methods differ by.
_TOLERANCE, _HALF_TOLERANCE = 3e-3, 5e-2


class Result(NamedTuple):
    winner: str
    seconds: dict[str, float]  # of each method that finished
    dropped: dict[str, str]  # why each other one did not


def difference(results: Any, expected: Any) -> float:
    """The largest relative L2 distance between two calls' results."""
    if isinstance(results, Tensor):
        results, expected = [results], [expected]
    pairs = ((x.float(), y.float()) for x, y in zip(results, expected, strict=True))
    return float(torch.stack([(x - y).norm() / y.norm().clamp_min(1e-30) for x, y in pairs]).max())


def describe(x: Tensor, learning: bool) -> tuple[Any, ...]:
    """All that `made_up` needs, as constants."""
    return tuple(x.shape), tuple(x.stride()), x.dtype, learning and x.requires_grad


def made_up(description: tuple[Any, ...], generator: torch.Generator) -> Tensor:
    """Seeded values, since a call's own may be zeros or NaN, and so hide a wrong result."""
    shape, strides, dtype, requires_grad = description
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    numbers = torch.randn(span, generator=generator, device=generator.device)
    values = numbers > -1 if dtype == torch.bool else numbers.div_(4).to(dtype)
    return values.as_strided(shape, strides).detach().requires_grad_(requires_grad)


def both_passes(forward: Call, arguments: Sequence[Any], generator: torch.Generator) -> Call:
    """`forward`, then backward to any argument that needs it, with the same upstream each time."""
    leaves = [x for x in arguments if isinstance(x, Tensor) and x.requires_grad]
    upstream: list[Tensor] = []

    def call() -> Tensors:
        results = [y for y in forward() if y.numel()]
        if not leaves:
            return results
        if not upstream:
            generator.manual_seed(1)
            for y in results:
                values = torch.randn(y.shape, generator=generator, device=y.device).div_(4)
                upstream.append(torch.empty_like(y).copy_(values))
        grads = torch.autograd.grad(results, leaves, upstream, materialize_grads=True)
        return [*(y.detach() for y in results), *grads]

    return call


def run(calls: dict[str, Call], seconds: Callable[[Call], float]) -> Result:
    """The first call is the established method, which the others must agree with."""
    established, *challengers = calls
    expected, dropped = calls[established](), {}
    times = {established: seconds(calls[established])}
    half = any(y.element_size() == 2 for y in expected)
    for name in challengers:
        try:
            distance = difference(calls[name](), expected)
            if distance <= (_HALF_TOLERANCE if half else _TOLERANCE):
                times[name] = seconds(calls[name])
            else:
                dropped[name] = f"its results differ from those of {established} by {distance:.2g}"
        except Exception as error:
            dropped[name] = f"it raised {type(error).__name__}: {error}"
    fastest = min(times, key=times.__getitem__)
    winner = fastest if times[fastest] < _MARGIN * times[established] else established
    return Result(winner, times, dropped)
