"""The layer's operators without its own kernels: batched products feed the routing kernel.

They take a microbatch, a part of the batch, at a time, and backward forms its votes again. They
are operators so that torch.compile neither unrolls the loop nor keeps forward's votes.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from . import votes
from .autograd import Tensors
from .backend import backend_of
from .options import Options, real_dtype

MOST_BYTES = 256 << 20


def fit_in_one(x: Tensor, shape: Sequence[int]) -> bool:
    """Whether votes of `shape`, with the dtype of `x`, fit in one microbatch."""
    return math.prod(shape) * x.element_size() <= MOST_BYTES


def _split(
    options: Options, x: Tensor, weight: Tensor, *others: Tensor | None
) -> Iterator[tuple[Any, ...]]:
    """Equal microbatches, of at least one sample: the options, x and the others of each."""
    B, I, J, D = votes.check_factors(x, weight)
    if 0 in (*x.shape, J, D):
        raise RuntimeError("x and weight must not be empty")
    per_sample = (options.logits, options.mask, options.query, x, *others)
    if any(y is not None and y.shape[:1] != (B,) for y in per_sample):
        raise RuntimeError("a tensor has the wrong shape: its batch is not that of x")
    count = math.ceil(B / max(MOST_BYTES // (I * J * D * x.element_size()), 1))
    for k in range(count):
        samples = slice(k * B // count, (k + 1) * B // count)
        logits, mask, query, *rest = (None if y is None else y[samples] for y in per_sample)
        yield options._replace(logits=logits, mask=mask, query=query), *rest


def _by_matrix(y: Tensor, weight: Tensor) -> Tensor:
    """[B, I, N] as rows for each of the weight's matrices: [I, B, N] or [1, B·I, N]."""
    return y.flatten(0, 1)[None] if len(weight) == 1 else y.transpose(0, 1)


def forward(options: Options, x: Tensor, weight: Tensor, keep: bool) -> Tensors:
    route = backend_of(x.device).operators["route"]
    with torch.autocast(x.device.type, enabled=False):
        parts = [
            route(*its_options, votes.form(part, weight), keep)
            for its_options, part in _split(options, x, weight)
        ]
    return tuple(torch.cat(result) for result in zip(*parts, strict=True))


def backward(
    options: Options,
    x: Tensor,
    weight: Tensor,
    sums: Tensor,
    grad_v: Tensor | None,
    grad_c: Tensor | None,
    want_x: bool,
    want_weight: bool,
    *wanted: bool,
) -> Tensors:
    route_backward = backend_of(x.device).operators["route_backward"]
    total = weight.new_zeros(weight.shape if want_weight else 0, dtype=real_dtype(weight.dtype))

    def differentiate(options: Options, part: Tensor, *routed: Tensor | None) -> Tensors:
        grad_votes, *grads = route_backward(
            *options, votes.form(part, weight), *routed, True, *wanted
        )
        rows = _by_matrix(grad_votes.flatten(2), weight)
        if want_weight:
            factors = rows.mT, _by_matrix(votes.unmasked(part, options.mask), weight)
            if total.dtype == x.dtype:
                total.flatten(1, 2).baddbmm_(*factors)
            else:
                total.flatten(1, 2).add_(torch.bmm(*factors))
        if not want_x:
            return x.new_empty(0), *grads
        grad_x = torch.bmm(rows, weight.flatten(1, 2))
        return grad_x.view(part.shape) if len(weight) == 1 else grad_x.transpose(0, 1), *grads

    with torch.autocast(x.device.type, enabled=False):
        parts = [differentiate(*part) for part in _split(options, x, weight, sums, grad_v, grad_c)]
    grad_x, *grads = (torch.cat(result).contiguous() for result in zip(*parts, strict=True))
    return grad_x, total.to(weight.dtype), *grads
