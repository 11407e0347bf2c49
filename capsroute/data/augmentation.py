"""Moving and turning batches of floating-point images [B, C, H, W], on their own device."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

LARGEST_SHIFT = 2
# What comes in at the sides: the nearest pixel of the image, or for runs of format 1, black.
Fill = Literal["edge", "black"]


def draw_shifts(count: int, generator: torch.Generator) -> Tensor:
    """A move down and a move right for each of `count` images."""
    return torch.randint(-LARGEST_SHIFT, LARGEST_SHIFT + 1, (count, 2), generator=generator)


def shift(images: Tensor, moves: Tensor, fill: Fill = "edge") -> Tensor:
    """Move each image by its row of `moves`."""
    B, _, H, W = images.shape
    padded = F.pad(images, [LARGEST_SHIFT] * 4, "replicate" if fill == "edge" else "constant")
    top, left = (LARGEST_SHIFT - moves).unbind(1)
    return padded.unfold(2, H, 1).unfold(3, W, 1)[
        torch.arange(B, device=images.device), :, top, left
    ]


def rotate(images: Tensor, degrees: float, fill: Fill = "edge") -> Tensor:
    """Turn images counter-clockwise about their centres."""
    B, _, H, W = images.shape
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    # The grid runs from -1 to 1 along both sides, whatever their lengths.
    turn = images.new_tensor([[cos, -sin * H / W, 0], [sin * W / H, cos, 0]])
    grid = F.affine_grid(turn[None], [1, 1, H, W], align_corners=False).expand(B, -1, -1, -1)
    return F.grid_sample(
        images, grid, padding_mode="border" if fill == "edge" else "zeros", align_corners=False
    )
