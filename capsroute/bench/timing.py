"""Clocks for the CPU and for CUDA, contenders taking turns on them, and peak memory."""

import ctypes
import functools
import gc
import itertools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from ..ops.clocks import GpuClock, synchronize

Call = Callable[[], Any]
Figures = dict[str, float]

SHORTEST_TURN = 0.01


def keep_pages() -> bool:
    """Have malloc keep freed memory for the rest of the process; false where it is not glibc's.

    Otherwise each large temporary is mapped afresh, and page faults dominate plain PyTorch's time.
    """
    trim_threshold, mmap_max = -1, -4
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    return bool(mallopt and mallopt(mmap_max, 0) and mallopt(trim_threshold, -1))


def wall_seconds(call: Call, device: torch.device) -> float:
    """Seconds a call by the wall clock; a short call is repeated back to back."""
    synchronize(device)
    calls, start = 0, time.perf_counter()
    while not calls or time.perf_counter() - start < SHORTEST_TURN:
        call()
        calls += 1
    synchronize(device)
    return (time.perf_counter() - start) / calls


def _cold_gpu_clock(device: torch.device) -> GpuClock:
    cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    four_caches = torch.rand(cache_bytes, dtype=torch.float32, device=device)
    # Evicting L2 by a read leaves no dirty line for the call to write back.
    return GpuClock(before=four_caches.sum)


def take_turns(calls: dict[str, Call], device: torch.device, rounds: int) -> dict[str, Figures]:
    """Each warm call's median and quartiles in seconds, over `rounds` turns each (at least 2).

    On a GPU those are the device's own time, and "wall" is the median by the wall clock.
    """

    def sample(clock: Callable[[Call], float]) -> dict[str, list[float]]:
        turns = [{name: clock(call) for name, call in calls.items()} for _ in range(rounds)]
        return {name: [turn[name] for turn in turns] for name in calls}

    wall = sample(functools.partial(wall_seconds, device=device))
    figures = {}
    for name, seconds in (
        sample(_cold_gpu_clock(device)) if device.type == "cuda" else wall
    ).items():
        low, median, high = statistics.quantiles(seconds, method="inclusive")
        figures[name] = {"median": median, "low": low, "high": high, "rounds": rounds}
        if device.type == "cuda":
            figures[name]["wall"] = statistics.median(wall[name])
    return figures


@functools.cache
def _capture_stream(device_index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device_index)


def captured(call: Call) -> Call:
    """A replay of `call` as one CUDA graph, on the very tensors that it uses: nothing is copied."""
    stream = _capture_stream(torch.cuda.current_device())
    torch.cuda.synchronize()
    # Compilation, tuning and a library's workspace for this stream must all precede the capture.
    with torch.cuda.stream(stream):
        call()
        call()
    torch.cuda.synchronize()
    gc.collect()  # Collecting an older graph during the capture would end it.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        results = call()

    def replay(inputs_kept_alive: Call = call) -> Any:
        graph.replay()
        return results

    return replay


def peak_bytes(call: Call, device: torch.device) -> int:
    """The most tensor memory that a warm call holds at once, its results included."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler logs each start and stop.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    recorded: Any = profile.kineto_results
    changes = [(e.start_ns(), e.nbytes()) for e in recorded.events() if e.name() == "[memory]"]
    return max(itertools.accumulate((size for _, size in sorted(changes)), initial=0))
