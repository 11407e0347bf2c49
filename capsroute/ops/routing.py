"""Dynamic routing: its operators, their fake kernels, and the public call."""

from typing import Literal, overload

import torch
from torch import Tensor

from . import reference
from .autograd import Operation, Tensors
from .backend import BACKENDS, BackendName, check_same_device, is_fused, kind_of
from .options import (
    Agreement,
    Options,
    SoftmaxOver,
    check_count,
    check_dense,
    check_dtype,
    check_options,
    real_dtype,
)
from .tracing import fx_leaf

# With fewer samples, most lanes of a vector that runs across them would be empty.
_FEWEST_ACROSS = 4

# Forward keeps each iteration's sums, [B, r, J, D] in the votes' `real_dtype`.
ROUTE = Operation(
    "route",
    Options,
    operands=("u_hat",),
    results=("v", "c"),
    kept=("sums",),
    differentiable=("u_hat", "bias", "logits", "query"),
    plain=reference.route,
)


def _sizes(options: Options, u_hat: Tensor) -> tuple[int, ...]:
    check_same_device(u_hat, options.bias, options.logits, options.mask, options.query)
    B, I, J, D = u_hat.shape
    return B, I, J if options.outputs is None else options.outputs, D


def fake_forward(options: Options, u_hat: Tensor, keep: bool) -> Tensors:
    B, I, J, D = _sizes(options, u_hat)
    return (
        u_hat.new_empty((B, J, D)),
        u_hat.new_empty((B, I, J) if options.couplings else (0,)),
        u_hat.new_empty((B, options.r, J, D) if keep else (0,), dtype=real_dtype(u_hat.dtype)),
    )


def fake_backward(
    options: Options,
    u_hat: Tensor,
    sums: Tensor,
    grad_v: Tensor | None,
    grad_c: Tensor | None,
    want_votes: bool,
    want_bias: bool,
    want_logits: bool,
    want_query: bool,
) -> Tensors:
    check_same_device(u_hat, sums, grad_v, grad_c)
    B, I, J, D = _sizes(options, u_hat)
    grad_u = torch.empty_like(u_hat)
    loses_rows = D != 1 and u_hat.stride(3) == 1 and grad_u.stride(3) != 1
    if options.outputs is not None or loses_rows:
        grad_u = u_hat.new_empty(u_hat.shape)
    return (
        grad_u,
        sums.new_empty((B, J, D) if want_bias else (0,)),
        sums.new_empty((B, I, J) if want_logits else (0,)),
        sums.new_empty((B, J, D) if want_query else (0,)),
    )


ROUTE.implement("fake", fake_forward, fake_backward)


def readable(u_hat: Tensor) -> Tensor:
    """The votes, copied if a kernel cannot read them as they lie."""
    strides = u_hat.stride()
    if strides[3] == 1 or u_hat.shape[3] == 1:
        return u_hat
    across = strides[0] == 1 and u_hat.shape[0] >= _FEWEST_ACROSS
    return u_hat if across and BACKENDS[kind_of(u_hat)].reads_across_samples else u_hat.contiguous()


def route_fused(options: Options, u_hat: Tensor) -> Tensors:
    """`reference.route` on a kernel. Couplings that are not wanted come back empty."""
    return ROUTE.fused(options, readable(u_hat))


def _check_votes(u_hat: Tensor) -> None:
    check_dense("u_hat", u_hat)
    if u_hat.dim() != 4:
        raise ValueError(
            f"u_hat has shape {list(u_hat.shape)}, but must be [B, I, J, D]: batch, input capsules,"
            " output capsules, output size. For [B, I, J, D, 1] pass u_hat.squeeze(-1); for"
            " [J, B, I, 1, D] pass u_hat.squeeze(3).permute(1, 2, 0, 3); for one sample [I, J, D]"
            " pass u_hat[None]"
        )
    check_dtype("u_hat", u_hat)


