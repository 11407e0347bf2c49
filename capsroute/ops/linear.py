"""The capsule layer: routing of votes that are formed a few samples at a time, and never kept."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import methods, microbatches, reference, routing, votes, without_votes
from .autograd import Operation, Tensors
from .backend import BACKENDS, BackendName, allows_kernels, check_same_device, is_fused, kind_of
from .options import (
    COSINE,
    Agreement,
    Options,
    SoftmaxOver,
    check_count,
    check_options,
    has_plain_rule,
    real_dtype,
)
from .tracing import fx_leaf


def _all_votes(options: Options, x: Tensor, weight: Tensor) -> Tensor:
    return votes.form(votes.unmasked(x, options.mask), weight)


def _plain(options: Options, x: Tensor, weight: Tensor) -> Tensors:
    return reference.route(options, _all_votes(options, x, weight))


def _operation(name: str) -> Operation:
    """Its operators take contiguous `x` and `weight`, and keep what routing keeps."""
    return Operation(
        name,
        Options,
        operands=("x", "weight"),
        results=("v", "c"),
        kept=("sums",),
        differentiable=("x", "weight", "bias", "logits", "query"),
        plain=_plain,
    )


# The layer's own kernels, and batched products that feed routing's.
LINEAR, MICROBATCHES = _operation("linear"), _operation("linear_in_microbatches")


def _fake_votes(x: Tensor, weight: Tensor) -> Tensor:
    check_same_device(x, weight)
    return x.new_empty((*x.shape[:2], *weight.shape[1:3]))


def _fake_forward(options: Options, x: Tensor, weight: Tensor, keep: bool) -> Tensors:
    return routing.fake_forward(options, _fake_votes(x, weight), keep)


def _fake_backward(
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
    _, *grads = routing.fake_backward(
        options, _fake_votes(x, weight), sums, grad_v, grad_c, True, *wanted
    )
    grad_x = x.new_empty(x.shape if want_x else (0,))
    return grad_x, x.new_empty(weight.shape if want_weight else (0,)), *grads


LINEAR.implement("fake", _fake_forward, _fake_backward)
MICROBATCHES.implement("fake", _fake_forward, _fake_backward)
MICROBATCHES.implement("CUDA", microbatches.forward, microbatches.backward)
MICROBATCHES.implement("CPU", microbatches.forward, microbatches.backward)


def _unrounded(
    method: Callable[..., Tensors], options: Options, x: Tensor, weight: Tensor
) -> Tensors:
    """The method in float32 or wider, whatever the factors' dtype."""
    if x.dtype == (real := real_dtype(x.dtype)):
        return method(options, x, weight)
    with votes.without_autocast(x):
        found = method(options, x.to(real), weight.to(real))
    return [y.to(x.dtype) if y.numel() else y for y in found]


def _in_the_kernel(options: Options, x: Tensor, weight: Tensor) -> Tensors:
    return LINEAR.fused(options, x.contiguous(), weight.contiguous())


def _by_kernel(options: Options, x: Tensor, weight: Tensor) -> Tensors:
    return _unrounded(_in_the_kernel, options, x, weight)


def _by_products(options: Options, x: Tensor, weight: Tensor) -> Tensors:
    if microbatches.fit_in_one(x, (*x.shape[:2], *weight.shape[1:3])):
        # Keeping so few votes for backward is faster than forming them again.
        return routing.route_fused(options, _all_votes(options, x, weight))
    return MICROBATCHES.fused(options, x.contiguous(), weight.contiguous())


def _by_steps(options: Options, x: Tensor, weight: Tensor) -> Tensors:
    return without_votes.route(routing.route_fused, options, x, weight)


def fits_gpu_kernel(dtype: torch.dtype, J: int, D: int, E: int) -> bool:
    """As in csrc/cuda/layer/plan.h."""
    return dtype != torch.float64 and J <= 32 and D <= 16 and E <= 16


_ON_A_GPU = methods.Choice("the layer", Options, {"products": _by_products, "kernel": _by_kernel})
_SHARED_ON_A_GPU = methods.Choice(
    "the shared layer", Options, {"steps": _by_steps, **_ON_A_GPU.methods}
)


