"""The time of a call: as the caller waits for it, and as a GPU spends it."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

Call = Callable[[], Any]

# A call gets this many turns, each of about this many seconds or of one call.
_TURNS, _TURN = 3, 0.005
# In GPU cycles. A call that waits for the GPU is never hidden, so the head start has a limit.
_HEAD_START, _LONGEST_HEAD_START = 2**19, 2**26


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class GpuClock:
    """Seconds that the current GPU spends on a call, with no wait for the host."""

    def __init__(self, before: Call = lambda: None) -> None:
        self.before = before
        self.head_starts: dict[Call, int] = defaultdict(lambda: _HEAD_START)

    def __call__(self, call: Call) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        while True:
            # The GPU spins while the host queues all that follows.
            torch.cuda._sleep(self.head_starts[call])
            self.before()
            start.record()
            call()
            end.record()
            host_was_late = start.query()
            end.synchronize()
            if not host_was_late or self.head_starts[call] >= _LONGEST_HEAD_START:
                return start.elapsed_time(end) / 1000
            self.head_starts[call] *= 2


def best_seconds(call: Call, device: torch.device, in_a_graph: bool = False) -> float:
    """A warm call's best turn: by the wall clock, or for a graph without the host's share."""
    if in_a_graph and device.type == "cuda":
        clock = GpuClock()
        return min(clock(call) for _ in range(_TURNS))

    def turn(calls: int) -> float:
        synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            call()
        synchronize(device)
        return (time.perf_counter() - start) / calls

    calls = math.ceil(_TURN / turn(1))
    return min(turn(calls) for _ in range(_TURNS))
