"""The margin loss, and the labels that it and the decoder take."""

import torch
from torch import Tensor, nn

from ..ops.options import real_dtype
from ..ops.tracing import fx_leaf


@fx_leaf
def class_lengths(capsules: Tensor) -> Tensor:
    """The lengths [B, J] of class capsules [B, J, D], in float32 or wider."""
    if capsules.dim() != 3:
        raise ValueError(f"capsules must be [B, J, D], got {list(capsules.shape)}")
    return torch.linalg.vector_norm(capsules, dim=-1, dtype=real_dtype(capsules.dtype))


@fx_leaf
def multi_hot(labels: Tensor, lengths: Tensor) -> Tensor:
    """Class indices [B], or one- or multi-hot labels [B, J], as a tensor like `lengths`."""
    B, J = lengths.shape
    if labels.shape == (B,) and not labels.is_floating_point():
        labels = torch.zeros_like(lengths).scatter(1, labels.long()[:, None], 1)
    if labels.shape != (B, J):
        raise ValueError(
            f"labels must be integer class indices [B] = {[B]} or one- or multi-hot"
            f" [B, J] = {[B, J]}, got {labels.dtype} {list(labels.shape)}"
        )
    return labels.to(lengths.dtype)


class MarginLoss(nn.Module):
    """Squared hinges on the capsules' lengths, summed over classes and averaged over the batch.

    A present class should be longer than `m_plus`; an absent one, at weight `lambda_`, shorter
    than `m_minus`.
    """

    def __init__(self, m_plus: float = 0.9, m_minus: float = 0.1, lambda_: float = 0.5) -> None:
        super().__init__()
        self.m_plus, self.m_minus, self.lambda_ = m_plus, m_minus, lambda_

    def forward(self, capsules: Tensor, labels: Tensor) -> Tensor:
        """Take capsules [B, J, D], and class indices [B] or one- or multi-hot labels [B, J]."""
        lengths = class_lengths(capsules)
        present = multi_hot(labels, lengths)
        too_short = (self.m_plus - lengths).relu().square()
        too_long = (lengths - self.m_minus).relu().square()
        return (present * too_short + self.lambda_ * (1 - present) * too_long).sum(1).mean()
