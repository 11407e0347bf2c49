"""An unpadded convolution on the CPU as one operation, which chooses its method as it runs.

So torch.compile sees a single step with a known result, whatever the sizes.
"""

import torch
from torch import Tensor

from ...ops.autograd import Tensors
from . import direct, fourier, kernels, maps, outliers, patches, spectral, streamed
from .maps import Options, laid_out_as

# Forward keeps a bool for each sample: whether conv2d had to take it.
CONVOLVE = maps.operation("convolve", kept=("by_conv2d",))


def takes_dtype(x: Tensor) -> bool:
    return x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def can_take(x: Tensor, weight: Tensor) -> bool:
    return takes_dtype(x) and takes_dtype(weight) and weight.shape[0] % kernels.ROW_MULTIPLE == 0


def choose(options: Options, x: Tensor, weight: Tensor, learning: bool) -> str:
    """The method for a call that `can_take` accepts."""
    if not kernels.are_fast():
        return "conv2d"
    (N, C, k, _), B, stride = weight.shape, len(x), options.stride
    rows, columns = maps.result_shape(x, weight, stride)[2:]
    multiply_adds = B * rows * columns * weight.numel()
    if options.channels_last and patches.wins(B, C, N, multiply_adds):
        return "patches"
    if C % kernels.ROW_MULTIPLE or not stride <= k <= fourier.LONGEST_PERIOD * stride:
        return "conv2d"
    if spectral.cost(x, weight, stride) < multiply_adds:
        return "spectral"
    if not learning and streamed.wins(B * rows * columns, weight.numel()):
        return "streamed"
    return "conv2d"


def _new_results(options: Options, x: Tensor, weight: Tensor, keep: bool) -> Tensors:
    return maps.new_result(options, x, weight), x.new_zeros(x.shape[0], dtype=torch.bool)


def _forward(options: Options, x: Tensor, weight: Tensor, keep: bool) -> Tensors:
    stride, method = options.stride, choose(options, x, weight, learning=keep)
    y, by_conv2d = _new_results(options, x, weight, keep)
    if method == "conv2d":
        return laid_out_as(y, direct.forward(x, weight, options.bias, stride)), ~by_conv2d
    if method == "patches":
        patches.forward(x, weight, options.bias, stride, y)
        return y, by_conv2d
    if method == "streamed":
        streamed.forward(x, weight, stride, y)
    else:
        spectral.forward(x, weight, stride, y)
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
    grads = maps.new_gradients(options, x, weight, want_x, want_weight, want_bias)
    grad_x, grad_weight, grad_bias = grads
    if method == "patches" and not want_x:
        total = patches.backward(grad_y, x, weight, stride)
        return grad_x, *(laid_out_as(g, t) for g, t in zip(grads[1:], total, strict=True))
    if want_bias:
        torch.sum(grad_y, (0, 2, 3), out=grad_bias)
    if method != "spectral":
        found = direct.backward(grad_y, x, weight, stride, want_x, want_weight)
        return laid_out_as(grad_x, found[0]), laid_out_as(grad_weight, found[1]), grad_bias
    by_conv2d = by_conv2d | outliers.find(grad_y, weight.transpose(0, 1), 1, 1)
    if not by_conv2d.any():
        spectral.backward(grad_y, x, weight, stride, grad_x, grad_weight)
        return grads
    others = [torch.where(by_conv2d[:, None, None, None], 0, t) for t in (grad_y, x)]
    spectral.backward(others[0], others[1], weight, stride, grad_x, grad_weight)
    found = direct.backward(grad_y[by_conv2d], x[by_conv2d], weight, stride, want_x, want_weight)
    if want_x:
        grad_x[by_conv2d] = found[0]
    if want_weight:
        grad_weight += found[1]
    return grads


CONVOLVE.implement("fake", _new_results, maps.new_gradients)
CONVOLVE.implement("CPU", _forward, _backward)
