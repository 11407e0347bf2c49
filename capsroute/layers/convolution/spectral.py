"""A strided convolution on the CPU as products of spectra.

With three multiplications to a complex product, maps of n×m need 3nm/2 - 2 real matrix products
over the channels: 148 for MNIST's, in place of 2,916.
"""

import itertools
from collections.abc import Iterator

from torch import Tensor

from . import fourier, kernels
from .maps import reach
from .sections import Sections

# Input channels at a time: enough for efficient products, and few enough to reuse the memory.
_BLOCK = 64


def _products(n: int, m: int) -> int:
    return 3 * n * m // 2 - 2


class _Spectra:
    """The transforms of one convolution, whose input has no row or column to spare."""

    def __init__(self, x: Tensor, stride: int) -> None:
        self.channels, self.stride = x.shape[1], stride
        self.periods = fourier.period(x.shape[2], stride), fourier.period(x.shape[3], stride)

    def buffer(self, rows: int, columns: int) -> Tensor:
        return kernels.matrices(_products(*self.periods), rows, columns)

    def of(self, role: str, maps: Tensor, buffer: Tensor) -> Tensor:
        return self._transform(role, maps, buffer, back=False)

    def restore(self, role: str, maps: Tensor, buffer: Tensor) -> None:
        self._transform(role, maps, buffer, back=True)

    def _transform(self, role: str, maps: Tensor, buffer: Tensor, back: bool) -> Tensor:
        M, N, h, w = maps.shape
        spectra = buffer[:, :M, :N]
        tables = fourier.tables(fourier.THREE_PRODUCTS, role, self.periods, (h, w), maps.device)
        kernels.transform(maps, spectra, *tables, back)
        return spectra

    def parts(self) -> Iterator[tuple[slice, ...]]:
        """Indices of an input or a weight, for each phase of each block of channels."""
        phases = [slice(first, None, self.stride) for first in range(self.stride)]
        blocks = [slice(first, first + _BLOCK) for first in range(0, self.channels, _BLOCK)]
        return itertools.product([slice(None)], blocks, phases, phases)


def _read_part(x: Tensor, weight: Tensor, stride: int) -> Tensor:
    h, w = reach(x, weight, stride)
    return x[:, :, :h, :w]


def cost(x: Tensor, weight: Tensor, stride: int) -> int:
    """The forward pass's time, in multiply-adds. The constants were fitted on a Zen 5."""
    sections, (N, C, _, _) = Sections(x, weight, stride), weight.shape
    B, (n, m) = sections.count, (fourier.period(side, stride) for side in sections.reach)
    parts = stride**2 * ((C + _BLOCK - 1) // _BLOCK)
    per_channel = B * N + 75 * B + 35 * N  # the product, then the two transforms
    return _products(n, m) * (stride**2 * C * per_channel + 75 * B * N) + 10_000_000 * parts


def forward(x: Tensor, weight: Tensor, stride: int, y: Tensor) -> None:
    """Write `conv2d(x, weight, stride=stride)` to `y`."""
    sections = Sections(x, weight, stride)
    x = _read_part(sections.of_input(x), weight, stride)
    spectra, B, N = _Spectra(x, stride), len(x), len(weight)
    images, filters, sums = (spectra.buffer(*s) for s in ((B, _BLOCK), (_BLOCK, N), (B, N)))
    for index, part in enumerate(spectra.parts()):
        a = spectra.of("image", x[part], images)
        b = spectra.of("kernel", weight[part].transpose(0, 1), filters)
        kernels.product(a, b, sums, accumulate=index > 0)
    with sections.writing_result(y) as maps:
        spectra.restore("output", maps, sums)


def backward(
    grad_y: Tensor, x: Tensor, weight: Tensor, stride: int, grad_x: Tensor, grad_weight: Tensor
) -> None:
    """Write the gradients that are not empty. Spectra are made again: keeping them costs more."""
    sections = Sections(x, weight, stride)
    x = _read_part(sections.of_input(x), weight, stride)
    spectra, B, N = _Spectra(x, stride), len(x), len(weight)
    images, filters, sums = (spectra.buffer(*s) for s in ((B, _BLOCK), (N, _BLOCK), (B, N)))
    spectra.of("output", sections.of_upstream(grad_y), sums)
    with sections.writing_gradient(grad_x) as maps:
        if maps.numel():
            maps[:, :, x.shape[2] :] = maps[:, :, :, x.shape[3] :] = 0
            maps = _read_part(maps, weight, stride)
        for part in spectra.parts():
            if maps.numel():
                b = spectra.of("kernel", weight[part], filters)
                kernels.product(sums, b, images[:, :, : b.shape[2]])
                spectra.restore("image", maps[part], images)
            if grad_weight.numel():
                b = spectra.of("image", x[part], images)
                kernels.product(sums.mT, b, filters[:, :, : b.shape[2]])
                spectra.restore("kernel", grad_weight[part], filters)
