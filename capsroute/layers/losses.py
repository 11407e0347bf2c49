"""The margin loss, and the labels that it and the decoder take."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..ops.margin import margin_loss
from ..ops.options import real_dtype
from ..ops.tracing import fx_leaf


def _check_capsules(capsules: Tensor) -> None:
    if capsules.dim() != 3:
        raise ValueError(f"capsules must be [B, J, D], got {list(capsules.shape)}")


@fx_leaf
def class_lengths(capsules: Tensor) -> Tensor:
    """The lengths [B, J] of class capsules [B, J, D], in float32 or wider."""
    _check_capsules(capsules)
    return torch.linalg.vector_norm(capsules, dim=-1, dtype=real_dtype(capsules.dtype))


def multi_hot(labels: Tensor, capsules: Tensor, dtype: torch.dtype) -> Tensor:
    """Class indices [B], or one- or multi-hot labels [B, J], as [B, J] of `dtype`."""
    _check_capsules(capsules)
    B, J, _ = capsules.shape
    if labels.shape == (B,) and not labels.is_floating_point():
        labels = capsules.new_zeros((B, J), dtype=dtype).scatter(1, labels.long()[:, None], 1)
    if labels.shape != (B, J):
        raise ValueError(
            f"labels must be integer class indices [B] = {[B]} or one- or multi-hot"
            f" [B, J] = {[B, J]}, got {labels.dtype} {list(labels.shape)}"
        )
    return labels.to(dtype)


@fx_leaf
def _present(labels: Tensor, capsules: Tensor) -> Tensor:
    return multi_hot(labels, capsules, real_dtype(capsules.dtype))


class MarginLoss(nn.Module):
    """Squared hinges on the capsules' lengths, summed over classes and averaged over the batch.

    A present class should be longer than `m_plus`; an absent one, at weight `lambda_`, shorter
    than `m_minus`. `weight` [J] multiplies each class's hinge, and `reduction` is "mean" or "sum"
    over the batch, or "none".
    """

    weight: Tensor | None

    def __init__(
        self,
        m_plus: float = 0.9,
        m_minus: float = 0.1,
        lambda_: float = 0.5,
        *,
        weight: Tensor | Sequence[float] | None = None,
        reduction: str = "mean",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f'reduction must be "mean", "sum" or "none", got {reduction!r}')
        self.m_plus, self.m_minus, self.lambda_ = m_plus, m_minus, lambda_
        self.reduction = reduction
        given = None if weight is None else torch.as_tensor(weight, dtype=dtype, device=device)
        self.register_buffer("weight", given)

    def forward(self, capsules: Tensor, labels: Tensor) -> Tensor:
        """Take capsules [B, J, D], and class indices [B] or one- or multi-hot labels [B, J]."""
        present = _present(labels, capsules)
        margins = self.m_plus, self.m_minus, self.lambda_
        return margin_loss(capsules, present, *margins, self.weight, self.reduction)
