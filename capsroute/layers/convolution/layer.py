"""The module, and the device whose methods take each call."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...ops import methods
from ...ops.backend import BACKENDS, BackendName, allows_kernels, suit_kernels
from ...ops.tracing import fx_leaf
from . import maps, on_cpu, on_gpu


class Convolution(nn.Conv2d):
    """An `nn.Conv2d` that takes a faster method where it can: see docs/model.md.

    With `backend="reference"` it never does.
    """

    def __init__(self, *arguments: Any, backend: BackendName = "auto", **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.backend = backend

    def forward(self, input: Tensor) -> Tensor:
        if not self._is_simple():
            return super().forward(input)
        return _convolve(input, self.weight, self.bias, self.stride[0], self.backend)

    def method(self, x: Tensor) -> str:
        """How `x` would be convolved, such as "spectral" or "conv2d"."""
        weight, bias = self.weight, self.bias
        if not self._is_simple() or not (taker := _taker(x, weight, bias, self.backend)):
            return "conv2d"
        options = maps.options_for(x, weight, bias, self.stride[0])
        if taker == "gpu":
            return on_gpu.choose(options, x, weight)
        tracked = any(t is not None and t.requires_grad for t in (x, weight, bias))
        return on_cpu.choose(options, x, weight, tracked and torch.is_grad_enabled())

    def _is_simple(self) -> bool:
        plain = (self.padding, self.dilation, self.groups) == ((0, 0), (1, 1), 1)
        return plain and self.stride[0] == self.stride[1]


def _taker(x: Tensor, weight: Tensor, bias: Tensor | None, backend: BackendName) -> str | None:
    """Whose methods may take a call: "cpu", "gpu", or None where it is left to conv2d."""
    if not (
        allows_kernels(backend)
        and suit_kernels(x, weight, bias)
        and maps.are_well_formed(x, weight, bias)
        and (bias is None or bias.dtype == weight.dtype)
    ):
        return None
    if BACKENDS[x.device.type].is_gpu:
        return "gpu" if methods.are_open(x.device) and on_gpu.can_take(x, weight) else None
    return "cpu" if x.is_cpu and on_cpu.can_take(x, weight) else None


@fx_leaf
def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, backend: BackendName
) -> Tensor:
    if not (taker := _taker(x, weight, bias, backend)):
        return F.conv2d(x, weight, bias, stride)
    options = maps.options_for(x, weight, bias, stride)
    if taker == "gpu":
        return on_gpu.convolve(options, x, weight)
    return on_cpu.CONVOLVE.fused(options, x, weight)[0]


@fx_leaf
def in_fastest_layout(images: Tensor, backend: BackendName) -> Tensor:
    """`images` as channels-last if our methods may run on them, since they are faster so."""
    if not allows_kernels(backend) or not suit_kernels(images):
        return images
    if BACKENDS[images.device.type].is_gpu:
        faster = methods.are_open(images.device)
    else:
        faster = images.is_cpu and on_cpu.takes_dtype(images)
    # Unlike `contiguous`, `to` also sets the stride of a lone channel.
    return images.to(memory_format=torch.channels_last) if faster else images
