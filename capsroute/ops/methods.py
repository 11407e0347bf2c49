"""The choice among a GPU's methods for one computation. docs/cuda.md has the rules."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import clocks, race
from .autograd import Tensors
from .backend import backend_of
from .precision import float32_precisions
from .tracing import constant_under_compile, has_fixed_sizes


class Heat(NamedTuple):
    """All that a race depends on. A tensor is a tuple from `race.describe`."""

    choice: str
    challengers: tuple[str, ...]
    device: torch.device
    arguments: tuple[Any, ...]  # the options, then x and the weight
    precisions: tuple[str, str]
    in_a_graph: bool


# Every race so far, in order.
RESULTS: dict[Heat, race.Result] = {}
_CHOICES: dict[str, "Choice"] = {}
_forced: list[tuple[str, ...]] = []
_graphs: list[None] = []
_racing = threading.Lock()


class Choice:
    """Methods `f(options, x, weight)` with the same results. The first is the established one."""

    def __init__(self, name: str, record: Any, methods: dict[str, Callable[..., Tensors]]) -> None:
        self.name, self.record, self.methods = name, record, methods
        self.established = next(iter(methods))
        _CHOICES[name] = self

    def pick(
        self, challengers: tuple[str, ...], options: tuple[Any, ...], x: Tensor, weight: Tensor
    ) -> str:
        """The method for a call that `challengers` can take as well, where `are_open`."""
        if not challengers or not has_fixed_sizes(*options, x, weight):
            return self.established
        learning = torch.is_grad_enabled()
        arguments = tuple(
            race.describe(given, learning) if isinstance(given, Tensor) else given
            for given in (*options, x, weight)
        )
        return _winner(self.name, challengers, x.device, arguments)


@contextlib.contextmanager
def forced(*names: str) -> Iterator[None]:
    """In the whole process, take these methods where they can run, and else the established."""
    _forced.append(names)
    try:
        yield
    finally:
        _forced.pop()


@contextlib.contextmanager
def for_a_graph() -> Iterator[None]:
    """Race by the GPU's time alone, since a graph's replay has no other. For the whole process."""
    _graphs.append(None)
    try:
        yield
    finally:
        _graphs.pop()


@constant_under_compile
def are_open(device: torch.device) -> bool:
    """Whether a call on `device` may take another method than the established one."""
    cudnn = torch.backends.cudnn
    repeatable = torch.are_deterministic_algorithms_enabled() or cudnn.deterministic
    return backend_of(device).is_gpu and bool(_forced or (cudnn.benchmark and not repeatable))


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@constant_under_compile
def _winner(
    name: str, challengers: tuple[str, ...], device: torch.device, arguments: tuple[Any, ...]
) -> str:
    established = _CHOICES[name].established
    if _forced:
        return next((method for method in challengers if method in _forced[-1]), established)
    heat = Heat(name, challengers, device, arguments, float32_precisions(), bool(_graphs))
    if heat not in RESULTS:
        if _is_capturing(device):
            return established
        with _racing:
            if heat not in RESULTS:
                # A new thread has none of the caller's modes: autocast, no_grad, hooks or tracers.
                with ThreadPoolExecutor(1) as thread:
                    RESULTS[heat] = thread.submit(_run, heat).result()
                for method, reason in RESULTS[heat].dropped.items():
                    message = f"capsroute will not use {method} for {title(heat)}: {reason}"
                    warnings.warn(message, stacklevel=2)
    return RESULTS[heat].winner


def _run(heat: Heat) -> race.Result:
    choice, generator = _CHOICES[heat.choice], torch.Generator(heat.device).manual_seed(0)
    if heat.device.type == "cuda":
        torch.cuda.set_device(heat.device)
    clocks.synchronize(heat.device)
    try:
        given = [race.made_up(x, generator) if type(x) is tuple else x for x in heat.arguments]
        options, factors = choice.record(*given[:-2]), given[-2:]
        calls = {
            name: race.both_passes(
                functools.partial(choice.methods[name], options, *factors), given, generator
            )
            for name in (choice.established, *heat.challengers)
        }
        # Autograd's own thread may be the caller, under checkpointing, and is waiting for this one.
        with torch.autograd.set_multithreading_enabled(False):
            return race.run(
                calls, lambda call: clocks.best_seconds(call, heat.device, heat.in_a_graph)
            )
    except torch.OutOfMemoryError:
        reasons = dict.fromkeys(heat.challengers, "there was no memory to time it")
        return race.Result(choice.established, {}, reasons)


def title(heat: Heat) -> str:
    shape, _, dtype, _ = heat.arguments[-2]
    learning = any(type(x) is tuple and x[-1] for x in heat.arguments)
    kind = str(dtype).removeprefix("torch.")
    return f"{heat.choice} of {kind} {list(shape)}" + ("" if learning else " without gradients")
