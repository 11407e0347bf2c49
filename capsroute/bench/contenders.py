"""The contenders for a workload, and the measurement of one beside another.

A contender is named by its kind ("ours", "tutorial", "eager" or "compile"), then its formulation
if the kind has several, then "graph" if it is replayed as a CUDA graph: "compile/dense/graph".
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ..ops.race import difference
from . import timing
from .report import kind
from .timing import Call, Figures
from .workloads import Router, Workload

PASSES = ("forward", "backward")
ROUNDS = {"cpu": 9, "cuda": 31}
# A contender that takes this many times as long as the best of its group drops out after the heat.
_HOPELESS = 1.5
# In seconds. A quick race on the CPU gets more rounds, so that one hiccup does not decide it.
_SHORTEST_RACE = 1.5


def names(workload: Workload, device: torch.device) -> list[str]:
    """Every contender."""
    formulations = [name for name in workload.baselines() if name != "tutorial"]
    ours_and_compiled = ["ours", *(f"compile/{name}" for name in formulations)]
    graphs = [f"{name}/graph" for name in ours_and_compiled] if device.type == "cuda" else []
    return [*ours_and_compiled, "tutorial", *(f"eager/{name}" for name in formulations), *graphs]


def compile_apart(function: Any) -> Any:
    """torch.compile for fixed shapes, with a cache of its own.

    Dynamo keeps one cache for each code object, and once that is full it runs the function
    eagerly. A copy of the code never fills its cache, and `fullgraph` would raise if it did.
    """

    def apart(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **keywords)

    apart.__code__ = apart.__code__.replace()
    return torch.compile(apart, fullgraph=True, dynamic=False)


class Contest:
    """One workload's tensors, and each contender's calls on them."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.workload, self.device = workload, device
        self.tensors = workload.tensors(device)
        self.router = functools.cache(self._router)

    def _router(self, name: str) -> Router:
        if name == "ours":
            return self.workload.ours()
        family, _, formulation = name.partition("/")
        router = self.workload.baselines()[formulation or family]
        return compile_apart(router) if family == "compile" else router

    def call(self, name: str, which: str) -> Call:
        """The forward pass, giving its results, or forward with backward, giving the gradients."""
        route = self.router(name.removesuffix("/graph"))
        # Fresh leaves: autograd ties a leaf to a stream, and a graph is captured on another.
        inputs = {n: x.detach() for n, x in self.tensors.items() if not n.startswith("grad_")}
        upstream = [x for n, x in self.tensors.items() if n.startswith("grad_")]
        call: Call = functools.partial(route, **inputs)
        if which == "backward":
            leaves = [x.requires_grad_() for x in inputs.values() if x.is_floating_point()]
            call = lambda: torch.autograd.grad(route(**inputs), leaves, upstream)  # noqa: E731
        return timing.captured(call) if name.endswith("/graph") else call

    def read(self) -> Call:
        """One read of as many bytes as the votes hold: the least that routing could cost."""
        size = math.prod(self.workload.shape) * self.tensors["grad_v"].itemsize
        return torch.rand(max(size // 4, 1), device=self.device).sum


def race(
    calls: dict[str, Call], device: torch.device, group: Callable[[str], str] = kind
) -> dict[str, Figures]:
    """Time warm calls in a short heat, then the ones that could be the best of their group."""
    heat = timing.take_turns(calls, device, rounds=2 if device.type == "cpu" else 5)

    def best(name: str) -> float:
        return min(heat[rival]["low"] for rival in calls if group(rival) == group(name))

    finalists = {n: call for n, call in calls.items() if heat[n]["low"] <= _HOPELESS * best(n)}
    a_round = sum(max(heat[name]["median"], timing.SHORTEST_TURN) for name in finalists)
    rounds = max(ROUNDS[device.type], int(_SHORTEST_RACE / a_round) if device.type == "cpu" else 0)
    figures = timing.take_turns(finalists, device, rounds)
    for name, call in finalists.items():
        if name != "read" and not name.endswith("/graph"):
            figures[name]["peak_bytes"] = timing.peak_bytes(call, device)
    return heat | figures


def measure(
    workload: Workload, device: torch.device, group: Callable[[str], str] = kind
) -> dict[str, Any]:
    """For each pass and contender: time, peak memory, and the difference from the tutorial's."""
    contest = Contest(workload, device)
    result: dict[str, Any] = {"shape": workload.shape}
    for which in PASSES:
        calls = {name: contest.call(name, which) for name in names(workload, device)}
        expected = contest.call("tutorial", which)()
        differences = {name: difference(call(), expected) for name, call in calls.items()}
        del expected
        floor = {"read": contest.read()} if which == "forward" else {}
        result[which] = race(calls | floor, device, group)
        for name, distance in differences.items():
            result[which][name]["difference"] = distance
    return result
