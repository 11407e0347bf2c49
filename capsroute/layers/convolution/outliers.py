"""The samples that the spectral method would get wrong.

A transform mixes all positions of a map. So every result is rounded in proportion to the largest
window of its sample, not to its own, and one NaN reaches them all.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

# The largest error of the method, as a share of the typical result of a sample's largest window.
# The tests hold it to this.
ROUNDING = 5e-6
# A sample is safe if its windows are alike in size, or if that error is small in absolute terms.
# Either way the error is under 1e-4, times the window's typical result where that is over 1.
WIDEST_RATIO, TOLERANCE = 8, 1e-4


def gains(weight: Tensor) -> Tensor:
    """By how much each output channel multiplies the size of its input."""
    # In two steps, of which the first reads the weight as it lies, transposed or not.
    return torch.linalg.vector_norm(weight, dim=(2, 3), dtype=torch.float32).norm(dim=1)


def find(maps: Tensor, weight: Tensor, window: int, stride: int) -> Tensor:
    """Whether each sample of `maps`, which `weight` is to be applied to, is unsafe."""
    squares = torch.linalg.vector_norm(maps, dim=1, keepdim=True).square_()
    sizes = F.avg_pool2d(squares, window, stride).flatten(1).div_(maps.shape[1]).sqrt_()
    smallest, largest = sizes.aminmax(dim=1)
    # Written so that NaN and infinity are never safe.
    safe = largest - WIDEST_RATIO * smallest <= 0
    if not safe.all():
        safe |= ROUNDING * gains(weight).max() * largest <= TOLERANCE
    return ~safe
