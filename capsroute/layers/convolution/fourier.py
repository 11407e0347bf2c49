"""The real 2-D DFT that turns a strided convolution into products of spectra, as tables.

Split into its stride² phases, the convolution is a sum of stride-1 convolutions with short kernels,
and each of those is pointwise in the DFT.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

# As in csrc/cpu/convolution/steps.h and csrc/cuda/convolution/steps.h.
LONGEST_PERIOD = 16


class Scheme(NamedTuple):
    """How a complex product is made of real ones. A field is a role, and holds its factors.

    At a frequency with phasor e, an image or a kernel gives Re(factor · e) of itself for each of
    its factors, and each real product goes to the output likewise.
    """

    image: tuple[complex, ...]
    kernel: tuple[complex, ...]
    output: tuple[complex, ...]


# The fewest multiplications, for the CPU: three products, each of one image and one kernel.
THREE_PRODUCTS = Scheme((1 + 1j, 1, 1j), (1, -1 - 1j, 1 - 1j), (1 + 1j, 1j, -1))
# The fewest bytes, for a GPU: real and imaginary parts, each with each. Real frequencies pair up.
FOUR_PRODUCTS = Scheme((1, -1j), (1, -1j), (1, 1j, -1j, 1))


def period(side: int, stride: int) -> int:
    """The DFT's length for a side of the input: that of its longest phase, made even."""
    return (side + 2 * stride - 1) // (2 * stride) * 2


def _phasor(frequency: int, position: int, length: int) -> complex:
    angle = 2 * math.pi * (frequency * position % length) / length
    return complex(math.cos(angle), math.sin(angle))


@functools.cache
def tables(
    scheme: Scheme,
    role: str,
    periods: tuple[int, int],
    sides: tuple[int, int],
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    """The two stages, `down` and `across`, that each device's steps.h describes."""
    (n, m), (h, w) = periods, sides

    def forms(v: int, real: bool) -> list[list[complex]]:
        # A complex frequency stands for its conjugate as well.
        scale = (1 if real else 2) / (n * m) if role == "output" else 1
        factors = (1,) if real else getattr(scheme, role)
        return [[scale * factor * _phasor(v, x, m) for x in range(w)] for factor in factors]

    down, across = [], []
    for u in range(1, n // 2):
        column = [_phasor(u, y, n) for y in range(h)]
        down += [[e.real for e in column], [-e.imag for e in column]]
        for v in range(m):
            across += [[z.real for z in f] + [z.imag for z in f] for f in forms(v, real=False)]
    # Frequencies 0 and n/2 are real down the columns, so they make up the last pair together.
    down += [[1.0] * h, [(-1.0) ** y for y in range(h)]]
    first, last = forms(0, real=True), forms(m // 2, real=True)
    middle = [form for v in range(1, m // 2) for form in forms(v, real=False)]
    if scheme == FOUR_PRODUCTS:
        # The two products of one real frequency with the other go nowhere.
        first, last = first + [[0j] * w] * (2 * (role == "output")) + last, []
    half = [[z.real for z in form] for form in first + middle + last]
    across += [f + [0.0] * w for f in half] + [[0.0] * w + f for f in half]
    table = functools.partial(torch.tensor, dtype=torch.float32, device=device)
    return table(down), table(across)
