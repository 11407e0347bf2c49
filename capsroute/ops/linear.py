"""The capsule layer: routing of votes that are formed a few samples at a time, and never kept."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from . import microbatches, reference, routing, votes
from .autograd import Operation, Tensors
from .backend import BACKENDS, BackendName, check_same_device, is_fused
from .options import Options, SoftmaxOver, check_options, real_dtype
from .tracing import fx_leaf


def _all_votes(options: Options, x: Tensor, weight: Tensor) -> Tensor:
    return votes.form(votes.unmasked(x, options.mask), weight)


def _plain(options: Options, x: Tensor, weight: Tensor) -> Tensors:
    return reference.route(options, _all_votes(options, x, weight))


# The operators take contiguous `x` and `weight`, and keep what routing keeps.
LINEAR = Operation(
    "linear",
    Options,
    operands=("x", "weight"),
    results=("v", "c"),
    differentiable=("x", "weight", "bias", "logits"),
    plain=_plain,
)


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
    want_bias: bool,
    want_logits: bool,
) -> Tensors:
    _, *grads = routing.fake_backward(
        options, _fake_votes(x, weight), sums, grad_v, grad_c, True, want_bias, want_logits
    )
    grad_x = x.new_empty(x.shape if want_x else (0,))
    return grad_x, x.new_empty(weight.shape if want_weight else (0,)), *grads


LINEAR.implement("fake", _fake_forward, _fake_backward)
LINEAR.implement("CUDA", microbatches.forward, microbatches.backward)


def _fused(options: Options, x: Tensor, weight: Tensor, shape: Sequence[int]) -> Tensors:
    if not BACKENDS[x.device.type].fuses_layer:
        if microbatches.fit_in_one(x, shape):
            # Keeping so few votes for backward is faster than forming them again.
            return routing.route_fused(options, _all_votes(options, x, weight))
    elif x.dtype != (real := real_dtype(x.dtype)):
        # The layer's kernels take no half types.
        return [y.to(x.dtype) for y in _fused(options, x.to(real), weight.to(real), shape)]
    return LINEAR.fused(options, x.contiguous(), weight.contiguous())


@fx_leaf
def capsule_linear(
    x: Tensor,
    weight: Tensor,
    r: int = 3,
    *,
    bias: Tensor | None = None,
    logits: Tensor | None = None,
    mask: Tensor | None = None,
    softmax_over: SoftmaxOver = "outputs",
    leaky: bool = False,
    detach: bool = False,
    return_couplings: bool = False,
    backend: BackendName = "auto",
) -> Any:
    """Route the votes `einsum("ijde,bie->bijd", weight, x)` without holding them all in memory.

    `x` is [B, I, E]. `weight` is [I, J, D, E], or [1, J, D, E] to share it over the inputs. The
    options are those of `dynamic_routing`, which also says what is returned.
    """
    shape = votes.check_factors(x, weight)
    dtype = votes.product_dtype(x)
    if x.dtype != dtype or weight.dtype != dtype:
        x, weight = x.to(dtype), weight.to(dtype)
    options = check_options(
        x,
        shape,
        r=r,
        bias=bias,
        logits=logits,
        mask=mask,
        softmax_over=softmax_over,
        leaky=leaky,
        detach=detach,
        return_couplings=return_couplings,
    )
    if is_fused(backend, x.device, shape) and x.shape[2] > 0:
        v, c = _fused(options, x, weight, shape)
    else:
        v, c = _plain(options, x, weight)
    return (v, c) if return_couplings else v