def _shared_shape(u_hat: Tensor, outputs: int) -> tuple[int, ...]:
    B, I, rows, D = u_hat.shape
    if rows != 1:
        raise ValueError(f"outputs is for shared votes [B, I, 1, D], got {list(u_hat.shape)}")
    return B, I, check_count("outputs", outputs), D


@overload
def dynamic_routing(
    u_hat: Tensor,
    r: int = ...,
    *,
    outputs: int | None = ...,
    bias: Tensor | None = ...,
    logits: Tensor | None = ...,
    mask: Tensor | None = ...,
    softmax_over: SoftmaxOver = ...,
    leaky: bool = ...,
    detach: bool = ...,
    agreement: Agreement = ...,
    scale: float = ...,
    accumulate: bool = ...,
    squash: bool = ...,
    query: Tensor | None = ...,
    return_couplings: Literal[False] = ...,
    backend: BackendName = ...,
) -> Tensor: ...
@overload
def dynamic_routing(
    u_hat: Tensor,
    r: int = ...,
    *,
    outputs: int | None = ...,
    bias: Tensor | None = ...,
    logits: Tensor | None = ...,
    mask: Tensor | None = ...,
    softmax_over: SoftmaxOver = ...,
    leaky: bool = ...,
    detach: bool = ...,
    agreement: Agreement = ...,
    scale: float = ...,
    accumulate: bool = ...,
    squash: bool = ...,
    query: Tensor | None = ...,
    return_couplings: Literal[True],
    backend: BackendName = ...,
) -> tuple[Tensor, Tensor]: ...
@overload
def dynamic_routing(
    u_hat: Tensor,
    r: int = ...,
    *,
    outputs: int | None = ...,
    bias: Tensor | None = ...,
    logits: Tensor | None = ...,
    mask: Tensor | None = ...,
    softmax_over: SoftmaxOver = ...,
    leaky: bool = ...,
    detach: bool = ...,
    agreement: Agreement = ...,
    scale: float = ...,
    accumulate: bool = ...,
    squash: bool = ...,
    query: Tensor | None = ...,
    return_couplings: bool,
    backend: BackendName = ...,
) -> Tensor | tuple[Tensor, Tensor]: ...
@fx_leaf
def dynamic_routing(
    u_hat: Tensor,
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
) -> Tensor | tuple[Tensor, Tensor]:
    """Route the votes of I input capsules to J output capsules by agreement.

    Args:
        u_hat: Votes [B, I, J, D], with any strides.
        r: Iterations: the number of weighted sums, at least 1.
        outputs: J, where all outputs share the votes [B, I, 1, D]. Backward is faster than
            through `expand`.
        bias: [J, D], added to each weighted sum before its squash.
        logits: Initial logits, broadcastable to [B, I, J]. `-inf` closes a route.
        mask: Bool or integers [B, I]. An input marked False or 0 is treated as absent.
        softmax_over: The axis over which couplings sum to 1.
        leaky: Add one more, constant zero logit to each softmax.
        detach: Let the votes get gradient from the last iteration only.
        agreement: What the votes are compared with: the squashed sum, or with "unit" its
            direction. With "cosine" the votes count by their directions too.
        scale: A number that multiplies each agreement.
        accumulate: With False, an agreement replaces the logits. Closed routes stay closed.
        squash: With False, return the last sum as it is, for an activation of your own.
        query: [B, J, D], which the votes are compared with before the first iteration.
        return_couplings: Also return the last iteration's couplings [B, I, J].
        backend: "auto" uses a fused kernel where one can run, "native" raises where none can,
            and "reference" is plain PyTorch.

    Returns:
        The output capsules v [B, J, D], or `(v, c)` with `return_couplings`.
    """
    _check_votes(u_hat)
    shape = u_hat.shape if outputs is None else _shared_shape(u_hat, outputs)
    options = check_options(
        u_hat,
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
    route = route_fused if is_fused(backend, u_hat.device, shape) else reference.route
    v, c = route(options, u_hat)
    return (v, c) if return_couplings else v
