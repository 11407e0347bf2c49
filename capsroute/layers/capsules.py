"""The layers that make and route capsules."""

from typing import Any

import torch
from torch import Tensor, nn

from ..ops.backend import BackendName
from ..ops.linear import capsule_linear
from ..ops.squash import squash_on
from ..ops.tracing import fx_leaf
from .convolution import Convolution
from .routing import RoutingLayer


class CapsuleLinear(RoutingLayer):
    """Fully connected capsules: [B, in_capsules, in_dim] to [B, out_capsules, out_dim].

    `bias` adds a learned [out_capsules, out_dim] before each squash, and `share_weights` gives
    every input the same matrices. Weights start at N(0, init_std²), by default at a scale that
    suits the layer's sizes. It takes `device` and `dtype`, and the options of `dynamic_routing`
    that are not tensors.
    """

    def __init__(
        self,
        in_capsules: int,
        in_dim: int,
        out_capsules: int,
        out_dim: int,
        r: int = 3,
        *,
        share_weights: bool = False,
        **options: Any,
    ) -> None:
        shape = (1 if share_weights else in_capsules, out_capsules, out_dim, in_dim)
        super().__init__(shape, in_capsules, out_capsules, out_dim, r, **options)

    def matrices(self, x: Tensor) -> Tensor:
        """The weight as `capsule_linear` takes it beside `x`."""
        return self.weight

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
            self.matrices(x),
            self.r,
            bias=self.bias,
            logits=logits,
            mask=mask,
            query=query,
            return_couplings=return_couplings,
            **self.options,
        )


class PrimaryCaps(nn.Module):
    """A convolution read as capsules: [B, in_channels, H, W] to [B, types·H'·W', dim], squashed.

    A capsule is `dim` consecutive channels at one position. With `flatten=False` the result is a
    map [B, types, dim, H', W'].
    """

    def __init__(
        self,
        in_channels: int = 256,
        types: int = 32,
        dim: int = 8,
        kernel_size: int = 9,
        stride: int = 2,
        padding: int = 0,
        flatten: bool = True,
        *,
        backend: BackendName = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.types, self.dim, self.flatten, self.backend = types, dim, flatten, backend
        sizes = in_channels, types * dim, kernel_size, stride, padding
        self.conv = Convolution(*sizes, backend=backend, device=device, dtype=dtype)

    def forward(self, features: Tensor) -> Tensor:
        maps = self.conv(_check_features(features))
        return _as_capsules(maps, self.types, self.dim, self.flatten, self.backend)


@fx_leaf
def _check_features(features: Tensor) -> Tensor:
    if features.dim() != 4:
        raise ValueError(f"features must be [B, C, H, W], got {list(features.shape)}")
    return features


@fx_leaf
def _as_capsules(maps: Tensor, types: int, dim: int, flatten: bool, backend: BackendName) -> Tensor:
    if not flatten:
        return squash_on(backend, maps.unflatten(1, (types, dim)), 2)
    B, _, H, W = maps.shape
    capsules = maps.reshape(B, types, dim, H * W).transpose(2, 3)
    return squash_on(backend, capsules, 3, contiguous=True).flatten(1, 2)
