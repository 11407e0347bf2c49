"""Routing in plain PyTorch, written for speed: the baselines that the kernels are judged against.

They compute what `dynamic_routing` does, but spend nothing on huge votes, NaN padding or samples
whose every route is closed. No one way to write the two sweeps over the votes wins everywhere.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..ops.options import real_dtype
from ..ops.reference import only_closed

Routed = Tensor | tuple[Tensor, Tensor]


class Broadcast:
    """Multiply and sum, which torch.compile fuses."""

    inputs_axis = 1

    def __init__(self, votes: Tensor) -> None:
        self.votes = votes

    def weigh(self, u: Tensor, c: Tensor) -> Tensor:
        return (c[..., None] * u).sum(1)

    def agree(self, u: Tensor, v: Tensor) -> Tensor:
        return (u * v[:, None]).sum(-1)


class Batched:
    """A matrix-vector product for each sample and output, after at most one copy of the votes."""

    inputs_axis = 2

    def __init__(self, votes: Tensor) -> None:
        u = votes.transpose(1, 2)
        self.outer = 1 if u.transpose(0, 1).is_contiguous() else 0
        self.votes = u if self.outer else u.contiguous()

    def _product(self, rows: Tensor, u: Tensor) -> Tensor:
        if u.shape[1] == 1:
            return rows @ u.squeeze(1)
        product = rows.transpose(0, self.outer)[:, :, None] @ u.transpose(0, self.outer)
        return product.squeeze(2).transpose(0, self.outer)

    def weigh(self, u: Tensor, c: Tensor) -> Tensor:
        return self._product(c, u)

    def agree(self, u: Tensor, v: Tensor) -> Tensor:
        return self._product(v, u.mT)


class Dense:
    """One matrix product a sample over all J·D columns: J times the arithmetic, but no copy."""

    inputs_axis = 2

    def __init__(self, votes: Tensor) -> None:
        self.votes = votes.contiguous().transpose(1, 2)

    def weigh(self, u: Tensor, c: Tensor) -> Tensor:
        B, J, _, D = u.shape
        product = c @ u.transpose(1, 2).flatten(2)
        return product if J == 1 else product.view(B, J * J, D)[:, :: J + 1]

    def agree(self, u: Tensor, v: Tensor) -> Tensor:
        own = torch.eye(u.shape[1], dtype=u.dtype, device=u.device)[:, :, None]
        return (own * v[:, :, None]).flatten(2) @ u.transpose(1, 2).flatten(2).mT


# Each keeps its couplings as [B, I, J] or [B, J, I], whichever `inputs_axis` says.
Formulation = type[Broadcast | Batched | Dense]
FORMULATIONS: dict[str, Formulation] = {"broadcast": Broadcast, "batched": Batched, "dense": Dense}


def squash(s: Tensor) -> Tensor:
    length = torch.linalg.vector_norm(s, dim=-1, keepdim=True)
    return s * (length / (1 + length * length))


_squash = squash  # for `route`, whose keyword hides the name


def _lengths(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1).clamp_min(1e-12)


def _softmax(b: Tensor, axis: int, leaky: bool) -> Tensor:
    if not leaky:
        return b.softmax(axis)
    top = b.detach().amax(axis, keepdim=True).clamp_min(0)
    weights = (b - top).exp()
    return weights / (weights.sum(axis, keepdim=True) + (-top).exp())


def route(
    formulation: Formulation,
    u_hat: Tensor,
    r: int = 3,
    *,
    bias: Tensor | None = None,
    logits: Tensor | None = None,
    mask: Tensor | None = None,
    softmax_over: str = "outputs",
    leaky: bool = False,
    detach: bool = False,
    agreement: str = "squash",
    scale: float = 1,
    accumulate: bool = True,
    squash: bool = True,
    query: Tensor | None = None,
    return_couplings: bool = False,
) -> Routed:
    """`dynamic_routing` by one formulation. Votes [B, I, 1, D] serve every output of `logits`."""
    sweeps = formulation(u_hat.to(real_dtype(u_hat.dtype)))
    inputs = sweeps.inputs_axis
    axis = inputs if softmax_over == "inputs" else 3 - inputs
    b = None if logits is None else logits.transpose(1, inputs)
    keep = None if mask is None else mask.unsqueeze(3 - inputs)
    keys = sweeps.votes.detach() if detach else sweeps.votes
    # Dividing the agreements moves fewer bytes than a normalised copy of the votes.
    lengths = _lengths(keys) if agreement == "cosine" else None
    afresh = None if b is None or accumulate else only_closed(b)

    def agree(b: Tensor | None, q: Tensor) -> Tensor:
        found = sweeps.agree(keys, q if scale == 1 else scale * q)
        found = found if lengths is None else found / lengths
        return found if b is None else b + found

    if query is not None:
        b = agree(b, query.to(keys.dtype))
    for t in range(1, r + 1):
        u = sweeps.votes.detach() if detach and t < r else sweeps.votes
        if b is None and keep is None and t < r:
            # Equal couplings need no softmax and no product.
            s = u.sum(inputs) / (u.shape[axis] + leaky)
        else:
            b = u.new_zeros(u.shape[:3]) if b is None else b
            if keep is None:
                c = _softmax(b, axis, leaky)
            elif axis == inputs:
                c = _softmax(torch.where(keep, b, -math.inf), axis, leaky)
            else:
                c = _softmax(b, axis, leaky) * keep
            s = sweeps.weigh(u, c)
        s = s if bias is None else s + bias
        if t < r:
            q = _squash(s) if agreement == "squash" else s / _lengths(s)[..., None]
            b = agree(b if accumulate else afresh, q)
    v = (_squash(s) if squash else s).to(u_hat.dtype)
    return (v, c.transpose(1, inputs).to(u_hat.dtype)) if return_couplings else v


def tutorial(u_hat: Tensor, logits: Tensor | None = None, **options: Any) -> Routed:
    """The loop as it is usually copied: zero logits, then softmax, multiply and sum each time."""
    if logits is None:
        logits = u_hat.new_zeros(u_hat.shape[:3], dtype=real_dtype(u_hat.dtype))
    return route(Broadcast, u_hat, logits=logits, **options)
