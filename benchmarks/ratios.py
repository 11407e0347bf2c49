"""Who is compared with whom, always by the time that a user waits."""

from capsroute.bench.report import waited
from capsroute.bench.timing import Figures

Race = dict[str, Figures]


def side(contender: str) -> str:
    """ "plain" for all plain PyTorch, and otherwise the contender's own name."""
    return contender if contender.startswith(("ours", "read")) else "plain"


def finalists(race: Race, graphs: bool = True) -> tuple[Figures, Figures]:
    """Our call and the fastest plain PyTorch. Either both may use a CUDA graph, or neither."""
    allowed = {name: f for name, f in race.items() if graphs or not name.endswith("/graph")}
    ours = (f for name, f in allowed.items() if name.removesuffix("/graph") == "ours")
    plain = (f for name, f in allowed.items() if side(name) == "plain")
    return min(ours, key=waited), min(plain, key=waited)


def speedup(race: Race, graphs: bool = True) -> float:
    ours, plain = finalists(race, graphs)
    return waited(plain) / waited(ours)
