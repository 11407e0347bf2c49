"""From labels as they are stored to indices of classes."""

import math
from collections.abc import Sequence

import numpy as np

from ..errors import UserError
from .parts import Label, Part


def classes_of(part: Part) -> list[Label]:
    used, counts = np.unique(part.labels, return_counts=True)
    if len(used) < 2:
        raise UserError(f"{part.label_source} has only one class")
    if used.dtype.kind == "U":
        # Numbered names keep their order: 2 comes before 10.
        return sorted(used.tolist(), key=lambda n: (int(n) if n.isdecimal() else math.inf, n))
    if used[0] < 0:
        raise UserError(f"{part.label_source} has the label {used[0]}, but labels start at 0")
    # A few digits may lack one, and EMNIST's letters start at 1.
    if used[-1] <= 9 or np.count_nonzero(used) == used[-1]:
        return list(range(used[-1] + 1))
    if counts[-1] == 1 and used[-1] > used[-2] + 1:
        raise UserError(
            f"{part.label_source} has the label {used[-1]} just once, which is out of range for its"
            f" {len(used) - 1} other classes"
        )
    return used.tolist()


def indices(part: Part, classes: Sequence[Label], owner: object) -> np.ndarray:
    """Labels are matched by name. Numbers are indices only where no class is named by a number."""
    used, places = np.unique(part.labels, return_inverse=True)
    names = [str(label) for label in classes]
    if used.dtype.kind != "U" and not any(map(str.isdecimal, names)):
        names = [str(index) for index in range(len(names))]
    table = {name: index for index, name in enumerate(names)}
    for label in used.tolist():
        if str(label) not in table:
            raise UserError(
                f"{part.label_source} has the class {label!r}, which is not one of {owner}"
            )
    return np.array([table[str(label)] for label in used.tolist()], np.int64)[places]


def held_for_testing(labels: np.ndarray) -> np.ndarray:
    """Marks a fifth of each class that has several images: the same ones for every seed."""
    # The older generator, whose numbers NumPy never changes.
    shuffled = np.random.RandomState(0).permutation(len(labels))
    by_class = shuffled[labels[shuffled].argsort(kind="stable")]
    _, starts, counts = np.unique(labels[by_class], return_index=True, return_counts=True)
    shares = np.where(counts > 1, np.maximum((counts + 2) // 5, 1), 0)
    held = np.empty(len(labels), bool)
    held[by_class] = np.arange(len(labels)) < np.repeat(starts + shares, counts)
    return held
