"""Draw seeded random shapes for each public call, and list those on which we gain least.

python -m benchmarks.random_shapes --seed 1
"""

import argparse
import math
import random
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from capsroute import dynamic_routing
from capsroute.bench import contenders, timing
from capsroute.bench.contenders import PASSES, Contest
from capsroute.bench.workloads import Workload
from capsroute.ops.backend import CPU
from capsroute.ops.race import difference
from capsroute.ops.votes import form

from . import ratios
from .workloads import LARGEST_DIFFERENCE, Layer, Squash

DEVICE = torch.device("cpu")
# Plain PyTorch holds the votes several times over. These keep each of its calls under a second.
MOST_NUMBERS, MOST_PRODUCTS = 5 * 10**6, 5 * 10**8
# An einsum and `dynamic_routing`, which the layer should not lose to either.
UNFUSED = "ours-unfused"


def _size(draw: random.Random, least: int, most: int) -> int:
    """Evenly spread on a logarithmic scale."""
    return round(least * (most / least) ** draw.random())


def _length(draw: random.Random) -> int:
    """A capsule's size. Half are multiples of 8, as most in use are."""
    size = _size(draw, 4, 768)
    return size if draw.random() < 0.5 else 8 * math.ceil(size / 8)


def _votes(draw: random.Random) -> tuple[int, int, int, int]:
    return _size(draw, 1, 30_000), _size(draw, 2, 2048), _size(draw, 2, 100), _length(draw)


def _routing(draw: random.Random) -> Workload | None:
    shape = _votes(draw)
    return Workload(shape) if math.prod(shape) <= MOST_NUMBERS else None


def _layer(draw: random.Random, shared: bool) -> Workload | None:
    (B, I, J, D), E = _votes(draw), _length(draw)
    numbers = max(B * I * J * D, B * I * E, (1 if shared else I) * J * D * E)
    fits = numbers <= MOST_NUMBERS and B * I * J * D * E <= MOST_PRODUCTS
    return Layer((B, I, J, D), E, shared) if fits else None


def _squash(draw: random.Random) -> Workload | None:
    B, I, _, D = _votes(draw)
    positions = draw.choice([1, _size(draw, 2, 1024)])
    shape = B, I, D, positions
    return Squash(shape, dim=2) if math.prod(shape) <= MOST_NUMBERS else None


CALLS: dict[str, Callable[[random.Random], Workload | None]] = {
    "routing": _routing,
    "layer": lambda draw: _layer(draw, shared=False),
    "shared-layer": lambda draw: _layer(draw, shared=True),
    "squash": _squash,
}


def workloads(call: str, seed: int, count: int) -> list[Workload]:
    draw, drawn = random.Random(f"{call} {seed}"), []
    while len(drawn) < count:
        if workload := CALLS[call](draw):
            drawn.append(workload)
    return drawn


class Result(NamedTuple):
    """Our speed-ups in each pass. The second are only for a layer."""

    workload: Workload
    over_plain: list[float]
    over_unfused: list[float]

    def worst(self) -> float:
        return min(self.over_plain + self.over_unfused)

    def __str__(self) -> str:
        plain, unfused = (" / ".join(f"{r:.2f}×" for r in found) for found in self[1:])
        return f"  {self.workload}: {plain}" + (f"; {unfused} over unfused" if unfused else "")


def measure(workload: Workload, compiled: bool) -> Result:
    contest, result = Contest(workload, DEVICE), Result(workload, [], [])
    names = [n for n in contenders.names(workload, DEVICE) if compiled or "compile" not in n]
    if isinstance(workload, Layer):
        names.append(UNFUSED)
        others = contest.router
        contest.router = lambda name: _unfused if name == UNFUSED else others(name)
    for which in PASSES:
        calls = {name: contest.call(name, which) for name in names}
        ours, plain = calls["ours"](), calls["tutorial"]()
        if not difference(ours, plain) <= LARGEST_DIFFERENCE:
            print(f"  {workload} disagrees with the tutorial by {difference(ours, plain):.2g}")
        first = {name: timing.wall_seconds(call, DEVICE) for name, call in calls.items()}
        if compiled:
            first = {name: timing.wall_seconds(call, DEVICE) for name, call in calls.items()}
        best = min(seconds for name, seconds in first.items() if ratios.side(name) == "plain")
        finalists = {n: f for n, f in calls.items() if "ours" in n or first[n] <= 2 * best}
        race = timing.take_turns(finalists, DEVICE, rounds=5)
        result.over_plain.append(ratios.speedup(race))
        if UNFUSED in race:
            result.over_unfused.append(race[UNFUSED]["median"] / race["ours"]["median"])
    return result


def _unfused(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return dynamic_routing(form(x, weight))


def report(call: str, arguments: argparse.Namespace) -> Iterator[str]:
    drawn = workloads(call, arguments.seed, arguments.count)
    results = sorted((measure(workload, False) for workload in drawn), key=Result.worst)
    means = (math.prod(r.over_plain[k] for r in results) ** (1 / len(results)) for k in (0, 1))
    yield f"{call}: {' / '.join(f'{mean:.2f}×' for mean in means)} on geometric average. The worst:"
    yield from map(str, results[: arguments.worst])
    if arguments.compile:
        yield "The worst over plain PyTorch, with torch.compile:"
        results.sort(key=lambda result: min(result.over_plain))
        yield from (str(measure(r.workload, True)) for r in results[: arguments.compile])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", nargs="+", choices=CALLS, default=list(CALLS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=40, help="shapes for each call")
    parser.add_argument("--worst", type=int, default=5, help="how many to list")
    parser.add_argument(
        "--compile", type=int, default=0, metavar="N", help="time the N worst against torch.compile"
    )
    parser.add_argument("--instruction-set", choices=CPU.module.instruction_sets())
    arguments = parser.parse_args()
    if arguments.instruction_set:
        CPU.module.set_instruction_set(arguments.instruction_set)
    timing.keep_pages()
    for call in arguments.calls:
        for line in report(call, arguments):
            print(line, flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
