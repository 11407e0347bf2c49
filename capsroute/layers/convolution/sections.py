"""The spectral method on maps of any size.

A transform takes at most LONGEST_PERIOD strides along a side. Larger maps are cut into overlapping
sections of one size, which join the batch.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from .fourier import LONGEST_PERIOD


class _Span(NamedTuple):
    """A section along one side."""

    inputs: slice
    outputs: slice
    repeated: int  # how many of its first outputs the section before has too


def _spans(side: int, k: int, stride: int) -> list[_Span]:
    outputs = (side - k) // stride + 1
    most = (LONGEST_PERIOD * stride - k) // stride + 1
    size = math.ceil(outputs / math.ceil(outputs / most))
    spans = []
    for due in range(0, outputs, size):
        # The last one starts early, so that it ends with the map.
        first = min(due, outputs - size)
        inputs = slice(first * stride, (first + size - 1) * stride + k)
        spans.append(_Span(inputs, slice(first, first + size), due - first))
    return spans


def _new_batch(parts: list[Tensor]) -> Tensor:
    """Room for all the parts, one after another in the batch, with channels last."""
    B, C, H, W = parts[0].shape
    return parts[0].new_empty(len(parts) * B, H, W, C).permute(0, 3, 1, 2)


def _gathered(parts: list[Tensor]) -> Tensor:
    batch = _new_batch(parts)
    for place, part in zip(batch.chunk(len(parts)), parts, strict=True):
        place.copy_(part)
    return batch


class Sections:
    """Moves maps into a batch of their sections and back. Small maps are that batch already."""

    def __init__(self, x: Tensor, weight: Tensor, stride: int) -> None:
        self.spans = list(
            itertools.product(*(_spans(side, weight.shape[2], stride) for side in x.shape[2:]))
        )
        self.whole = max(x.shape[2:]) <= LONGEST_PERIOD * stride
        # Of the batch of inputs, and of the part of each that its windows reach.
        self.count = len(x) * len(self.spans)
        self.reach = self.spans[0][0].inputs.stop, self.spans[0][1].inputs.stop

    def _inputs(self, x: Tensor) -> list[Tensor]:
        return [x[..., rows.inputs, columns.inputs] for rows, columns in self.spans]

    def _outputs(self, y: Tensor) -> list[Tensor]:
        return [y[..., rows.outputs, columns.outputs] for rows, columns in self.spans]

    def of_input(self, x: Tensor) -> Tensor:
        return x if self.whole else _gathered(self._inputs(x))

    def of_upstream(self, grad_y: Tensor) -> Tensor:
        """An output that two sections have counts in the first alone."""
        if self.whole:
            return grad_y
        batch = _gathered(self._outputs(grad_y))
        for part, (rows, columns) in zip(batch.split(len(grad_y)), self.spans, strict=True):
            part[..., : rows.repeated, :] = part[..., : columns.repeated] = 0
        return batch

    @contextlib.contextmanager
    def writing_result(self, y: Tensor) -> Iterator[Tensor]:
        """A batch to write, which then goes to `y`."""
        if self.whole:
            yield y
            return
        yield (batch := _new_batch(places := self._outputs(y)))
        for place, part in zip(places, batch.split(len(y)), strict=True):
            place.copy_(part)

    @contextlib.contextmanager
    def writing_gradient(self, grad_x: Tensor) -> Iterator[Tensor]:
        """A batch to write, which is then added up in `grad_x`. An empty one stays as it is."""
        if self.whole or grad_x.numel() == 0:
            yield grad_x
            return
        yield (batch := _new_batch(places := self._inputs(grad_x)))
        grad_x.zero_()
        for place, part in zip(places, batch.split(len(grad_x)), strict=True):
            place += part
