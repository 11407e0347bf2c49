"""A strided convolution as products of spectra.

Split into its stride² phases, it is a sum of stride-1 convolutions with short kernels, and each
of those is pointwise in a real 2-D DFT. With three multiplications to a complex product, maps of
n×m need 3nm/2 - 2 real matrix products over the channels: 148 for MNIST's, in place of 2,916.
"""

import functools
import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from . import kernels

# Input channels at a time: enough for efficient products, and few enough to reuse the memory.
_BLOCK = 64
# At a frequency with phasor e, each of the three products takes Re(factor · e) of an image and of
# a kernel, and gives it to the output.
_FACTORS = {"image": (1 + 1j, 1, 1j), "kernel": (1, -1 - 1j, 1 - 1j), "output": (1 + 1j, 1j, -1)}


def _period(side: int, stride: int) -> int:
    """The DFT's length for a side of the input: that of its longest phase, made even."""
    return (side + 2 * stride - 1) // (2 * stride) * 2


def _products(n: int, m: int) -> int:
    return 3 * n * m // 2 - 2


@functools.cache
def _tables(role: str, n: int, m: int, h: int, w: int) -> tuple[Tensor, Tensor]:
    """The stages of the DFT of period n×m, for maps of h×w. See csrc/cpu/convolution/steps.h."""

    def phasor(frequency: int, position: int, length: int) -> complex:
        angle = 2 * math.pi * (frequency * position % length) / length
        return complex(math.cos(angle), math.sin(angle))

    def forms(v: int, real: bool) -> list[list[complex]]:
        # A complex frequency stands for its conjugate as well.
        scale = (1 if real else 2) / (n * m) if role == "output" else 1
        factors = (1,) if real else _FACTORS[role]
        return [[scale * factor * phasor(v, x, m) for x in range(w)] for factor in factors]

    down, across = [], []
    for u in range(1, n // 2):
        column = [phasor(u, y, n) for y in range(h)]
        down += [[e.real for e in column], [-e.imag for e in column]]
        for v in range(m):
            across += [[z.real for z in f] + [z.imag for z in f] for f in forms(v, real=False)]
    # Frequencies 0 and n/2 are real down the columns, so they make up the last pair together.
    down += [[1.0] * h, [(-1.0) ** y for y in range(h)]]
    half = [[z.real for z in f] for v in range(m // 2 + 1) for f in forms(v, 2 * v % m == 0)]
    across += [f + [0.0] * w for f in half] + [[0.0] * w + f for f in half]
    table = functools.partial(torch.tensor, dtype=torch.float32, device="cpu")
    return table(down), table(across)


class _Spectra:
    """The transforms of one convolution, whose input has no row or column to spare."""

    def __init__(self, x: Tensor, stride: int) -> None:
        self.channels, self.stride = x.shape[1], stride
        self.periods = _period(x.shape[2], stride), _period(x.shape[3], stride)

    def buffer(self, rows: int, columns: int) -> Tensor:
        return kernels.matrices(_products(*self.periods), rows, columns)

    def of(self, role: str, maps: Tensor, buffer: Tensor) -> Tensor:
        return self._transform(role, maps, buffer, back=False)

    def restore(self, role: str, maps: Tensor, buffer: Tensor) -> None:
        self._transform(role, maps, buffer, back=True)

    def _transform(self, role: str, maps: Tensor, buffer: Tensor, back: bool) -> Tensor:
        M, N, h, w = maps.shape
        spectra = buffer[:, :M, :N]
        kernels.transform(maps, spectra, *_tables(role, *self.periods, h, w), back)
        return spectra

    def parts(self) -> Iterator[tuple[slice, ...]]:
        """Indices of an input or a weight, for each phase of each block of channels."""
        phases = [slice(first, None, self.stride) for first in range(self.stride)]
        blocks = [slice(first, first + _BLOCK) for first in range(0, self.channels, _BLOCK)]
        return itertools.product([slice(None)], blocks, phases, phases)


def _read_part(x: Tensor, weight: Tensor, stride: int) -> Tensor:
    """`x` without the last rows and columns that no window reaches."""
    h, w = (x.shape[d] - (x.shape[d] - weight.shape[d]) % stride for d in (2, 3))
    return x[:, :, :h, :w]


def cost(B: int, C: int, N: int, sides: tuple[int, int], stride: int) -> int:
    """The forward pass's time, in multiply-adds. The constants were fitted on a Zen 5."""
    n, m = (_period(side, stride) for side in sides)
    parts = stride**2 * ((C + _BLOCK - 1) // _BLOCK)
    per_channel = B * N + 75 * B + 35 * N  # the product, then the two transforms
    return _products(n, m) * (stride**2 * C * per_channel + 75 * B * N) + 10_000_000 * parts


def forward(x: Tensor, weight: Tensor, stride: int, y: Tensor) -> None:
    """Write `conv2d(x, weight, stride=stride)` to `y`."""
    x = _read_part(x, weight, stride)
    spectra, (B, N) = _Spectra(x, stride), y.shape[:2]
    images, filters, sums = (spectra.buffer(*s) for s in ((B, _BLOCK), (_BLOCK, N), (B, N)))
    for index, part in enumerate(spectra.parts()):
        a = spectra.of("image", x[part], images)
        b = spectra.of("kernel", weight[part].transpose(0, 1), filters)
        kernels.product(a, b, sums, accumulate=index > 0)
    spectra.restore("output", y, sums)


def backward(
    grad_y: Tensor,
    x: Tensor,
    weight: Tensor,
    stride: int,
    grad_x: Tensor | None,
    grad_weight: Tensor | None,
) -> None:
    """Write the gradients that are wanted. Spectra are made again: keeping them costs more."""
    x = _read_part(x, weight, stride)
    if grad_x is not None:
        grad_x[:, :, x.shape[2] :] = 0
        grad_x[:, :, :, x.shape[3] :] = 0
        grad_x = _read_part(grad_x, weight, stride)
    spectra, (B, N) = _Spectra(x, stride), grad_y.shape[:2]
    images, filters, sums = (spectra.buffer(*s) for s in ((B, _BLOCK), (N, _BLOCK), (B, N)))
    spectra.of("output", grad_y, sums)
    for part in spectra.parts():
        if grad_x is not None:
            b = spectra.of("kernel", weight[part], filters)
            kernels.product(sums, b, images[:, :, : b.shape[2]])
            spectra.restore("image", grad_x[part], images)
        if grad_weight is not None:
            b = spectra.of("image", x[part], images)
            kernels.product(sums.mT, b, filters[:, :, : b.shape[2]])
            spectra.restore("kernel", grad_weight[part], filters)
