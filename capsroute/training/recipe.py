"""What decides a run's weights, and the values that each part of it may have."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..data.augmentation import Fill
from ..models import MODELS

USUAL_EPOCHS, FEWEST_STEPS = 5, 500


class Limit(NamedTuple):
    kind: type
    wanted: str
    accepts: Callable[[Any], bool]


COUNT = Limit(int, "a whole number of at least 1", lambda x: 1 <= x < 2**63)
_WHOLE = Limit(int, "a whole number from 0 to 2^63 - 1", lambda x: 0 <= x < 2**63)
LIMITS = {
    "data": Limit(str, "a name or a path", bool),
    "model": Limit(str, f"one of {', '.join(MODELS)}", MODELS.__contains__),
    "epochs": COUNT,
    "batch_size": COUNT,
    "lr": Limit(float, "a positive number", lambda x: 0 < x < math.inf),
    "routing_iterations": Limit(int, "a whole number from 1 to 1000", lambda x: 1 <= x <= 1000),
    "dropout": Limit(float, "at least 0 and below 1", lambda x: 0 <= x < 1),
    "validation": _WHOLE,
    "seed": _WHOLE,
}


@dataclass(frozen=True)
class Recipe:
    """The fields, but for `fill`, are the options of `capsroute train`."""

    data: str = "mnist"
    model: str = "capsnet"
    epochs: int = USUAL_EPOCHS
    batch_size: int = 128
    lr: float = 0.003
    routing_iterations: int = 3
    dropout: float = 0.0
    validation: int = 0
    seed: int = 0
    amp: bool = False
    compile: bool = False
    image_size: list[int] | None = None  # height and width, where they were given
    init: str | None = None
    fill: Fill = "edge"

    def __post_init__(self) -> None:
        for name, (kind, wanted, accepts) in LIMITS.items():
            value = getattr(self, name)
            if not isinstance(value, (int, float) if kind is float else kind) or not accepts(value):
                raise ValueError(f"{name} must be {wanted}, got {value!r}")


def enough_epochs(images: int, batch_size: int) -> int:
    """The default: a small data set needs more passes to get enough steps."""
    return max(USUAL_EPOCHS, math.ceil(FEWEST_STEPS / math.ceil(images / batch_size)))
