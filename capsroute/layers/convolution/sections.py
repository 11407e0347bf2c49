"""The spectral method on maps of any size.

A transform takes at most LONGEST_SIDE strides along a side. Larger maps are cut into overlapping
sections of one size, which join the batch.
"""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from . import kernels, spectral


class _Span(NamedTuple):
    """A section along one side."""

    inputs: slice
    outputs: slice
    repeated: int  # how many of its first outputs the section before has too


def _spans(side: int, k: int, stride: int) -> list[_Span]:
    outputs = (side - k) // stride + 1
    most = (kernels.LONGEST_SIDE * stride - k) // stride + 1
    size = math.ceil(outputs / math.ceil(outputs / most))
    spans = []
    for due in range(0, outputs, size):
        # The last one starts early, so that it ends with the map.
        first = min(due, outputs - size)
        inputs = slice(first * stride, (first + size - 1) * stride + k)
        spans.append(_Span(inputs, slice(first, first + size), due - first))
    return spans


def _sections(x: Tensor, weight: Tensor, stride: int) -> list[tuple[_Span, ...]]:
    return list(itertools.product(*(_spans(side, weight.shape[2], stride) for side in x.shape[2:])))


def _new_batch(count: int, like: Tensor) -> Tensor:
    """[count, *like.shape], with channels last."""
    B, C, H, W = like.shape
    return like.new_empty(count, B, H, W, C).permute(0, 1, 4, 2, 3)


def _gathered(parts: list[Tensor]) -> Tensor:
    batch = _new_batch(len(parts), parts[0])
    for place, part in zip(batch, parts, strict=True):
        place.copy_(part)
    return batch


def cost(x: Tensor, weight: Tensor, stride: int) -> int:
    """The forward pass's time, in multiply-adds."""
    sections = _sections(x, weight, stride)
    h, w = (span.inputs.stop for span in sections[0])
    return spectral.cost(len(x) * len(sections), x.shape[1], len(weight), (h, w), stride)


def forward(x: Tensor, weight: Tensor, stride: int, y: Tensor) -> None:
    """Write `conv2d(x, weight, stride=stride)` to `y`."""
    sections = _sections(x, weight, stride)
    if len(sections) == 1:
        return spectral.forward(x, weight, stride, y)
    maps = _gathered([x[..., rows.inputs, columns.inputs] for rows, columns in sections])
    places = [y[..., rows.outputs, columns.outputs] for rows, columns in sections]
    results = _new_batch(len(sections), places[0])
    spectral.forward(maps.flatten(0, 1), weight, stride, results.flatten(0, 1))
    for place, result in zip(places, results, strict=True):
        place.copy_(result)


def backward(
    grad_y: Tensor,
    x: Tensor,
    weight: Tensor,
    stride: int,
    grad_x: Tensor | None,
    grad_weight: Tensor | None,
) -> None:
    """Write the gradients that are wanted."""
    sections = _sections(x, weight, stride)
    if len(sections) == 1:
        return spectral.backward(grad_y, x, weight, stride, grad_x, grad_weight)
    maps = _gathered([x[..., rows.inputs, columns.inputs] for rows, columns in sections])
    upstream = _gathered([grad_y[..., rows.outputs, columns.outputs] for rows, columns in sections])
    for part, (rows, columns) in zip(upstream, sections, strict=True):
        part[..., : rows.repeated, :] = part[..., : columns.repeated] = 0
    maps = maps.flatten(0, 1)
    grad_maps = None if grad_x is None else torch.empty_like(maps)
    spectral.backward(upstream.flatten(0, 1), maps, weight, stride, grad_maps, grad_weight)
    if grad_x is not None and grad_maps is not None:
        grad_x.zero_()
        for part, (rows, columns) in zip(grad_maps.split(len(x)), sections, strict=True):
            grad_x[..., rows.inputs, columns.inputs] += part
