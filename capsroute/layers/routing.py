"""What the modules that route have in common: a weight, a bias and routing's options."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ..ops.backend import BackendName
from ..ops.options import Agreement, SoftmaxOver


class RoutingLayer(nn.Module):
    """Routes `inputs` votes to [J, D] capsules. Each vote is a sum over `terms` input capsules."""

    def __init__(
        self,
        weight_shape: Sequence[int],
        inputs: int,
        J: int,
        D: int,
        r: int,
        terms: float = 1,
        /,
        *,
        bias: bool = False,
        init_std: float | None = None,
        softmax_over: SoftmaxOver = "outputs",
        leaky: bool = False,
        detach: bool = False,
        agreement: Agreement = "squash",
        scale: float = 1,
        accumulate: bool = True,
        squash: bool = True,
        backend: BackendName = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(weight_shape, device=device, dtype=dtype))
        self.bias = nn.Parameter(self.weight.new_empty((J, D))) if bias else None
        if init_std is None:
            # Couplings start at 1 / rivals. At this scale a weighted sum of independent votes is as
            # long as an input capsule. Larger ones saturate the softmax, and learn worse.
            rivals = (inputs if softmax_over == "inputs" else J) + leaky
            init_std = rivals / math.sqrt(max(inputs * terms * D, 1))
        self.r, self.init_std = r, init_std
        self.options: dict[str, Any] = {
            "softmax_over": softmax_over,
            "leaky": leaky,
            "detach": detach,
            "agreement": agreement,
            "scale": scale,
            "accumulate": accumulate,
            "squash": squash,
            "backend": backend,
        }
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.init_std)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"weight={list(self.weight.shape)}, r={self.r}, bias={self.bias is not None}"
