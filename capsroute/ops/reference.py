"""Dynamic routing in plain PyTorch, as Sabour, Frosst and Hinton (2017) state it by default."""

import math

import torch
from torch import Tensor

from .options import COSINE, SQUASH, Options, real_dtype


def _direction(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """`x / |x|` where `x` is not 0, and the largest magnitude in each `x`."""
    # Only numbers of at most 1 are squared. The scales cancel, so they need no gradient.
    largest = x.detach().abs().amax(dim, keepdim=True)
    zero = largest == 0
    small = x / largest.masked_fill(zero, 1)
    return small / (small * small).sum(dim, keepdim=True).masked_fill(zero, 1).sqrt(), largest


def unit(x: Tensor) -> Tensor:
    """`x / |x|` along the last axis, with no overflow. At 0 its value and gradient are 0."""
    if x.numel() == 0:
        return x
    direction, largest = _direction(x, -1)
    return direction.masked_fill(largest == 0, 0)


def squash(s: Tensor, dim: int = -1) -> Tensor:
    """`s * |s| / (1 + |s|²)` along `dim`, with no epsilon and no overflow."""
    if s.numel() == 0:
        return s.clone()
    x = s.to(real_dtype(s.dtype))
    direction, largest = _direction(x, dim)
    shrink = largest.clamp_min(1).reciprocal()
    x = x * shrink
    length = (x * direction).sum(dim, keepdim=True)
    return (x * (length / (shrink * shrink + length * length))).to(s.dtype)


def _couplings(b: Tensor, dim: int, leaky: bool) -> Tensor:
    """The softmax of the logits `b`, which is 0 on closed routes even when all are closed."""
    closed = b == -math.inf
    if leaky:
        leak = b.new_zeros([1 if axis == dim else size for axis, size in enumerate(b.shape)])
        c = torch.cat([b, leak], dim).softmax(dim).narrow(dim, 0, b.shape[dim])
    else:
        c = b.masked_fill(closed.all(dim, keepdim=True), 0).softmax(dim)
    return c.masked_fill(closed, 0)


def only_closed(logits: Tensor) -> Tensor:
    """What remains of logits that do not accumulate: -inf on closed routes, and otherwise 0."""
    return logits.detach().masked_fill(logits != -math.inf, 0)


def joined(c: Tensor, v: Tensor) -> Tensor:
    """Constant couplings still have a gradient, of zero: an empty sum joins them to v's graph."""
    return c + v[:, None, :, :0].sum(-1) if v.requires_grad and not c.requires_grad else c


def route(options: Options, u_hat: Tensor) -> tuple[Tensor, Tensor]:
    """Return the outputs [B, J, D] and the last couplings [B, I, J] for checked arguments."""
    r, bias, logits, mask = options.r, options.bias, options.logits, options.mask
    votes = u_hat.to(real_dtype(u_hat.dtype))
    if options.outputs is not None:
        votes = votes.expand(-1, -1, options.outputs, -1)
    b = votes.new_zeros(votes.shape[:3]) if logits is None else logits.expand(votes.shape[:3])
    if mask is not None:
        votes = torch.where(mask[:, :, None, None], votes, 0)
    keys = votes.detach() if options.detach else votes
    if options.agreement == COSINE:
        keys = unit(keys)

    def agreement(q: Tensor) -> Tensor:
        return (keys * (q if options.scale == 1 else options.scale * q)[:, None]).sum(-1)

    afresh = None if options.accumulate else only_closed(b)
    if options.query is not None:
        b = b + agreement(options.query)
    for t in range(1, r + 1):
        u = votes.detach() if options.detach and t < r else votes
        if mask is not None:
            b = torch.where(mask[:, :, None], b, -math.inf)
        c = _couplings(b, 1 if options.over_inputs else 2, options.leaky)
        s = (c[..., None] * u).sum(1)
        s = s if bias is None else s + bias
        if t < r:
            q = squash(s) if options.agreement == SQUASH else unit(s)
            b = (b if afresh is None else afresh) + agreement(q)
    v = squash(s) if options.squash else s
    return v.to(u_hat.dtype).contiguous(), joined(c, v).to(u_hat.dtype).contiguous()
