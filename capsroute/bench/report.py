"""Measurements reduced to the best contender of each kind, in words and units."""

from .timing import Figures

PASS_TITLES = {"forward": "Forward", "backward": "Forward with backward"}
KIND_TITLES = {
    "ours": "capsroute",
    "ours/graph": "capsroute, CUDA graph",
    "tutorial": "Tutorial loop",
    "eager": "Best eager",
    "compile": "torch.compile",
    "compile/graph": "torch.compile, CUDA graph",
    "read": "One read of the votes",
}


def kind(contender: str) -> str:
    """A contender's name without its formulation."""
    return contender.partition("/")[0] + ("/graph" if contender.endswith("/graph") else "")


def waited(figures: Figures) -> float:
    """The seconds that a user waits for a call. On a GPU, "median" leaves out the host's share."""
    return figures.get("wall", figures["median"])


def best_of_each_kind(figures: dict[str, Figures]) -> dict[str, Figures]:
    slowest_first = sorted(figures, key=lambda name: -waited(figures[name]))
    best = {kind(name): figures[name] for name in slowest_first}
    return {name: best[name] for name in KIND_TITLES if name in best}


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= 0.9995 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def memory(size: float) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e5 else f"{size / 1e3:.1f} kB"