def _products_are_faster(options: Options, x: Tensor, weight: Tensor) -> bool:
    """Whether torch's products beat the CPU's kernels. The numbers are fitted to timings."""
    (B, I, E), (matrices, J, D, _) = x.shape, weight.shape
    if matrices == 1 and options.agreement != COSINE:
        # Without votes, the weight still meets each sample twice an iteration.
        few_inputs = I <= 16 or B * I <= 600
        return few_inputs and J * D * (B + 4) * (E - 4 * I) > 2_000_000
    # What each takes for a number of one sample's votes. In the kernel a lane is a sample, so a few
    # cost as much as eight. The products pay more for writing the votes, and for their extra calls.
    kernel, products = 80 * ((B + 7) // 8) * (E + 20) + 30 * E, B * (7 * E + 300)
    # A lone group's work on its outputs is neither shared by samples nor divided among threads.
    return J * D * (I * (kernel - products) + (20_000 if B <= 8 else 0)) > 70_000_000


def operation_for(options: Options, x: Tensor, weight: Tensor) -> Operation:
    """The one that another operator should call, since it cannot hold a race."""
    in_kernel = BACKENDS[kind_of(x)].fuses_layer and not _products_are_faster(options, x, weight)
    return LINEAR if in_kernel else MICROBATCHES


def _fused(options: Options, x: Tensor, weight: Tensor) -> Tensors:
    if options.outputs is not None:
        # These votes are only one row for each input.
        return routing.route_fused(options, _all_votes(options, x, weight))
    if BACKENDS[kind_of(x)].fuses_layer:
        way = _by_products if _products_are_faster(options, x, weight) else _in_the_kernel
        return _unrounded(way, options, x, weight)
    by_steps = without_votes.is_less_work(options, x, weight)
    choice = _SHARED_ON_A_GPU if by_steps else _ON_A_GPU
    method = choice.established
    if methods.are_open(x.device):
        fits = has_plain_rule(options) and fits_gpu_kernel(x.dtype, *weight.shape[1:])
        challengers = (("products",) if by_steps else ()) + (("kernel",) if fits else ())
        method = choice.pick(challengers, options, x, weight)
    return choice.methods[method](options, x, weight)


@fx_leaf
def capsule_linear(
    x: Tensor,
    weight: Tensor,
    r: int = 3,
    *,
    outputs: int | None = None,
    bias: Tensor | None = None,
    logits: Tensor | None = None,
    mask: Tensor | None = None,
    softmax_over: SoftmaxOver = "outputs",
    leaky: bool = False,
    detach: bool = False,
    agreement: Agreement = "squash",
    scale: float = 1,
    accumulate: bool = True,
    squash: bool = True,
    query: Tensor | None = None,
    return_couplings: bool = False,
    backend: BackendName = "auto",
) -> Any:
    """Route the votes `einsum("ijde,bie->bijd", weight, x)` without holding them all in memory.

    `x` is [B, I, E]. `weight` is [I, J, D, E], or [1, J, D, E] to share it over the inputs. With
    `outputs=J` it is [I or 1, 1, D, E], and all outputs share its votes. The options are those
    of `dynamic_routing`, which also says what is returned.
    """
    shape = votes.check_factors(x, weight)
    if outputs is not None:
        if shape[2] != 1:
            raise ValueError(f"outputs is for a weight [I or 1, 1, D, E], got {list(weight.shape)}")
        shape = (*shape[:2], check_count("outputs", outputs), shape[3])
    dtype = votes.product_dtype(x)
    if x.dtype != dtype or weight.dtype != dtype:
        x, weight = x.to(dtype), weight.to(dtype)
    options = check_options(
        x,
        shape,
        r=r,
        outputs=None if outputs is None else shape[2],
        bias=bias,
        logits=logits,
        mask=mask,
        softmax_over=softmax_over,
        leaky=leaky,
        detach=detach,
        agreement=agreement,
        scale=scale,
        accumulate=accumulate,
        squash=squash,
        query=query,
        return_couplings=return_couplings,
    )
    if is_fused(backend, x.device, shape) and x.shape[2] > 0:
        v, c = _fused(options, x, weight)
    elif allows_kernels(backend) and without_votes.is_less_work(options, x, weight):
        # No kernel can run. Tracers and backend="reference" get the layer as it is defined.
        v, c = without_votes.route(reference.route, options, x, weight)
    else:
        v, c = _plain(options, x, weight)
    return (v, c) if return_couplings else v
