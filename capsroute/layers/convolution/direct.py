"""conv2d and its gradients, for the calls and the samples that no other method takes."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _beside(x: Tensor, weight: Tensor) -> Tensor:
    """Beside a channels-last input conv2d first copies the whole weight, so copy the smaller."""
    return x.contiguous() if x.numel() < weight.numel() and weight.is_contiguous() else x


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    return F.conv2d(_beside(x, weight), weight, bias, stride)


def backward(
    grad_y: Tensor, x: Tensor, weight: Tensor, stride: int, want_x: bool, want_weight: bool
) -> tuple[Tensor, Tensor]:
    """The gradients of `x` and the weight. One that is not wanted is undefined."""
    grad_x, grad_weight, _ = torch.ops.aten.convolution_backward(
        grad_y,
        _beside(x, weight),
        weight,
        bias_sizes=None,
        stride=[stride] * 2,
        padding=[0, 0],
        dilation=[1, 1],
        transposed=False,
        output_padding=[0, 0],
        groups=1,
        output_mask=[want_x, want_weight, False],
    )
    return grad_x, grad_weight
