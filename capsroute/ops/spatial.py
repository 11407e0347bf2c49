"""Routing at each position of a map: its operators, and the public call."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from . import maps, reference, routing
from .autograd import Operation, Tensors
from .backend import BackendName, backend_of, check_same_device, is_fused
from .options import Agreement, Options, SoftmaxOver, check_options, real_dtype
from .tracing import fx_leaf

# CUDA's kernel takes one axis of positions, with D innermost. Other votes are copied for it, this
# many bytes at a time.
PART_BYTES = 64 << 20


def _plain(options: Options, votes: Tensor) -> Tensors:
    v, _ = reference.route(options, votes.flatten(0, -4))
    return (v.unflatten(0, votes.shape[:-3]),)


# For votes [B, *S, I, J, D] with any strides. The sums and the bias's gradient have one axis for
# all the positions.
SPATIAL = Operation(
    "route_map",
    Options,
    operands=("votes",),
    results=("v",),
    kept=("sums",),
    differentiable=("votes", "bias"),
    plain=_plain,
)


def _new_results(options: Options, votes: Tensor, keep: bool) -> Tensors:
    check_same_device(votes, options.bias)
    *positions, _, J, D = votes.shape
    kept = (math.prod(positions), options.r, J, D) if keep else (0,)
    return votes.new_empty((*positions, J, D)), votes.new_empty(kept, dtype=real_dtype(votes.dtype))


def _new_gradients(
    options: Options, votes: Tensor, sums: Tensor, grad_v: Tensor, want_votes: bool, want_bias: bool
) -> Tensors:
    check_same_device(votes, sums, grad_v)
    biases = (sums.shape[0], *votes.shape[-2:]) if want_bias else (0,)
    return torch.empty_like(votes), sums.new_empty(biases)


def _parts(votes: Tensor) -> Iterator[tuple[maps.Part, slice, Tensor]]:
    """Each part, its range among all the positions, and its votes."""
    position, first = math.prod(votes.shape[-3:]) * votes.element_size(), 0
    for part in maps.parts(votes.shape[:-3], PART_BYTES // position):
        u = routing.readable(maps.rows(votes, part))
        yield part, slice(first, first := first + len(u)), u


def _forward(options: Options, votes: Tensor, keep: bool) -> Tensors:
    route = backend_of(votes.device).operators["route"]
    v, sums = _new_results(options, votes, keep)
    for part, rows, u in _parts(votes):
        routed, _, kept = route(*options, u, keep)
        maps.rows(v, part).copy_(routed)
        if keep:
            sums[rows] = kept
    return v, sums


def _backward(
    options: Options, votes: Tensor, sums: Tensor, grad_v: Tensor, want_votes: bool, want_bias: bool
) -> Tensors:
    route_backward = backend_of(votes.device).operators["route_backward"]
    grad_votes, grad_bias = _new_gradients(options, votes, sums, grad_v, want_votes, want_bias)
    for part, rows, u in _parts(votes):
        grad_u, its_bias, *_ = route_backward(
            *options, u, sums[rows], maps.rows(grad_v, part), None, True, want_bias, False, False
        )
        grad_votes[part].copy_(grad_u.view(votes[part].shape))
        if want_bias:
            grad_bias[rows] = its_bias
    return grad_votes, grad_bias


SPATIAL.implement("fake", _new_results, _new_gradients)
SPATIAL.implement("CUDA", _forward, _backward)


@fx_leaf
def spatial_routing(
    votes: Tensor,
    r: int = 3,
    *,
    bias: Tensor | None = None,
    softmax_over: SoftmaxOver = "outputs",
    leaky: bool = False,
    detach: bool = False,
    agreement: Agreement = "squash",
    scale: float = 1,
    accumulate: bool = True,
    squash: bool = True,
    backend: BackendName = "auto",
) -> Tensor:
    """`dynamic_routing` at each position: votes [B, I, J, D, *S] to capsules [B, J, D, *S].

    A map has one, two or three sides. The votes may be channels first or last in memory, and the
    result is channels last. The options are those of `dynamic_routing`.
    """
    maps.check_map("votes", votes, "B, I, J, D")
    sides = votes.dim() - 4
    u = maps.positions_first(votes, sides)
    shape = (math.prod(u.shape[:-3]), *u.shape[-3:])
    options = check_options(
        votes,
        shape,
        r=r,
        bias=bias,
        softmax_over=softmax_over,
        leaky=leaky,
        detach=detach,
        agreement=agreement,
        scale=scale,
        accumulate=accumulate,
        squash=squash,
    )
    if not is_fused(backend, votes.device, shape):
        (v,) = _plain(options, u)
    elif u.is_contiguous():
        v = routing.route_fused(options, u.view(shape))[0].unflatten(0, u.shape[:-3])
    else:
        (v,) = SPATIAL.fused(options, u)
    return maps.positions_last(v, sides)
