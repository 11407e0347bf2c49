"""A strided convolution on a GPU as one batched product of spectra.

Spectra are [products, 2, M, phases, forms, C]. For MNIST's maps, the convolution and each of its
gradients is 50 products of [256, 1024] and [1024, 512]. Forward keeps its spectra for backward.
"""

from typing import Any

import torch
from torch import Tensor

from ...ops.autograd import Tensors
from ...ops.backend import backend_of, define
from ...ops.precision import convolution_product
from . import fourier, maps, outliers
from .maps import Options
from .sections import Sections

# csrc/cuda/convolution/steps.h says what these do.
define(
    "transform_maps(Tensor(a!) maps, Tensor(b!) spectra, Tensor down, Tensor across, int stride,"
    " int rows, int columns, Tensor? left_out, Tensor? bias, bool back) -> ()"
)
define(
    "flag_outliers(Tensor maps, Tensor gains, int window, int stride, float ratio, float limit,"
    " Tensor? earlier, Tensor(a!) flags) -> ()"
)
define(
    "convolve_outliers(Tensor(a!) result, int target, Tensor first, Tensor second, int stride,"
    " Tensor flags) -> ()"
)
_X, _WEIGHT, _Y = range(3)
_CHANNEL_MULTIPLE = 32

SPECTRAL = maps.operation("spectral_convolution", kept=("flags", "images", "filters"))


def can_take(x: Tensor, weight: Tensor, stride: int) -> bool:
    """Not float16: a spectrum can be 256 times as large as its map, and would overflow."""
    N, C, k, _ = weight.shape
    return (
        x.dtype != torch.float16
        and N % _CHANNEL_MULTIPLE == C % _CHANNEL_MULTIPLE == 0
        and stride <= 2
        and 3 <= k <= fourier.LONGEST_PERIOD * stride
    )


class _Steps:
    """The compiled steps of one convolution, on the batch of its sections."""

    def __init__(self, x: Tensor, weight: Tensor, stride: int) -> None:
        self.sections, self.like, self.stride = Sections(x, weight, stride), x, stride
        sides = x.shape[2:] if self.sections.whole else self.sections.reach
        self.periods = fourier.period(sides[0], stride), fourier.period(sides[1], stride)

    def run(self, name: str, *arguments: Any) -> None:
        backend_of(self.like.device).operators[name](*arguments)

    def new_flags(self) -> Tensor:
        return self.like.new_empty(self.sections.count, dtype=torch.bool)

    def new_spectra(self, M: int, C: int, phases: int, forms: int = 1) -> Tensor:
        return self.like.new_empty(self.periods[0] * self.periods[1] // 2, 2, M, phases, forms, C)

    def outliers(
        self, x: Tensor, weight: Tensor, window: int, stride: int, earlier: Tensor | None = None
    ) -> Tensor:
        flags, limits = (
            self.new_flags(),
            (outliers.WIDEST_RATIO, outliers.TOLERANCE / outliers.ROUNDING),
        )
        self.run(
            "flag_outliers", x, outliers.gains(weight), window, stride, *limits, earlier, flags
        )
        return flags

    def to_spectra(
        self, role: str, x: Tensor, spectra: Tensor, left_out: Tensor | None = None
    ) -> Tensor:
        self.run("transform_maps", x, spectra, *self._settings(role, x), left_out, None, False)
        return spectra

    def to_maps(self, role: str, x: Tensor, spectra: Tensor, bias: Tensor | None = None) -> None:
        self.run("transform_maps", x, spectra, *self._settings(role, x), None, bias, True)

    def _settings(self, role: str, x: Tensor) -> tuple[Any, ...]:
        stride = 1 if role == "output" else self.stride
        sides = self.periods[0], fourier.period(x.shape[3], stride)
        tables = fourier.tables(fourier.FOUR_PRODUCTS, role, self.periods, sides, x.device)
        return *tables, stride, *(self.sections.reach if role == "image" else x.shape[2:])


def _matrices(spectra: Tensor) -> Tensor:
    return spectra.flatten(3).flatten(1, 2)


def _new_results(options: Options, x: Tensor, weight: Tensor, keep: bool) -> Tensors:
    steps, (N, C, _, _) = _Steps(x, weight, options.stride), weight.shape
    spectra = (steps.new_spectra(M, C, options.stride**2) for M in (steps.sections.count, N))
    return maps.new_result(options, x, weight), steps.new_flags(), *spectra


def _forward(options: Options, x: Tensor, weight: Tensor, keep: bool) -> Tensors:
    stride, (N, C, k, _) = options.stride, weight.shape
    steps, y = _Steps(x, weight, stride), maps.new_result(options, x, weight)
    x = steps.sections.of_input(x)
    flags = steps.outliers(x, weight, k, stride)
    images = steps.to_spectra("image", x, steps.new_spectra(len(x), C, stride**2), flags)
    filters = steps.to_spectra("kernel", weight, steps.new_spectra(N, C, stride**2))
    sums = convolution_product(_matrices(images), _matrices(filters).mT)
    bias = None if options.bias is None else options.bias.float().contiguous()
    with steps.sections.writing_result(y) as result:
        steps.to_maps("output", result, sums.view(-1, 2, len(x), 1, 2, N), bias)
        steps.run("convolve_outliers", result, _Y, x, weight, stride, flags)
    return y, flags, images, filters


def _backward(
    options: Options,
    x: Tensor,
    weight: Tensor,
    flags: Tensor,
    images: Tensor,
    filters: Tensor,
    grad_y: Tensor,
    want_x: bool,
    want_weight: bool,
    want_bias: bool,
) -> Tensors:
    stride, steps = options.stride, _Steps(x, weight, options.stride)
    grads = maps.new_gradients(options, x, weight, want_x, want_weight, want_bias)
    grad_x, grad_weight, grad_bias = grads
    if want_bias:
        torch.sum(grad_y, (0, 2, 3), dtype=grad_bias.dtype, out=grad_bias)
    grad_y = steps.sections.of_upstream(grad_y)
    flags = steps.outliers(grad_y, weight.transpose(0, 1), 1, 1, earlier=flags)
    sums = steps.new_spectra(len(grad_y), len(weight), phases=1, forms=2)
    sums = _matrices(steps.to_spectra("output", grad_y, sums, flags))
    if want_x:
        with steps.sections.writing_gradient(grad_x) as result:
            found = convolution_product(sums, _matrices(filters))
            steps.to_maps("image", result, found.view(images.shape))
            steps.run("convolve_outliers", result, _X, weight, grad_y, stride, flags)
    if want_weight:
        found = convolution_product(sums.mT, _matrices(images))
        steps.to_maps("kernel", grad_weight, found.view(filters.shape))
        x = steps.sections.of_input(x)
        steps.run("convolve_outliers", grad_weight, _WEIGHT, x, grad_y, stride, flags)
    return grads


SPECTRAL.implement("fake", _new_results, maps.new_gradients)
SPECTRAL.implement("CUDA", _forward, _backward)
