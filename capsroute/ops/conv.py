"""Convolutional capsules: the layer on each window of a map, a part of the map at a time."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, cast, get_type_hints

import torch
from torch import Tensor

from . import linear, maps, votes, windows
from .autograd import Operation, Tensors
from .backend import BackendName, backend_of, check_same_device, is_fused
from .options import (
    Agreement,
    Options,
    SoftmaxOver,
    check_dense,
    check_dtype,
    check_options,
    real_dtype,
)
from .tracing import fx_leaf
from .windows import Patch, Side, Sizes, for_each_side

# A part has at most this share of the votes, or this many bytes of them if that is more.
PART_SHARE, PART_BYTES = 1 / 32, 64 << 20

# The options, after each side's stride, padding and dilation. Type checkers cannot follow this.
_FIELDS = dict.fromkeys(Side._fields[1:], list[int]) | get_type_hints(Options)
ConvOptions: Any = cast(Any, NamedTuple)("ConvOptions", list(_FIELDS.items()))


def _unpack(given: ConvOptions, x: Tensor, weight: Tensor) -> tuple[Options, list[Side], list[int]]:
    """The routing options, the window's moves, and the output's positions [B, *S']."""
    sides = list(map(Side, weight.shape[:-4], given.stride, given.padding, given.dilation))
    return Options(*given[3:]), sides, [x.shape[0], *windows.result_sides(sides, x.shape[1:-2])]


def _plain(given: ConvOptions, x: Tensor, weight: Tensor) -> Tensors:
    options, sides, positions = _unpack(given, x, weight)
    padded = windows.pad(x, [(side.padding, side.padding) for side in sides])
    # Not Tensor.unfold, whose backward torch.compile can turn into code that corrupts the heap.
    seen = torch.cat(list(windows.taps(padded, sides, positions[1:])), -2)
    v, _ = linear.LINEAR.plain(options, seen.flatten(0, -3), weight.flatten(0, -4))
    return (v.unflatten(0, positions),)


# For x [B, *S, T, E] with any strides, and a contiguous weight.
CONV = Operation(
    "conv",
    ConvOptions,
    operands=("x", "weight"),
    results=("v",),
    kept=("sums",),
    differentiable=("x", "weight", "bias"),
    plain=_plain,
)


def _new_results(given: ConvOptions, x: Tensor, weight: Tensor, keep: bool) -> Tensors:
    check_same_device(x, weight, given.bias)
    positions, (J, D) = _unpack(given, x, weight)[2], weight.shape[-3:-1]
    kept = (*positions, given.r, J, D) if keep else (0,)
    return x.new_empty((*positions, J, D)), x.new_empty(kept, dtype=real_dtype(x.dtype))


def _new_gradients(
    given: ConvOptions, x: Tensor, weight: Tensor, sums: Tensor, grad_v: Tensor, *wanted: bool
) -> Tensors:
    """They are added up in the dtype of the sums, and autograd then rounds them once."""
    check_same_device(x, weight, sums, grad_v)
    shapes = zip((x.shape, weight.shape, weight.shape[-3:-1]), wanted, strict=True)
    return tuple(sums.new_zeros(shape if want else (0,)) for shape, want in shapes)


def _parts(given: ConvOptions, x: Tensor, weight: Tensor) -> Iterator[tuple[maps.Part, Patch]]:
    options, sides, positions = _unpack(given, x, weight)
    matrices, size = weight.flatten(0, -4), real_dtype(x.dtype).itemsize
    I, J, D, E = matrices.shape
    most = max(int(math.prod(positions) * PART_SHARE), PART_BYTES // (I * max(J * D, E) * size))
    # The layer's own kernel forms no votes, so there a part is as large as its windows allow.
    seen = x.new_empty(()).expand(PART_BYTES // 8 // (I * E * size), I, E)
    if linear.operation_for(options, seen, matrices) is linear.LINEAR:
        most = max(most, len(seen))
    return ((part, Patch(part, sides, x.shape[1:-2])) for part in maps.parts(positions, most))


def _forward(given: ConvOptions, x: Tensor, weight: Tensor, keep: bool) -> Tensors:
    v, sums = _new_results(given, x, weight, keep)
    options, operators = Options(*given[3:]), backend_of(x.device).operators
    matrices = weight.flatten(0, -4).to(sums.dtype)
    for part, patch in _parts(given, x, weight):
        seen = patch.gather(x, sums)
        layer = operators[linear.operation_for(options, seen, matrices).name]
        routed, _, kept = layer(*options, seen, matrices, keep)
        maps.rows(v, part).copy_(routed)
        if keep:
            maps.rows(sums, part).copy_(kept)
        del seen, routed, kept  # before the next part's are made
    return v, sums


def _backward(
    given: ConvOptions, x: Tensor, weight: Tensor, sums: Tensor, grad_v: Tensor, *wanted: bool
) -> Tensors:
    grad_x, grad_weight, grad_bias = _new_gradients(given, x, weight, sums, grad_v, *wanted)
    want_x, want_weight, want_bias = wanted
    options, operators = Options(*given[3:]), backend_of(x.device).operators
    matrices = weight.flatten(0, -4).to(sums.dtype)
    for part, patch in _parts(given, x, weight):
        seen = patch.gather(x, sums)
        layer = operators[linear.operation_for(options, seen, matrices).backward_name]
        kept, upstream = maps.rows(sums, part), maps.rows(grad_v, part).to(sums.dtype)
        grads = layer(*options, seen, matrices, kept, upstream, None, *wanted, False, False)
        if want_x:
            patch.scatter(grads[0], grad_x)
        if want_weight:
            grad_weight += grads[1].view(weight.shape)
        if want_bias:
            grad_bias += grads[2].sum(0)
        del seen, grads
    return grad_x, grad_weight, grad_bias


CONV.implement("fake", _new_results, _new_gradients)
CONV.implement("CPU", _forward, _backward)
CONV.implement("CUDA", _forward, _backward)


def _check_factors(x: Tensor, weight: Tensor) -> None:
    maps.check_map("x", x, "B, T, E")
    check_dense("weight", weight)
    check_dtype("weight", weight)
    T, E = x.shape[1:3]
    if weight.dim() != x.dim() + 1 or weight.shape[-4] != T or weight.shape[-1] != E:
        wanted = ", ".join(["K"] * (x.dim() - 3))
        raise ValueError(
            f"weight must be [{wanted}, {T}, J, D, {E}] beside x {list(x.shape)},"
            f" got {list(weight.shape)}"
        )
    if any(size == 0 for size in weight.shape[:-4]):
        raise ValueError(f"weight must have a window of at least 1, got {list(weight.shape)}")
    votes.check_alike(x, weight)


@fx_leaf
def capsule_conv(
    x: Tensor,
    weight: Tensor,
    r: int = 3,
    *,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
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
    """`capsule_linear` on each window's K·T capsules: x [B, T, E, *S] to [B, J, D, *S'].

    `weight` is [*K, T, J, D, E], for one, two or three sides. `stride`, `padding` and `dilation`
    are as in torch's convolutions, and padding is zero capsules. The result is channels last in
    memory. The other options are those of `dynamic_routing`.
    """
    _check_factors(x, weight)
    count, dtype = x.dim() - 3, votes.product_dtype(x)
    moves = [
        list(for_each_side("stride", stride, count)),
        list(for_each_side("padding", padding, count, least=0)),
        list(for_each_side("dilation", dilation, count)),
    ]
    x, weight = maps.positions_first(x, count).to(dtype), weight.to(dtype)
    *inputs, J, D, E = weight.shape
    options = check_options(
        x,
        (0, 0, J, D),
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
    given = ConvOptions(*moves, *options)
    positions = _unpack(given, x, weight)[2]
    if is_fused(backend, x.device, (math.prod(positions), math.prod(inputs), J, D)) and E > 0:
        (v,) = CONV.fused(given, x, weight.contiguous())
    else:
        (v,) = _plain(given, x, weight)
    return maps.positions_last(v, count)
