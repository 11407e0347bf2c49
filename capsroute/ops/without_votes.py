"""The layer for a weight that all inputs share, made of routing's single step and with no votes.

With u_ij = W_j x_i, the agreement is <x_i, W_jᵀ V_j> and the sum is W_j Σ_i c_ij x_i. So a step
routes x itself, as votes that all outputs share, and W meets only J vectors between the steps.
csrc/cpu/layer/projection.h is the same inside one kernel, and csrc/common/rule.h defines V.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from . import reference, votes
from .autograd import Tensors
from .options import COSINE, SQUASH, Options, real_dtype
from .squash import squash_on

Step = Callable[[Options, Tensor], Tensors]


def is_less_work(options: Options, x: Tensor, weight: Tensor) -> bool:
    """Whether this form can take the call, with fewer multiply-adds and no longer sweeps."""
    (matrices, _, D, E), I = weight.shape, x.shape[1]
    # The cosine needs each vote's length. Shared votes are as few as the inputs already.
    if matrices != 1 or options.agreement == COSINE or options.outputs is not None:
        return False
    products = 2 * options.r - (options.query is None)
    # Backward writes [B, I, J, E] for each step. For a longer E that costs more than the votes do.
    return E <= D and products * E * (I + D) < I * D * (E + products)


def route(step: Step, options: Options, x: Tensor, weight: Tensor) -> Tensors:
    """The layer's results, where `step` is `reference.route` or a kernel's equivalent."""
    # No half types, whether given or from autocast: each step would round its sums.
    dtype, real = x.dtype, real_dtype(x.dtype)
    x, matrices = x.to(real), weight[0].to(real)
    with votes.without_autocast(x):
        v, c = _iterate(step, options, x, matrices)
    c = reference.joined(c, v) if options.couplings else c
    return v.to(dtype).contiguous(), c.to(dtype)


def _iterate(step: Step, options: Options, x: Tensor, matrices: Tensor) -> Tensors:
    fixed = (x.detach(), matrices.detach()) if options.detach else (x, matrices)
    each = options._replace(r=1, outputs=len(matrices), agreement=SQUASH, squash=False, bias=None)
    # The step applies the scale, so this is V without it.
    query, logits = options.query, options.logits
    for t in range(1, options.r + 1):
        last = t == options.r
        inputs, weight = (x, matrices) if last else fixed
        projected = None if query is None else torch.einsum("bjd,jde->bje", query, fixed[1])
        couplings = last and options.couplings
        this = each._replace(couplings=couplings, logits=logits, query=projected)
        mixed, c = step(this, inputs[:, :, None])
        s = torch.einsum("bje,jde->bjd", mixed, weight)
        s = s if options.bias is None else s + options.bias
        if not last:
            q = squash_on("auto", s, -1) if options.agreement == SQUASH else reference.unit(s)
            query = query + q if options.accumulate and query is not None else q
            if t == 1 and logits is not None and not options.accumulate:
                logits = reference.only_closed(logits)
    return squash_on("auto", s, -1, contiguous=True) if options.squash else s, c
