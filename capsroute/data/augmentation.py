"""Moving and turning batches of images [B, C, H, W], on their own device."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

LARGEST_SHIFT = 2


def draw_shifts(count: int, generator: torch.Generator) -> Tensor:
    """A move down and a move right for each of `count` images."""
    return torch.randint(-LARGEST_SHIFT, LARGEST_SHIFT + 1, (count, 2), generator=generator)


def shift(images: Tensor, moves: Tensor) -> Tensor:
    """Move each image by its row of `moves`, filling with zeros."""
    B, _, H, W = images.shape
    windows = F.pad(images, [LARGEST_SHIFT] * 4).unfold(2, H, 1).unfold(3, W, 1)
    top, left = (LARGEST_SHIFT - moves).unbind(1)
    return windows[torch.arange(B, device=images.device), :, top, left]


def rotate(images: Tensor, degrees: float) -> Tensor:
    """Turn floating-point images counter-clockwise about their centres, filling with zeros."""
    B, _, H, W = images.shape
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    # The grid runs from -1 to 1 along both sides, whatever their lengths.
    turn = images.new_tensor([[cos, -sin * H / W, 0], [sin * W / H, cos, 0]])
    grid = F.affine_grid(turn[None], [1, 1, H, W], align_corners=False)
    return F.grid_sample(images, grid.expand(B, -1, -1, -1), align_corners=False)
