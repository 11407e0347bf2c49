"""The margin loss. Plain PyTorch takes some 30 tiny launches for it, so CUDA has a kernel."""

from typing import NamedTuple

import torch
from torch import Tensor

from .autograd import Operation, Tensors
from .backend import allows_kernels, backend_of, check_same_device, suit_kernels
from .options import real_dtype
from .tracing import fx_leaf


class Margins(NamedTuple):
    m_plus: float
    m_minus: float
    absent_weight: float


def _hinges(margins: Margins, capsules: Tensor, present: Tensor) -> Tensor:
    lengths = torch.linalg.vector_norm(capsules, dim=-1, dtype=real_dtype(capsules.dtype))
    too_short = (margins.m_plus - lengths).relu().square()
    too_long = (lengths - margins.m_minus).relu().square()
    return present * too_short + margins.absent_weight * (1 - present) * too_long


def _plain(margins: Margins, capsules: Tensor, present: Tensor) -> Tensors:
    return (_hinges(margins, capsules, present).sum(1).mean(),)


MARGIN = Operation(
    "margin",
    Margins,
    operands=("capsules", "present"),
    results=("loss",),
    kept=(),
    differentiable=("capsules",),
    plain=_plain,
)


def _fake_forward(margins: Margins, capsules: Tensor, present: Tensor, keep: bool) -> Tensor:
    check_same_device(capsules, present)
    return present.new_empty(())


def _fake_backward(
    margins: Margins, capsules: Tensor, present: Tensor, grad_loss: Tensor, want_capsules: bool
) -> Tensor:
    check_same_device(capsules, present, grad_loss)
    return capsules.new_empty(capsules.shape)


MARGIN.implement("fake", _fake_forward, _fake_backward)


@fx_leaf
def margin_loss(
    capsules: Tensor,
    present: Tensor,
    m_plus: float,
    m_minus: float,
    absent_weight: float,
    weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """For capsules [B, J, D], and labels [B, J] from 0 to 1 in the capsules' `real_dtype`."""
    margins = Margins(m_plus, m_minus, absent_weight)
    if weight is not None and weight.shape != present.shape[1:]:
        raise ValueError(
            f"weight must be [J] = {list(present.shape[1:])}, got {list(weight.shape)}"
        )
    if (
        weight is None
        and reduction == "mean"
        and allows_kernels("auto")
        and backend_of(capsules.device).is_gpu
        and suit_kernels(capsules, present)
        and present.dtype == torch.float32
        and not present.requires_grad
        and all(isinstance(number, (int, float)) for number in margins)
    ):
        return MARGIN.fused(margins, capsules.contiguous(), present.contiguous())[0]
    hinges = _hinges(margins, capsules, present)
    losses = (hinges if weight is None else hinges * weight).sum(1)
    return losses.mean() if reduction == "mean" else losses.sum() if reduction == "sum" else losses
