"""A convolution of few channels on a GPU as one matrix product with all the images' patches."""

import torch
from torch import Tensor

from ...ops.autograd import Tensors
from ...ops.precision import convolution_product
from . import direct, maps
from .maps import Options, laid_out_as

PATCHES = maps.operation("patch_convolution", kept=("patches",))


def can_take(options: Options, weight: Tensor) -> bool:
    """The product's rows are positions, so its result is channels-last."""
    return options.channels_last and weight.shape[1] <= 4


def _new_patches(options: Options, x: Tensor, weight: Tensor) -> Tensor:
    """A row for each position: its patch, and then ones up to a multiple of 8, for tensor cores."""
    (B, _, rows, columns), (_, C, k, _) = maps.result_shape(x, weight, options.stride), weight.shape
    return x.new_empty(B, rows, columns, C * k * k // 8 * 8 + 8)


def _new_results(options: Options, x: Tensor, weight: Tensor, keep: bool) -> Tensors:
    return maps.new_result(options, x, weight), _new_patches(options, x, weight)


def _forward(options: Options, x: Tensor, weight: Tensor, keep: bool) -> Tensors:
    patches, size = _new_patches(options, x, weight), weight.numel() // len(weight)
    windows = maps.windows(x, weight.shape[2], options.stride).permute(0, 2, 3, 1, 4, 5)
    patches[..., :size].view(windows.shape).copy_(windows)
    patches[..., size:].fill_(1)
    # The first of the ones meets the bias, and the others meet zeros.
    columns = [weight.flatten(1), *([] if options.bias is None else [options.bias[:, None]])]
    zeros = weight.new_zeros(len(weight), patches.shape[3] - size - len(columns) + 1)
    matrix = torch.cat([*columns, zeros], 1).to(x.dtype)
    y = maps.new_result(options, x, weight)
    convolution_product(patches.flatten(0, 2), matrix.T, out=y.permute(0, 2, 3, 1).flatten(0, 2))
    return y, patches


def _backward(
    options: Options,
    x: Tensor,
    weight: Tensor,
    patches: Tensor,
    grad_y: Tensor,
    want_x: bool,
    want_weight: bool,
    want_bias: bool,
) -> Tensors:
    grad_x, grad_weight, grad_bias = maps.new_gradients(
        options, x, weight, want_x, want_weight, want_bias
    )
    if want_x:
        found = direct.backward(grad_y, x, weight.to(x.dtype), options.stride, True, False)
        grad_x = laid_out_as(grad_x, found[0])
    if want_weight or want_bias:
        size = weight.numel() // len(weight)
        total = convolution_product(
            grad_y.permute(0, 2, 3, 1).flatten(0, 2).T, patches.flatten(0, 2)
        )
        grad_weight = laid_out_as(grad_weight, total[:, :size].view(weight.shape))
        grad_bias = laid_out_as(grad_bias, total[:, size])
    return grad_x, grad_weight, grad_bias


PATCHES.implement("fake", _new_results, maps.new_gradients)
PATCHES.implement("CUDA", _forward, _backward)
