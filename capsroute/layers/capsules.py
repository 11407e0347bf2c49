"""The layers that make and route capsules."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.backend import BackendName
from ..ops.linear import capsule_linear
from ..ops.options import Agreement, SoftmaxOver
from ..ops.squash import squash_on
from ..ops.tracing import fx_leaf
from .convolution import Convolution


class CapsuleLinear(nn.Module):
    """Fully connected capsules: [B, in_capsules, in_dim] to [B, out_capsules, out_dim].

    `bias` adds a learned [out_capsules, out_dim] before each squash, and `share_weights` gives
    every input the same matrices. Weights start at N(0, init_std²), by default at a scale that
    suits the layer's sizes. The other options are those of `dynamic_routing`.
    """

    def __init__(
        self,
        in_capsules: int,
        in_dim: int,
        out_capsules: int,
        out_dim: int,
        r: int = 3,
        *,
        bias: bool = False,
        share_weights: bool = False,
        init_std: float | None = None,
        softmax_over: SoftmaxOver = "outputs",
        leaky: bool = False,
        detach: bool = False,
        agreement: Agreement = "squash",
        scale: float = 1,
        accumulate: bool = True,
        squash: bool = True,
        backend: BackendName = "auto",
    ) -> None:
        super().__init__()
        inputs = 1 if share_weights else in_capsules
        self.weight = nn.Parameter(torch.empty(inputs, out_capsules, out_dim, in_dim))
        self.bias = nn.Parameter(torch.empty(out_capsules, out_dim)) if bias else None
        if init_std is None:
            # Couplings start at 1 / rivals. At this scale a weighted sum of independent votes is as
            # long as an input capsule. Larger ones saturate the softmax, and learn worse.
            rivals = (in_capsules if softmax_over == "inputs" else out_capsules) + leaky
            init_std = rivals / math.sqrt(max(in_capsules * out_dim, 1))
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

    def forward(
        self,
        x: Tensor,
        *,
        logits: Tensor | None = None,
        mask: Tensor | None = None,
        query: Tensor | None = None,
        return_couplings: bool = False,
    ) -> Any:
        return capsule_linear(
            x,
            self.weight,
            self.r,
            bias=self.bias,
            logits=logits,
            mask=mask,
            query=query,
            return_couplings=return_couplings,
            **self.options,
        )

    def extra_repr(self) -> str:
        return f"weight={list(self.weight.shape)}, r={self.r}, bias={self.bias is not None}"


class PrimaryCaps(nn.Module):
    """A convolution read as capsules: [B, in_channels, H, W] to [B, types·H'·W', dim], squashed.

    A capsule is `dim` consecutive channels at one position.
    """

    def __init__(
        self,
        in_channels: int = 256,
        types: int = 32,
        dim: int = 8,
        kernel_size: int = 9,
        stride: int = 2,
        *,
        backend: BackendName = "auto",
    ) -> None:
        super().__init__()
        self.types, self.dim, self.backend = types, dim, backend
        self.conv = Convolution(in_channels, types * dim, kernel_size, stride, backend=backend)

    def forward(self, features: Tensor) -> Tensor:
        return _as_capsules(
            self.conv(_check_features(features)), self.types, self.dim, self.backend
        )


@fx_leaf
def _check_features(features: Tensor) -> Tensor:
    if features.dim() != 4:
        raise ValueError(f"features must be [B, C, H, W], got {list(features.shape)}")
    return features


@fx_leaf
def _as_capsules(maps: Tensor, types: int, dim: int, backend: BackendName) -> Tensor:
    B, _, H, W = maps.shape
    capsules = maps.reshape(B, types, dim, H * W).transpose(2, 3)
    return squash_on(backend, capsules, 3, contiguous=True).flatten(1, 2)
