"""Inference on a few images, where conv2d spends most of its time reordering the weight.

Here the weight is the left side of a matrix product, read once and as it lies.
"""

from torch import Tensor

from . import kernels, maps

# Input channels to a product, whose patches then stay in a core's cache.
_BLOCK = 8


def wins(positions: int, weights: int) -> bool:
    """For so many output positions in the whole batch."""
    return 0 < positions <= 112 and weights >= 2**22


def forward(x: Tensor, weight: Tensor, stride: int, y: Tensor) -> None:
    """Write `conv2d(x, weight, stride=stride)` to `y`."""
    N, C, k, _ = weight.shape
    windows = maps.windows(x, k, stride).permute(1, 4, 5, 0, 2, 3)
    positions, blocks = y.numel() // N, C // _BLOCK
    padded = positions + -positions % kernels.ROW_MULTIPLE
    patches = x.new_empty(blocks, _BLOCK * k * k, padded)
    patches[..., :positions].view(windows.shape).copy_(windows)
    patches[..., positions:] = 0
    rows = weight.reshape(N, blocks, -1).transpose(0, 1)
    sums = kernels.product(rows, patches, x.new_empty(blocks, N, padded)).sum(0)
    by_channel = y.transpose(0, 1)
    by_channel.copy_(sums[:, :positions].view(by_channel.shape))
