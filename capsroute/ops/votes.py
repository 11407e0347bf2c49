"""The votes of capsules x [B, I, E] under a weight [I or 1, J, D, E], and the check of both."""

import contextlib

import torch
from torch import Tensor

from .backend import kind_of
from .options import check_dense, check_dtype


def check_factors(x: Tensor, weight: Tensor) -> tuple[int, ...]:
    """The shape of the votes."""
    for name, factor in (("x", x), ("weight", weight)):
        check_dense(name, factor)
        check_dtype(name, factor)
    if x.dim() != 3:
        raise ValueError(f"x must be [B, I, E], got {list(x.shape)}")
    B, I, E = x.shape
    sizes = weight.shape
    if len(sizes) != 4 or (sizes[0] != 1 and sizes[0] != I) or sizes[3] != E:
        raise ValueError(
            f"weight must be [{I}, J, D, {E}] or [1, J, D, {E}] beside x {list(x.shape)},"
            f" got {list(weight.shape)}"
        )
    check_alike(x, weight)
    return B, I, sizes[1], sizes[2]


def check_alike(x: Tensor, weight: Tensor) -> None:
    if weight.device != x.device:
        raise ValueError(f"weight is on {weight.device}, but x is on {x.device}")
    if weight.dtype != x.dtype and product_dtype(weight) != product_dtype(x):
        raise TypeError(f"weight must have the dtype of x, {x.dtype}, got {weight.dtype}")


def product_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which autocast would hand `x` to a matrix product."""
    kind = kind_of(x)
    if x.dtype != torch.float64 and kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return x.dtype


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[object]:
    """A context in which products on the device of `x` keep their dtype."""
    kind = kind_of(x)
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.autocast(kind, enabled=False)
    return contextlib.nullcontext()


def unmasked(x: Tensor, mask: Tensor | None) -> Tensor:
    """`x` with its masked capsules zeroed: NaN padding would reach the weight's gradient."""
    return x if mask is None else torch.where(mask[..., None], x, 0)


def form(x: Tensor, weight: Tensor) -> Tensor:
    """The votes [B, I, J, D]."""
    # With x first, D is the product's innermost axis, so routing takes it without a copy.
    return torch.einsum("bie,ijde->bijd", x, weight)
