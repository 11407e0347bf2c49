"""The time and the resident memory of one call of a very large layer, on the CPU."""

import math
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

import psutil
import torch

from capsroute import capsule_linear
from capsroute.bench import timing

SHAPE, E = (128, 3872, 196, 16), 8


def _call() -> dict[str, float]:
    B, I, J, D = SHAPE
    x = torch.randn(B, I, E).mul_(0.3).requires_grad_()
    weight = torch.randn(I, J, D, E).mul_(0.01).requires_grad_()
    before = psutil.Process().memory_info().rss
    seconds = timing.wall_seconds(lambda: capsule_linear(x, weight).sum().backward(), x.device)
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "seconds": seconds,
        "votes_bytes": 4 * math.prod(SHAPE),
        "extra_bytes": peak - before - x.nbytes - weight.nbytes,
    }


def measure() -> dict[str, float]:
    # Forked from a fresh server, so that the peak of its resident memory is its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_call).result()
