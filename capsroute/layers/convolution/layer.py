"""The module."""

from typing import Any

import torch
from torch import Tensor, nn

from ...ops.backend import BackendName
from . import operation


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
        return operation.convolve(input, self.weight, self.bias, self.stride[0], self.backend)

    def method(self, x: Tensor) -> str:
        """How `x` would be convolved: "spectral", "patches", "streamed" or "conv2d"."""
        weight, bias = self.weight, self.bias
        if not self._is_simple() or not operation.can_take(x, weight, bias, self.backend):
            return "conv2d"
        tracked = any(t is not None and t.requires_grad for t in (x, weight, bias))
        options = operation.options_for(x, weight, bias, self.stride[0])
        return operation.choose(options, x, weight, tracked and torch.is_grad_enabled())

    def _is_simple(self) -> bool:
        plain = (self.padding, self.dilation, self.groups) == ((0, 0), (1, 1), 1)
        return plain and self.stride[0] == self.stride[1]
