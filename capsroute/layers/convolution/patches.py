"""A convolution of few channels as one matrix product with each image's patches."""

import torch
from torch import Tensor

from . import kernels, maps

# Images at a time, so that their patches are still in cache for the product.
_BLOCK = 16


def wins(B: int, C: int, N: int, multiply_adds: int) -> bool:
    """Threads share the images, and enough output channels must repay the copy of the patches."""
    return C <= 4 and N >= 128 and B >= _BLOCK and multiply_adds >= 100_000_000


def _patches(x: Tensor, k: int, stride: int, buffer: Tensor) -> Tensor:
    """[B, C·k·k + 1, positions], whose last row is the ones that the bias multiplies."""
    windows = maps.windows(x, k, stride).permute(0, 1, 4, 5, 2, 3)
    patches = buffer[: len(x)]
    patches[:, :-1].view(windows.shape).copy_(windows)
    return patches


def _buffer(weight: Tensor, y: Tensor) -> Tensor:
    return y.new_ones(min(len(y), _BLOCK), weight[0].numel() + 1, y.shape[2] * y.shape[3])


def _rows(y: Tensor) -> Tensor:
    return y.flatten(2).mT


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, y: Tensor) -> None:
    """Write the convolution to `y`, which is channels-last."""
    last_row = weight.new_zeros(len(weight)) if bias is None else bias
    matrix = torch.cat([weight.flatten(1).T, last_row[None]]).contiguous()
    buffer = _buffer(weight, y)
    for images, out in zip(x.split(_BLOCK), _rows(y).split(_BLOCK), strict=True):
        patches = _patches(images, weight.shape[2], stride, buffer)
        kernels.product(patches.mT, matrix.expand(len(out), -1, -1), out)


def backward(grad_y: Tensor, x: Tensor, weight: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    """The gradients of the weight and the bias."""
    buffer = _buffer(weight, grad_y)
    sums = weight.new_zeros(*buffer.shape[:2], len(weight))
    for images, grad in zip(x.split(_BLOCK), grad_y.split(_BLOCK), strict=True):
        patches = _patches(images, weight.shape[2], stride, buffer)
        kernels.product(patches, _rows(grad).contiguous(), sums[: len(grad)], accumulate=True)
    total = sums.sum(0)
    return total[:-1].T.reshape(weight.shape), total[-1].clone()
