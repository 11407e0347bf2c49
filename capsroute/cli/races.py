"""Letting a GPU's methods race, and saying which won."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from rich.console import Console

from ..bench.report import duration
from ..ops import methods
from ..ops.backend import backend_of


@contextlib.contextmanager
def allowed(device: torch.device) -> Iterator[None]:
    """Turn `cudnn.benchmark` on for a GPU."""
    before = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = before or backend_of(device).is_gpu
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def show(console: Console) -> dict[str, Any]:
    """Print the first race of each weight: a model's later ones are for its other batch sizes."""
    firsts = {(heat.choice, heat.arguments[-1][0]): heat for heat in reversed(methods.RESULTS)}
    findings = {}
    for heat in sorted(firsts.values(), key=list(methods.RESULTS).index):
        result = methods.RESULTS[heat]
        times = ", ".join(f"{name} {duration(taken)}" for name, taken in result.seconds.items())
        console.print(f"For {methods.title(heat)}, {result.winner} won: {times}", soft_wrap=True)
        findings[methods.title(heat)] = result._asdict()
    return findings
