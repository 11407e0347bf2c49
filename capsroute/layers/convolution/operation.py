"""An unpadded convolution as one operation, which chooses its method as it runs.

So torch.compile sees a single step with a known result, whatever the sizes.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...ops.autograd import Operation, Tensors
from ...ops.backend import CPU, BackendName, allows_kernels
from ...ops.tracing import fx_leaf
from . import direct, kernels, outliers, patches, sections, streamed


class Options(NamedTuple):
    stride: int
    channels_last: bool  # the layout of the result
    bias: Tensor | None


def _plain(options: Options, x: Tensor, weight: Tensor) -> Tensors:
    return (F.conv2d(x, weight, options.bias, options.stride),)


# Forward keeps a bool for each sample: whether conv2d had to take it.
CONVOLVE = Operation(
    "convolve",
    Options,
    operands=("x", "weight"),
    results=("y",),
    differentiable=("x", "weight", "bias"),
    plain=_plain,
)


def _is_channels_last(x: Tensor) -> bool:
    _, channel, row, column = x.stride()
    return bool(0 < channel <= column <= row and channel < row)


def options_for(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Options:
    # As with conv2d, the result is channels-last if either factor is.
    return Options(stride, _is_channels_last(x) or _is_channels_last(weight), bias)


def _sides(x: Tensor, weight: Tensor, stride: int) -> tuple[int, int]:
    k = weight.shape[2]
    return (x.shape[2] - k) // stride + 1, (x.shape[3] - k) // stride + 1


def choose(options: Options, x: Tensor, weight: Tensor, learning: bool) -> str:
    """The method for a call that `can_take` accepts."""
    if not kernels.are_fast():
        return "conv2d"
    (N, C, k, _), B, stride = weight.shape, len(x), options.stride
    rows, columns = _sides(x, weight, stride)
    multiply_adds = B * rows * columns * weight.numel()
    if options.channels_last and patches.wins(B, C, N, multiply_adds):
        return "patches"
    if C % kernels.ROW_MULTIPLE or not stride <= k <= kernels.LONGEST_SIDE * stride:
        return "conv2d"
    if sections.cost(x, weight, stride) < multiply_adds:
        return "spectral"
    if not learning and streamed.wins(B * rows * columns, weight.numel()):
        return "streamed"
    return "conv2d"


def _new_maps(options: Options, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    layout = torch.channels_last if options.channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)


def _new_results(options: Options, x: Tensor, weight: Tensor, keep: bool) -> Tensors:
    B, N = x.shape[0], weight.shape[0]
    y = _new_maps(options, x, (B, N, *_sides(x, weight, options.stride)))
    return y, x.new_zeros(B, dtype=torch.bool)


def _new_gradients(
    options: Options,
    x: Tensor,
    weight: Tensor,
    by_conv2d: Tensor,
    grad_y: Tensor,
    want_x: bool,
    want_weight: bool,
    want_bias: bool,
) -> Tensors:
    return (
        _new_maps(options, x, x.shape) if want_x else x.new_empty(0),
        x.new_empty(weight.shape if want_weight else 0),
        x.new_empty(weight.shape[0] if want_bias else 0),
    )


def _forward(options: Options, x: Tensor, weight: Tensor, keep: bool) -> Tensors:
    stride, method = options.stride, choose(options, x, weight, learning=keep)
    y, by_conv2d = _new_results(options, x, weight, keep)
    if method == "conv2d":
        return _laid_out_as(y, direct.forward(x, weight, options.bias, stride)), ~by_conv2d
    if method == "patches":
        patches.forward(x, weight, options.bias, stride, y)
        return y, by_conv2d
    if method == "streamed":
        streamed.forward(x, weight, stride, y)
    else:
        sections.forward(x, weight, stride, y)
        by_conv2d = outliers.find(x, weight, weight.shape[2], stride)
        if by_conv2d.any():
            y[by_conv2d] = direct.forward(x[by_conv2d], weight, None, stride)
    if options.bias is not None:
        y += options.bias[:, None, None]
    return y, by_conv2d


def _backward(
    options: Options,
    x: Tensor,
    weight: Tensor,
    by_conv2d: Tensor,
    grad_y: Tensor,
    want_x: bool,
    want_weight: bool,
    want_bias: bool,
) -> Tensors:
    stride, method = options.stride, choose(options, x, weight, learning=True)
    grads = _new_gradients(options, x, weight, by_conv2d, grad_y, want_x, want_weight, want_bias)
    grad_x, grad_weight, grad_bias = grads
    if method == "patches" and not want_x:
        total = patches.backward(grad_y, x, weight, stride)
        return grad_x, *(_laid_out_as(g, t) for g, t in zip(grads[1:], total, strict=True))
    if want_bias:
        torch.sum(grad_y, (0, 2, 3), out=grad_bias)
    if method != "spectral":
        found = direct.backward(grad_y, x, weight, stride, want_x, want_weight)
        return _laid_out_as(grad_x, found[0]), _laid_out_as(grad_weight, found[1]), grad_bias
    wanted = (grad_x if want_x else None, grad_weight if want_weight else None)
    by_conv2d = by_conv2d | outliers.find(grad_y, weight.transpose(0, 1), 1, 1)
    if not by_conv2d.any():
        sections.backward(grad_y, x, weight, stride, *wanted)
        return grads
    others = [torch.where(by_conv2d[:, None, None, None], 0, t) for t in (grad_y, x)]
    sections.backward(others[0], others[1], weight, stride, *wanted)
    found = direct.backward(grad_y[by_conv2d], x[by_conv2d], weight, stride, want_x, want_weight)
    if want_x:
        grad_x[by_conv2d] = found[0]
    if want_weight:
        grad_weight += found[1]
    return grads


def _laid_out_as(blank: Tensor, result: Tensor) -> Tensor:
    """`result` with the strides that the fake kernel promises, or an empty `blank` itself."""
    if blank.numel() == 0:
        return blank
    return result if result.stride() == blank.stride() else blank.copy_(result)


CONVOLVE.implement("fake", _new_results, _new_gradients)
CONVOLVE.implement("CPU", _forward, _backward)


def _suits_kernels(backend: BackendName, *tensors: Tensor | None) -> bool:
    if not allows_kernels(backend) or CPU.missing or torch.is_autocast_enabled("cpu"):
        return False
    return all(
        type(t) in (Tensor, nn.Parameter)
        and t.layout == torch.strided
        and not t.is_nested
        and t.is_cpu
        and t.dtype == torch.float32
        for t in tensors
        if t is not None
    )


def can_take(x: Tensor, weight: Tensor, bias: Tensor | None, backend: BackendName) -> bool:
    """Whether the operators take a call. Bad input is left to get conv2d's own message."""
    N, C, k, width = weight.shape
    return (
        _suits_kernels(backend, x, weight, bias)
        and k == width
        and N % kernels.ROW_MULTIPLE == 0
        and x.dim() == 4
        and x.shape[0] > 0
        and x.shape[1] == C
        and x.shape[2] >= k
        and x.shape[3] >= k
        and (bias is None or bias.shape == (N,))
    )


@fx_leaf
def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, backend: BackendName
) -> Tensor:
    """`conv2d(x, weight, bias, stride)`."""
    if not can_take(x, weight, bias, backend):
        return F.conv2d(x, weight, bias, stride)
    return CONVOLVE.fused(options_for(x, weight, bias, stride), x, weight)[0]


def in_fastest_layout(images: Tensor, backend: BackendName) -> Tensor:
    """`images` as channels-last if the kernels may run on them, since they are faster so."""
    if not _suits_kernels(backend, images):
        return images
    # Unlike `contiguous`, `to` also sets the stride of a lone channel.
    return images.to(memory_format=torch.channels_last)
