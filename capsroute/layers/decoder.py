"""The decoder, which draws an image from class capsules."""

import functools
import math

import torch
from torch import Tensor, nn

from ..ops.tracing import fx_leaf
from .losses import class_lengths, multi_hot


class Decoder(nn.Module):
    """Draws images [B, *image_shape], with pixels from 0 to 1, from capsules [B, classes, dim]."""

    def __init__(
        self,
        classes: int = 10,
        dim: int = 16,
        image_shape: tuple[int, ...] = (1, 28, 28),
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        linear = functools.partial(nn.Linear, device=device, dtype=dtype)
        self.layers = nn.Sequential(
            linear(classes * dim, 512),
            nn.ReLU(),
            linear(512, 1024),
            nn.ReLU(),
            linear(1024, math.prod(image_shape)),
            nn.Sigmoid(),
            nn.Unflatten(1, tuple(image_shape)),
        )

    def forward(self, capsules: Tensor, labels: Tensor | None = None) -> Tensor:
        """See only the capsules of `labels`, or with no labels the longest capsule."""
        return self.layers(_shown(capsules, labels))


@fx_leaf
def _shown(capsules: Tensor, labels: Tensor | None) -> Tensor:
    labels = class_lengths(capsules.detach()).argmax(1) if labels is None else labels
    return (capsules * multi_hot(labels, capsules, capsules.dtype)[..., None]).flatten(1)
